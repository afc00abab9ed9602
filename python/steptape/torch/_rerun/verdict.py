"""Checks a rerun's outputs against their fingerprints, and says what a mismatch means."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from ... import _native
from ..._records import Place
from .. import _numerics
from .execution import Watcher
from .graph import StoredGraph
from .kernel_check import KernelCheck
from .memory import Memory
from .ops import Op
from .recipe import Call, Check, Key, Recipe, View, key_of, views_in
from .trust import WrongKernel

# What chooses kernels, and a rerun cannot set.
_FACTS = (
    *("torch", "torch.cpu_capability", "torch.gpu", "cpu.model", "cpu.vectors"),
    *("env.CUBLAS_WORKSPACE_CONFIG", "env.MKL_CBWR", "env.NVIDIA_TF32_OVERRIDE", "env.ONEDNN_MAX_CPU_ISA"),
)


class Mismatch(NamedTuple):
    place: Place
    got: Key | None
    held: bool


class Verifier(Watcher):
    """Counts in the wanted steps. The first mismatch may lie in one that only leads up to them."""

    def __init__(self, wanted_steps: Collection[int]) -> None:
        self.verified = self.mismatched = self.unverified = 0
        self.first: Mismatch | None = None
        self.unsupported_ops: Counter[tuple[str, str, bool]] = Counter()
        self.written_without_op: Counter[str] = Counter()
        self.exceptions: list[dict[str, Any]] = []
        self.kernels: list[KernelCheck] = []  # One for each wanted step.
        self._wanted = set(wanted_steps)
        self._suspect: Mismatch | None = None  # The first since a step began with the right state.
        self._unknown_held: set[str] = set()

    def begin(self, step: Recipe, memory: Memory) -> None:
        self._memory, self._step, self._counts = memory, step.step, step.step in self._wanted
        self._earlier, self._suspect = self._suspect, None
        self._unknown: set[int] = set()  # The storages that depend on an op that could not be executed.
        self._taken: str | None = None
        self._from_graphs: set[int] = set()  # The storages that hold a compiled graph's results, as the trace has them.
        if self._counts:
            self.kernels.append(KernelCheck())

    def executes_graphs(self) -> bool:
        return self._counts

    def graph(self, graph: StoredGraph, memory: Memory) -> None:
        self.kernels[-1].check(graph, memory)
        self._from_graphs.update(
            view.storage for view in views_in([graph.instruction.results, graph.instruction.written])
        )

    def began_with(self, name: str, key: Key, view: View) -> None:
        if (self._earlier or name in self._unknown_held) and key_of(self._memory.tensor(view)) != key:
            if name in self._unknown_held:
                self._unknown.add(view.storage)
            else:
                self._suspect = self._earlier

    def changed(self, name: str) -> None:
        self._taken = name
        if self._counts:
            self.written_without_op[name] += 1

    def after_call(self, call: Call, op: Op) -> None:
        self._from_graphs.difference_update(view.storage for view in call.outputs())
        if self._unknown and any(view.storage in self._unknown for view in views_in(call.arguments)):
            self._unknown.update(view.storage for view in call.outputs())

    def check(self, name: str, check: Check, tensor: torch.Tensor) -> None:
        taken, self._taken = self._taken == name, None
        if check.held:
            (self._unknown_held.add if check.view.storage in self._unknown else self._unknown_held.discard)(name)
        if taken or (self._suspect and not self._counts):
            return
        got = key_of(tensor)
        if check.key is not None and got == check.key:
            self.verified += self._counts and check.view.storage not in self._from_graphs
        elif check.key is None or check.view.storage in self._unknown:
            self.unverified += self._counts
        else:
            self._suspect = self._suspect or Mismatch(check.place, got, check.held)
            if self._counts:
                self.mismatched += 1
                self.first = self.first or self._suspect

    def bridged(self, op_type: str, reason: str) -> None:
        if self._counts:
            self.unsupported_ops[op_type, reason, True] += 1

    def raised(self, op_type: str, message: str | None) -> None:
        if self._counts:
            self.exceptions.append({"step": self._step, "op_type": op_type, "message": message})

    def failed(self, call: Call, reason: str) -> None:
        self.unsupported_ops[call.op_type, reason, False] += 1
        if not self._suspect:  # Otherwise it may have raised because of that.
            self._unknown.update(view.storage for view in call.outputs())


def environment_differences(recorded: Mapping[str, str]) -> list[dict[str, Any]]:
    here = {**dict(_native.describe_machine()), **_numerics.build()}
    facts = ({"key": key, "a": recorded.get(key, ""), "b": here.get(key, "")} for key in _FACTS)
    return [fact for fact in facts if fact["a"] != fact["b"]]


def each_once(wrong: Iterable[WrongKernel]) -> list[WrongKernel]:
    """A kernel may be wrong in several buffers and steps."""
    first: dict[str, WrongKernel] = {}
    for kernel in wrong:
        first.setdefault(re.sub(r":\d+$", "", kernel.tensor.place.tensor), kernel)
    return [*first.values()]


def fields_of(wrong: WrongKernel) -> dict[str, Any]:
    fused = dict.fromkeys((node.part_of or node.name, node.scope, node.source) for node in wrong.fused)
    return {
        **vars(wrong.tensor.place),
        "kernel": wrong.kernel,
        "error": wrong.error,
        "tolerance": wrong.tolerance,
        "compared": "values" if wrong.by_values else "summary",
        "fused": [{"op_type": label, "scope": scope, "source": source} for label, scope, source in fused],
    }


def explain_wrong(wrong: WrongKernel) -> str:
    what = f"The compiled kernel {wrong.kernel}" if wrong.kernel else "This op of a compiled graph"
    if math.isinf(wrong.error):
        distance = "It has NaN or Inf where float64 has none, or the reverse"
    else:
        at_least = "" if wrong.by_values else "at least "
        distance = f"Its relative error against float64 is {at_least}{wrong.error:.1e}, "
        distance += f"where rounding explains {wrong.tolerance:.1e}"
    return f"{what} is wrong. {distance}. Run that code without torch.compile, and report the bug to PyTorch."


def explain(first: Mismatch, *, same_environment: bool, repeatable: bool) -> str:
    if not repeatable:
        meaning = "A second rerun gave yet other bits: the kernel is nondeterministic."
    elif same_environment:
        meaning = (
            "The environment is the same, and a second rerun agreed with the first. So the kernel is nondeterministic "
            "or hardware was faulty, unless the run changed a precision switch or wrote through a pointer unnoticed."
        )
    else:
        meaning = "This is another environment, whose kernels may round differently. --dtype float64 shows by how much."
    hint = " Record with optimizer_temporaries to verify the update op by op." if first.held else ""
    return f"All before it was verified. {meaning}{hint}"
