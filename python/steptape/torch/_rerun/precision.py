"""Executes a step in float64 beside its rerun, and measures what each op adds to the error.

Integers, masks and random numbers come from the rerun, so both make the same choices.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch

from . import ops
from .defaults import with_defaults
from .distances import numbers_of
from .execution import Watcher, pair_results
from .float64 import WideMemory, call_in_float64, widen
from .memory import Memory, write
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
        self._wide = WideMemory(step)
        self._totals: dict[int, float] = {}
        self._unnamed: dict[int, _Error] = {}  # By view, until a check says which tensor it is.

    def freed(self, storage: int) -> None:
        self._wide.free(storage)

    def loaded(self, view: View) -> None:
        if self._wide.is_wide(view):
            write(self._wide.tensor(view), self._memory.tensor(view))

    def before_call(self, call: Call, op: ops.Op, arguments: list[Any]) -> None:
        self._inherited = max((self._totals.get(view.storage, 0.0) for view in views_in(call.arguments)), default=0.0)
        self._computed: set[View] = set()
        if op.draws(call.arguments) or not any(map(self._wide.is_wide, call.outputs())):
            return
        widened = op.bind(call.arguments, lambda view: self._argument(view, call))
        try:
            for view, result in pair_results(call, call_in_float64(op, with_defaults(op, call, widened))):
                if self._wide.is_wide(view):
                    write(self._wide.tensor(view), result)
                    self._computed.add(view)
            self._computed.update(call.written)
        except (RuntimeError, TypeError):  # It has no kernel for float64.
            self.left_out.add(call.op_type)

    def after_call(self, call: Call, op: ops.Op) -> None:
        for view in call.outputs():
            if not self._wide.is_wide(view):
                continue
            if view not in self._computed:
                self.loaded(view)
            total, of_zero = _compare(numbers_of(self._memory.tensor(view)), numbers_of(self._wide.tensor(view)))
            added = total - self._inherited if total > self._inherited else 0.0
            self._totals[view.storage] = total
            # The optimizer writes a parameter several times, and the worst stands for them.
            earlier = self._unnamed.get(view.number)
            if earlier and earlier.added > added:
                earlier.total = total
            elif view in self._computed:
                self._unnamed[view.number] = _Error(total, added, of_zero, call.op_type)

    def check(self, name: str, check: Check, tensor: torch.Tensor) -> None:
        if error := self._unnamed.pop(check.view.number, None):
            place = vars(check.place)
            # A bias before a normalisation has such a gradient, and it does no harm.
            added = 0.0 if error.of_zero and place["phase"] != "forward" else error.added
            self.errors.append(
                {**place, "op_type": error.op, "dtype": check.view.dtype, "added": added, "error": error.total}
            )

    def _argument(self, view: View, call: Call) -> torch.Tensor:
        if self._wide.is_wide(view):
            return self._wide.tensor(view)
        tensor = widen(self._memory.tensor(view))
        return tensor.clone() if view in call.written else tensor


def _compare(ours: torch.Tensor, wide: torch.Tensor) -> tuple[float, bool]:
    if not (finite := wide.isfinite()).all():
        ours, wide = ours[finite], wide[finite]
    if not ours.isfinite().all():
        return math.inf, False
    difference, size, right_size = (torch.linalg.vector_norm(x).item() for x in (ours - wide, ours, wide))
    return (difference / max(size, right_size) if difference else 0.0), right_size < _NEARLY_ZERO * size
