"""Executes a step in float64 beside its rerun, and measures what each op adds to the error.

Integers, masks and random numbers come from the rerun, so both make the same choices.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch

from . import ops
from .enums import DTYPES, FLOATS
from .execution import Watcher, pair_results
from .memory import Memory, device_for, write
from .recipe import Call, Check, Recipe, View, views_in

_NEARLY_ZERO = 1e-6


@dataclass
class _Error:
    total: float  # The norm of the difference, over the larger of the two norms.
    added: float  # That, less the largest among the op's inputs.
    of_zero: bool  # The right result is zero, so all that the rerun has is noise.
    op: str


class Precision(Watcher):
    def __init__(self) -> None:
        self.errors: list[dict[str, Any]] = []
        self.left_out: set[str] = set()

    def ranking(self) -> list[dict[str, Any]]:
        return sorted(self.errors, key=lambda op: -op["added"])

    def begin(self, step: Recipe, memory: Memory) -> None:
        self._memory = memory
        dtypes = defaultdict(set)
        for view in step.views:
            dtypes[view.storage].add("" if view.signs else view.dtype)
        # A storage that is read as several dtypes cannot be widened.
        self._lengths = {
            storage: step.storage_sizes[storage] // getattr(torch, *names).itemsize
            for storage, names in dtypes.items()
            if len(names) == 1 and names <= FLOATS
        }
        self._wide: dict[int, torch.Tensor] = {}
        self._totals: dict[int, float] = {}
        self._unnamed: dict[int, _Error] = {}  # By view, until a check says which tensor it is.

    def freed(self, storage: int) -> None:
        self._wide.pop(storage, None)

    def loaded(self, view: View) -> None:
        if view.storage in self._lengths:
            write(self._widened(view), self._memory.tensor(view))

    def before_call(self, call: Call, op: ops.Op, arguments: list[Any]) -> None:
        self._inherited = max((self._totals.get(view.storage, 0.0) for view in views_in(call.arguments)), default=0.0)
        self._computed = False
        if op.draws(call.arguments) or not any(view.storage in self._lengths for view in call.outputs()):
            return
        widened = op.bind(call.arguments, lambda view: self._argument(view, call))
        for index, parameter in enumerate(op.parameters[: len(widened)]):
            if parameter.name.endswith("dtype") and DTYPES.get(widened[index]) in FLOATS:
                widened[index] = torch.float64
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            for view, result in pair_results(call, op(widened)):
                if view.storage in self._lengths:
                    write(self._widened(view), result)
            self._computed = True
        except (RuntimeError, TypeError):  # It has no kernel for float64.
            self.left_out.add(call.op_type)
        finally:
            torch.set_default_dtype(default)

    def after_call(self, call: Call, op: ops.Op) -> None:
        for view in call.outputs():
            if view.storage not in self._lengths:
                continue
            if not self._computed:
                self.loaded(view)
            total, of_zero = _compare(self._memory.tensor(view), self._widened(view))
            added = total - self._inherited if total > self._inherited else 0.0
            self._totals[view.storage] = total
            # The optimizer writes a parameter several times, and the worst stands for them.
            earlier = self._unnamed.get(view.number)
            if earlier and earlier.added > added:
                earlier.total = total
            elif self._computed:
                self._unnamed[view.number] = _Error(total, added, of_zero, call.op_type)

    def check(self, name: str, check: Check, tensor: torch.Tensor) -> None:
        if error := self._unnamed.pop(check.view.number, None):
            place = vars(check.place)
            # A bias before a normalisation has such a gradient, and it does no harm.
            added = 0.0 if error.of_zero and place["phase"] != "forward" else error.added
            self.errors.append(
                {**place, "op_type": error.op, "dtype": check.view.dtype, "added": added, "error": error.total}
            )

    def _widened(self, view: View) -> torch.Tensor:
        if view.storage not in self._wide:
            length = self._lengths[view.storage]
            self._wide[view.storage] = torch.zeros(length, dtype=torch.float64, device=device_for(view.device))
        return self._wide[view.storage].as_strided(view.shape, view.strides, view.offset)

    def _argument(self, view: View, call: Call) -> torch.Tensor:
        if view.storage in self._lengths:
            return self._widened(view)
        tensor = self._memory.tensor(view)
        return tensor.to(torch.float64 if view.dtype in FLOATS else tensor.dtype, copy=view in call.written)


def _compare(rerun: torch.Tensor, wide: torch.Tensor) -> tuple[float, bool]:
    ours = rerun.double()
    if not (finite := wide.isfinite()).all():
        ours, wide = ours[finite], wide[finite]
    if not ours.isfinite().all():
        return math.inf, False
    difference, size, right_size = (torch.linalg.vector_norm(x).item() for x in (ours - wide, ours, wide))
    return (difference / max(size, right_size) if difference else 0.0), right_size < _NEARLY_ZERO * size
