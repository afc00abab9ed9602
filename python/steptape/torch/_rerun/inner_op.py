"""Finds the op inside a fused kernel that made a NaN or Inf, by executing its graph op by op."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

import torch

from ...errors import NotRecorded
from .execution import Watcher
from .graph import Evaluation, Node, Rounding, StoredGraph, Value
from .memory import Memory
from .recipe import GraphTensor, Name, View, name_of

_MOST_INPUTS_DESCRIBED = 3
_FILLS = frozenset(
    {"full", "full_like", "scalar_tensor", "constant", "constant_pad_nd", "input", "masked_fill", "where"}
)


class InnerOp(NamedTuple):
    """As in replayer/trace/value_source.h."""

    type: str = ""
    scope: str = ""
    source: str = ""
    part_of: str = ""
    evidence: str = ""
    message: str = ""


class _Numbers(NamedTuple):
    size: int
    nan: int
    positive_inf: int
    negative_inf: int
    zero: int
    negative: int
    least: float
    greatest: float

    @property
    def is_bad(self) -> bool:
        return self.nan + self.positive_inf + self.negative_inf > 0

    def non_finite(self) -> str:
        counts = ((self.nan, "NaN"), (self.positive_inf, "+Inf"), (self.negative_inf, "-Inf"))
        return ", ".join(f"{count} {kind}" for count, kind in counts if count)

    def describe(self) -> str:
        held = [self.non_finite(), _counted(self.zero, "zero"), _counted(self.negative, "negative number")]
        parts = ["held " + " and ".join(filter(None, held))] if any(held) else []
        if self.least <= self.greatest:
            parts.append(f"ran from {self.least:.6g} to {self.greatest:.6g}")
        return ", and ".join(parts)


class InnerOpSearch(Watcher):
    """Executes every graph of the step up to the one that wrote `wanted`, since a backward graph needs its forward."""

    def __init__(self, wanted: Name) -> None:
        self.found: InnerOp | None = None
        self._wanted = wanted
        # A kernel may also round where eager code does, and overflow there.
        self._saved: dict[Rounding, dict[View, Value]] = {Rounding.AS_FUSED: {}, Rounding.AS_EAGER: {}}

    def executes_graphs(self) -> bool:
        return self.found is None

    def graph(self, graph: StoredGraph, memory: Memory) -> None:
        buffer = next((each for each in graph.instruction.tensors if name_of(each.place) == self._wanted), None)
        for rounding, saved in self._saved.items():
            evaluation = Evaluation(graph, memory, rounding, saved)
            if buffer is None:
                for _ in evaluation.run():
                    pass
            elif not (self.found and self.found.type):
                self.found = _Walk(graph, evaluation).from_buffer(buffer)

    def answer(self) -> InnerOp:
        if self.found is None:
            raise NotRecorded("the step's recipe lacks its graph")
        return self.found


class _Walk:
    def __init__(self, graph: StoredGraph, evaluation: Evaluation) -> None:
        self._graph, self._refusals = graph, evaluation.refusals
        self._numbers: dict[int, _Numbers] = {}
        self._causes: dict[int, list[int]] = {}  # For a node that is not finite, the inputs that pass that on to it.
        self._masks: set[int] = set()  # Those whose -Inf is filled in on purpose.
        self._unsure: set[int] = set()
        for number in evaluation.run():
            value, is_random = evaluation.values[number]
            if value is None or is_random:
                self._unsure.add(number)
            if numbers := _numbers_of(value):
                self._numbers[number] = numbers
                if numbers.is_bad:
                    self._note_causes(number, evaluation)

    def from_buffer(self, buffer: GraphTensor) -> InnerOp:
        launch, node = self._graph.launches[buffer.op], self._graph.node_of(buffer)
        starts = [n for n in (node, *launch.nodes[::-1]) if n in self._causes and n not in self._masks]
        if not starts:
            if self._unsure.isdisjoint(launch.nodes) and launch.nodes:
                return InnerOp(
                    message=f"Executed one by one, the ops of {launch.kernel} give finite numbers. So the compiled "
                    "kernel may be wrong. steptape rerun holds each kernel to float64."
                )
            reason = "{} could not be executed: {}".format(*self._refusals[0]) if self._refusals else ""
            raise NotRecorded(reason or "it depends on random numbers that cannot be drawn again")
        origin = starts[0]
        assert origin is not None
        while cause := next((other for other in self._causes[origin] if self._graph.nodes[other].op != "input"), None):
            origin = cause
        return self._describe(origin, launch.kernel)

    def _note_causes(self, number: int, evaluation: Evaluation) -> None:
        node, numbers = self._graph.nodes[number], self._numbers[number]
        bad = [other for other in node.inputs if other in self._causes]
        if node.name == "where" and len(node.inputs) == len(node.arguments):  # Only the chosen elements count.
            chosen, yes, no = (evaluation.values[other].value for other in node.inputs)
            taken = ((chosen & ~yes.isfinite()).any(), (~chosen & ~no.isfinite()).any())
            bad = [other for other, is_taken in zip(node.inputs[1:], taken, strict=True) if is_taken]
        self._causes[number] = sorted(set(bad) - self._masks, key=lambda other: (not self._numbers[other].nan, other))
        lowest = -torch.finfo(node.dtype or torch.float32).max / 2 if node.dtype and node.dtype.is_floating_point else 0
        is_meant = (
            bad
            or node.name in _FILLS
            or any(self._numbers[o].least < lowest for o in node.inputs if o in self._numbers)
        )
        if not numbers.nan and not numbers.positive_inf and not self._causes[number] and is_meant:
            self._masks.add(number)

    def _describe(self, origin: int, kernel: str) -> InnerOp:
        node, numbers = self._graph.nodes[origin], self._numbers[origin]
        sentences = [f"The op is in {node.scope}."] if node.scope else []
        if self._graph.is_backward and node.part_of:
            sentences.append(f"It is part of the backward of {node.part_of}{_at(node)}.")
        elif node.part_of not in ("", node.name):
            sentences.append(f"It is part of {node.part_of}.")
        inputs = [other for other in node.inputs if other in self._numbers][:_MOST_INPUTS_DESCRIBED]
        for ordinal, other in zip(("first ", "second ", "third "), inputs, strict=False):
            sentences.append(f"Its {ordinal * (len(inputs) > 1)}input {self._numbers[other].describe()}.")
        sentences.append(f"Steptape found this op by executing the ops of the fused kernel {kernel} one by one.")
        evidence = numbers.non_finite() + (f" among {numbers.size}" if numbers.size > 1 else "")
        return InnerOp(node.op_type, node.scope, node.source, node.part_of, evidence, " ".join(sentences))


def _numbers_of(value: Any) -> _Numbers | None:
    """The floats of a tensor, or of an op's several results."""
    parts = value if isinstance(value, list | tuple) else [value]
    floats = [
        part.reshape(-1).double() for part in parts if isinstance(part, torch.Tensor) and part.is_floating_point()
    ]
    if not floats or not (x := torch.cat(floats)).numel():
        return None
    finite = x[x.isfinite()]
    counts = (x.isnan(), x.isposinf(), x.isneginf(), finite == 0, finite < 0)
    least, greatest = (finite.min().item(), finite.max().item()) if finite.numel() else (1.0, 0.0)
    nan, positive_inf, negative_inf, zero, negative = (int(each.sum()) for each in counts)
    return _Numbers(x.numel(), nan, positive_inf, negative_inf, zero, negative, least, greatest)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count > 1)}" if count else ""


def _at(node: Node) -> str:
    return f" at {os.path.basename(node.source)}" if node.source else ""
