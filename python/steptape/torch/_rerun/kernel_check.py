"""Holds each of Inductor's kernels to its graph in float64, and tells a wrong result from one that rounds differently.

The graph is executed twice: with the kernels' own precision, and in float64. The distance between those two says how
much rounding can do at each node. A kernel is wrong if it is far beyond that from float64, and so is a result.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from .distances import error_of, is_inexact, largest, numbers_of
from .graph import Evaluation, Launch, Rounding, StoredGraph, Value
from .memory import Memory
from .recipe import GraphTensor, View, key_of, views_in
from .trust import Trust, WrongKernel, trust_in

_TIMES_THE_TOLERANCE = 4  # What lies between close and wrong is unverified.
_LEAST_ERROR_AFTER_A_DECISION = 0.05  # Rounding can flip a comparison in a few elements.
_LARGEST_CLOSE = 0.25  # A result that rounding can take further, such as a gradient that should be zero, is noise.
_LARGEST_HALF = torch.finfo(torch.float16).max
_TF32 = 2.0**-10


class Outcome(enum.Enum):
    SAME_BITS = enum.auto()
    CLOSE = enum.auto()
    UNVERIFIED = enum.auto()
    OFF = enum.auto()
    UNCHECKED = enum.auto()  # It is no node of the graph, or its values stand in for the node's.


class KernelCheck:
    """For the graphs of one step, in turn."""

    def __init__(self) -> None:
        self.counts: Counter[Outcome] = Counter()
        self.first_unverified = ""  # A sentence that says why the first unverified buffer could not be verified.
        self.wrong: list[WrongKernel] = []
        self.refusals: list[tuple[str, str, bool]] = []  # Like the keys of `Verifier.unsupported_ops`.
        self.errors: list[dict[str, Any]] = []  # What rounding does to each buffer, as `Precision` has it.
        self._saved: tuple[dict[View, Value], dict[View, Value]] = ({}, {})
        self._trust_of_saved: dict[View, Trust] = {}

    def check(self, graph: StoredGraph, memory: Memory) -> None:
        narrow = Evaluation(graph, memory, Rounding.AS_FUSED, self._saved[0])
        wide = Evaluation(graph, memory, Rounding.FLOAT64, self._saved[1])
        recorded_on = {view.device.partition(":")[0] for view in views_in(graph.instruction.arguments)}
        least_floor = _TF32 if recorded_on - {"cpu", graph.device.type} else 0.0
        trust: dict[int, Trust] = {}
        off: list[WrongKernel] = []
        unverified = self.counts[Outcome.UNVERIFIED]
        reach_a_result: set[int] = set()  # The ids of those suspects.
        has_entries = any(tensor.op >= 0 for tensor in graph.instruction.tensors)  # An optimizer's kernels have none.
        for number, _ in zip(narrow.run(), wide.run(), strict=True):
            trust[number] = self._trust_in(number, graph, narrow, wide, trust, least_floor)
            for tensor in graph.tensors_of.get(number, ()):
                outcome, error = self._judge(tensor, number, graph, narrow, wide, trust[number])
                trusted = trust[number] = _after(trust[number], outcome, error, tensor, number, graph)
                if number in narrow.taken:
                    trust[number] = Trust(floor=trusted.floor)
                elif outcome is Outcome.SAME_BITS and not is_inexact(graph.nodes[number].dtype):
                    wide.values[number] = narrow.values[number]  # So both make the run's choices.
                    trust[number] = replace(trusted, noise=0.0, follows_decision=False, follows_flip=False)
                if outcome is Outcome.UNVERIFIED and not self.first_unverified:
                    self.first_unverified = _why_unverified(tensor, error, trusted)
                if outcome is Outcome.OFF and trusted.suspect:
                    off.append(trusted.suspect)
                    if tensor.op < 0 or number in graph.results:
                        reach_a_result.add(id(trusted.suspect))
                elif tensor.op >= 0 or not has_entries or outcome is Outcome.UNVERIFIED:
                    self.counts[outcome] += 1
            self._note_error(number, graph, trust)
        self.counts[Outcome.UNCHECKED] += sum(tensor.op >= 0 for tensor in graph.without_node)
        for suspect in off:
            if id(suspect) in reach_a_result:
                self.counts[Outcome.OFF] += 1
                self.wrong.append(suspect)
            else:
                self.counts[Outcome.UNVERIFIED] += 1
                reason = f"{suspect.tensor.place.tensor} is far from float64, but no result of its graph is."
                self.first_unverified = self.first_unverified or reason
        is_whole = self.counts[Outcome.UNVERIFIED] == unverified
        self.refusals += [(*refusal, is_whole) for refusal in narrow.refusals or wide.refusals]
        for view, result in zip(graph.instruction.results, graph.results, strict=False):
            if view and result is not None:
                self._trust_of_saved[view] = trust[result]

    def _trust_in(
        self,
        number: int,
        graph: StoredGraph,
        narrow: Evaluation,
        wide: Evaluation,
        trust: dict[int, Trust],
        least_floor: float,
    ) -> Trust:
        node = graph.nodes[number]
        if node.op == "input":
            return self._trust_of_saved.get(graph.argument_of(node), Trust()) if graph.is_backward else Trust()
        terms = [wide.values[other].value for other in node.inputs]
        inputs = [Trust(floor=least_floor), *(trust[other] for other in node.inputs)]
        return trust_in(node, narrow.values[number].value, wide.values[number].value, terms, inputs)

    def _judge(
        self, tensor: GraphTensor, number: int, graph: StoredGraph, narrow: Evaluation, wide: Evaluation, trust: Trust
    ) -> tuple[Outcome, float]:
        (ours, is_random), exact = narrow.values[number], wide.values[number].value
        dtype, is_guess = graph.nodes[number].dtype, graph.is_guess(tensor)
        if (
            number in narrow.taken
            or tensor.key is None
            or dtype is None
            or graph.nodes[number].name == "inductor_seeds"
        ):
            return Outcome.UNCHECKED, 0.0
        if not isinstance(ours, torch.Tensor) or is_random or number in narrow.missed:
            return Outcome.UNCHECKED if is_guess else Outcome.UNVERIFIED, 0.0
        if key_of(ours.to(dtype)) == tensor.key:
            return Outcome.SAME_BITS, 0.0
        if not isinstance(exact, torch.Tensor) or numbers_of(exact).numel() != tensor.key.numbers:
            return Outcome.UNCHECKED if is_guess else Outcome.UNVERIFIED, 0.0
        error = error_of(tensor, exact)
        if math.isinf(error) and not math.isinf(error_of(tensor, ours)):  # It overflows here too.
            error, trust = error_of(tensor, ours), replace(trust, noise=trust.floor)
        if not is_inexact(dtype) and trust.follows_decision:
            error = max(error, _LEAST_ERROR_AFTER_A_DECISION / 2)  # Other bits are other choices, whatever their mean.
            trust = replace(trust, floor=_LEAST_ERROR_AFTER_A_DECISION)
        if error <= trust.tolerance and not math.isinf(error):
            return Outcome.CLOSE if error <= _LARGEST_CLOSE else Outcome.UNCHECKED, error
        least = max(_TIMES_THE_TOLERANCE * trust.tolerance, _LEAST_ERROR_AFTER_A_DECISION * trust.follows_decision)
        if is_guess:
            return Outcome.UNCHECKED, error
        may_overflow = (
            math.isinf(error)
            and not (ours.isfinite().all() and largest(ours) < _LARGEST_HALF / 2)
            and trust.floor > 1e-4
        )
        return Outcome.UNVERIFIED if error <= least or may_overflow or trust.follows_flip else Outcome.OFF, error

    def _note_error(self, number: int, graph: StoredGraph, trust: dict[int, Trust]) -> None:
        node = graph.nodes[number]
        for tensor in graph.tensors_of.get(number, ())[:1]:
            if tensor.op >= 0 and node.dtype and node.dtype.is_floating_point and number not in graph.guesses:
                fused = graph.launches[tensor.op].nodes
                read = {other for inner in fused for other in graph.nodes[inner].inputs} - {*fused}
                total = min(trust[number].noise, 1.0)
                added = max(total - max((trust[other].noise for other in read if other in trust), default=0.0), 0.0)
                dtype = str(node.dtype).removeprefix("torch.")
                self.errors.append({**vars(tensor.place), "dtype": dtype, "added": added * (total < 1), "error": total})


def _after(trust: Trust, outcome: Outcome, error: float, tensor: GraphTensor, number: int, graph: StoredGraph) -> Trust:
    dtype = graph.nodes[number].dtype
    if outcome is not Outcome.OFF and error and dtype and not is_inexact(dtype):
        return replace(trust, follows_flip=trust.follows_flip or not trust.suspect)
    if outcome in (Outcome.OFF, Outcome.UNVERIFIED) and error and not trust.suspect:
        return replace(trust, suspect=_blame(tensor, number, graph, error, trust.tolerance))
    return trust


def _why_unverified(tensor: GraphTensor, error: float, trust: Trust) -> str:
    name = tensor.place.tensor
    if not error:
        return f"{name} follows an op that could not be executed, or random numbers that were not kept."
    if trust.follows_flip or (trust.follows_decision and error > _TIMES_THE_TOLERANCE * trust.tolerance):
        return f"{name} has an error of {error:.1e}, after a comparison that rounding may have flipped."
    return f"{name} has an error of {error:.1e}, which is a little more than the {trust.tolerance:.1e} of rounding."


def _blame(tensor: GraphTensor, number: int, graph: StoredGraph, error: float, tolerance: float) -> WrongKernel:
    """A result is a buffer, or a view of one."""
    by_values, writers = tensor.recorded.is_kept(), {node: each for each in graph.launches for node in each.writes}
    while number not in writers and graph.nodes[number].inputs:
        number = graph.nodes[number].inputs[0]
    buffer = tensor if tensor.op >= 0 else next((t for t in graph.tensors_of.get(number, ()) if t.op >= 0), tensor)
    launch = graph.launches[buffer.op] if buffer.op >= 0 else writers.get(number, Launch([], [], ""))
    return WrongKernel(buffer, launch.kernel, error, tolerance, by_values, [graph.nodes[node] for node in launch.nodes])
