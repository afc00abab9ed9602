"""Holds each of Inductor's kernels to its graph in float64, and tells a wrong result from one that rounds differently.

The graph is executed twice: with the kernels' own precision, and in float64. The distance between those two says how
much rounding can do at each node. A kernel is wrong if it is far beyond that from float64, and so is a result.
"""

from __future__ import annotations

import enum
import math
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ..._read.tensor import Tensor
from .graph import Evaluation, Launch, Node, Rounding, StoredGraph, Value
from .memory import Memory
from .recipe import GraphTensor, View, key_of, values_of, views_in

_TIMES_THE_NOISE = 8
_TIMES_THE_TOLERANCE = 4  # What lies between close and wrong is unverified.
_LEAST_TOLERANCE = 2e-5  # A summary is no more exact.
_LEAST_ERROR_AFTER_A_DECISION = 0.05  # Rounding can flip a comparison in a few elements.
_FEW_NUMBERS = 32  # With fewer, the distance at one node may be small by chance.
_LARGEST_HALF = torch.finfo(torch.float16).max
_TF32 = 2.0**-10
_SUMS = frozenset({"add", "sub", "sum", "mean", "cumsum"})
_STEPS = frozenset({"floor", "ceil", "round", "trunc", "sign", "sgn", "remainder", "fmod", "floor_divide"})


class Outcome(enum.Enum):
    SAME_BITS = enum.auto()
    CLOSE = enum.auto()
    UNVERIFIED = enum.auto()
    OFF = enum.auto()
    UNCHECKED = enum.auto()  # It is no node of the graph, or its values stand in for the node's.


class WrongKernel(NamedTuple):
    tensor: GraphTensor
    kernel: str
    error: float
    tolerance: float
    by_values: bool  # Otherwise only its summary was compared, and the error is at least this.
    fused: list[Node]


@dataclass(frozen=True)
class _Trust:
    """How far a node may be from float64, relative to its size."""

    noise: float = 0.0
    floor: float = 0.0  # From the coarsest dtype and the longest sum on the way to it.
    follows_decision: bool = False
    follows_flip: bool = False  # The run decided something otherwise than the execution here.
    # The first buffer on the way that was beyond its tolerance. Its error may show in full only in later ones.
    suspect: WrongKernel | None = None

    @property
    def tolerance(self) -> float:
        return _TIMES_THE_NOISE * self.noise + max(2 * self.floor, _LEAST_TOLERANCE)


class KernelCheck:
    """For the graphs of one step, in turn."""

    def __init__(self) -> None:
        self.counts: Counter[Outcome] = Counter()
        self.wrong: list[WrongKernel] = []
        self.refusals: list[tuple[str, str]] = []
        self.errors: list[dict[str, Any]] = []  # What rounding does to each buffer, as `Precision` has it.
        self._saved: tuple[dict[View, Value], dict[View, Value]] = ({}, {})
        self._trust_of_saved: dict[View, _Trust] = {}

    def check(self, graph: StoredGraph, memory: Memory) -> None:
        narrow = Evaluation(graph, memory, Rounding.AS_FUSED, self._saved[0])
        wide = Evaluation(graph, memory, Rounding.FLOAT64, self._saved[1])
        recorded_on = {view.device.partition(":")[0] for view in views_in(graph.instruction.arguments)}
        least_floor = _TF32 if recorded_on - {"cpu", graph.device.type} else 0.0
        trust: dict[int, _Trust] = {}
        off: list[WrongKernel] = []
        reach_a_result: set[int] = set()  # The ids of those suspects.
        has_entries = any(tensor.op >= 0 for tensor in graph.instruction.tensors)  # An optimizer's kernels have none.
        for number, _ in zip(narrow.run(), wide.run(), strict=True):
            trust[number] = self._trust_in(number, graph, narrow, wide, trust, least_floor)
            for tensor in graph.tensors_of.get(number, ()):
                outcome, error = self._judge(tensor, number, graph, narrow, wide, trust[number])
                trusted = trust[number] = _after(trust[number], outcome, error, tensor, number, graph)
                if outcome is Outcome.SAME_BITS and not narrow.values[number].value.is_floating_point():
                    wide.values[number] = narrow.values[number]  # So both make the run's choices.
                if outcome is Outcome.OFF and trusted.suspect:
                    off.append(trusted.suspect)
                    if tensor.op < 0 or number in graph.results:
                        reach_a_result.add(id(trusted.suspect))
                elif tensor.op >= 0 or not has_entries or outcome is Outcome.UNVERIFIED:
                    self.counts[outcome] += 1
            self._note_error(number, graph, trust)
        self.counts[Outcome.UNCHECKED] += sum(tensor.op >= 0 for tensor in graph.without_node)
        self.counts.update(Outcome.OFF if id(suspect) in reach_a_result else Outcome.UNVERIFIED for suspect in off)
        self.wrong += [suspect for suspect in off if id(suspect) in reach_a_result]
        self.refusals += narrow.refusals
        for view, result in zip(graph.instruction.results, graph.results, strict=False):
            if view and result is not None:
                self._trust_of_saved[view] = trust[result]

    def _trust_in(
        self,
        number: int,
        graph: StoredGraph,
        narrow: Evaluation,
        wide: Evaluation,
        trust: dict[int, _Trust],
        least_floor: float,
    ) -> _Trust:
        node, ours, exact = graph.nodes[number], narrow.values[number].value, wide.values[number].value
        if node.op == "input":
            argument = graph.argument_of(node)
            return self._trust_of_saved.get(argument, _Trust()) if graph.is_backward else _Trust()
        inputs = [trust[other] for other in node.inputs]
        inherited = max((each.noise for each in inputs), default=0.0)
        floor = max([least_floor, *(each.floor for each in inputs)])
        is_inexact = any(each.floor for each in inputs)
        is_float = bool(node.dtype and node.dtype.is_floating_point)
        decides = is_inexact and ((node.dtype is not None and not is_float) or node.name in _STEPS)
        noise = inherited
        if isinstance(ours, torch.Tensor) and isinstance(exact, torch.Tensor) and ours.shape == exact.shape:
            noise = _distance(ours, exact)
            if exact.numel() < _FEW_NUMBERS:
                noise = max(noise, min(inherited, 1.0))
        if node.dtype and is_float and isinstance(exact, torch.Tensor):
            floor = max(floor, torch.finfo(node.dtype).eps)
            for term in (wide.values[other].value for other in node.inputs if node.name in _SUMS):
                if isinstance(term, torch.Tensor):  # The order of a sum matters, and more so where it cancels.
                    terms = max(term.numel() / max(exact.numel(), 1), 1)
                    rounding = torch.finfo(torch.float32).eps * math.sqrt(terms)
                    size = _size(term) / (terms if node.name == "mean" else 1)
                    floor, noise = (
                        max(floor, rounding),
                        max(noise, _ratio(rounding * size / _TIMES_THE_NOISE, _size(exact))),
                    )
        return _Trust(
            noise,
            floor,
            decides or any(each.follows_decision for each in inputs),
            any(each.follows_flip for each in inputs),
            next((each.suspect for each in inputs if each.suspect), None),
        )

    def _judge(
        self, tensor: GraphTensor, number: int, graph: StoredGraph, narrow: Evaluation, wide: Evaluation, trust: _Trust
    ) -> tuple[Outcome, float]:
        (ours, is_random), exact = narrow.values[number], wide.values[number].value
        dtype, is_guess = graph.nodes[number].dtype, number in graph.guesses and tensor.op >= 0
        if (
            number in narrow.taken
            or tensor.key is None
            or dtype is None
            or graph.nodes[number].name == "inductor_seeds"
        ):
            return Outcome.UNCHECKED, 0.0
        if not isinstance(ours, torch.Tensor) or is_random:
            return Outcome.UNCHECKED if is_guess else Outcome.UNVERIFIED, 0.0
        if key_of(ours.to(dtype)) == tensor.key:
            return Outcome.SAME_BITS, 0.0
        if not isinstance(exact, torch.Tensor) or exact.is_complex() or exact.numel() != tensor.key.numbers:
            return Outcome.UNCHECKED if is_guess else Outcome.UNVERIFIED, 0.0
        error = _error_of(tensor, exact)
        if math.isinf(error) and not math.isinf(_error_of(tensor, ours.double())):  # It overflows here too.
            error, trust = _error_of(tensor, ours.double()), replace(trust, noise=trust.floor)
        if not dtype.is_floating_point and trust.follows_decision:
            trust = replace(trust, floor=_LEAST_ERROR_AFTER_A_DECISION)
        if error <= trust.tolerance and not math.isinf(error):
            return Outcome.CLOSE, error
        least = max(_TIMES_THE_TOLERANCE * trust.tolerance, _LEAST_ERROR_AFTER_A_DECISION * trust.follows_decision)
        if is_guess:
            return Outcome.UNCHECKED, error
        may_overflow = (
            math.isinf(error)
            and not (ours.isfinite().all() and _largest(ours) < _LARGEST_HALF / 2)
            and trust.floor > 1e-4
        )
        return Outcome.UNVERIFIED if error <= least or may_overflow or trust.follows_flip else Outcome.OFF, error

    def _note_error(self, number: int, graph: StoredGraph, trust: dict[int, _Trust]) -> None:
        node = graph.nodes[number]
        for tensor in graph.tensors_of.get(number, ())[:1]:
            if tensor.op >= 0 and node.dtype and node.dtype.is_floating_point and number not in graph.guesses:
                fused = graph.launches[tensor.op].nodes
                read = {other for inner in fused for other in graph.nodes[inner].inputs} - {*fused}
                total = min(trust[number].noise, 1.0)
                added = max(total - max((trust[other].noise for other in read if other in trust), default=0.0), 0.0)
                dtype = str(node.dtype).removeprefix("torch.")
                self.errors.append({**vars(tensor.place), "dtype": dtype, "added": added * (total < 1), "error": total})


def _after(
    trust: _Trust, outcome: Outcome, error: float, tensor: GraphTensor, number: int, graph: StoredGraph
) -> _Trust:
    dtype = graph.nodes[number].dtype
    if outcome in (Outcome.CLOSE, Outcome.UNVERIFIED) and dtype and not dtype.is_floating_point:
        return replace(trust, follows_flip=trust.follows_flip or not trust.suspect)
    if outcome in (Outcome.OFF, Outcome.UNVERIFIED) and error and not trust.suspect:
        return replace(trust, suspect=_blame(tensor, number, graph, error, trust.tolerance))
    return trust


def _blame(tensor: GraphTensor, number: int, graph: StoredGraph, error: float, tolerance: float) -> WrongKernel:
    """A result is a buffer, or a view of one."""
    by_values, writers = tensor.recorded.is_kept(), {node: each for each in graph.launches for node in each.writes}
    while number not in writers and graph.nodes[number].inputs:
        number = graph.nodes[number].inputs[0]
    buffer = tensor if tensor.op >= 0 else next((t for t in graph.tensors_of.get(number, ()) if t.op >= 0), tensor)
    launch = graph.launches[buffer.op] if buffer.op >= 0 else writers.get(number, Launch([], [], ""))
    return WrongKernel(buffer, launch.kernel, error, tolerance, by_values, [graph.nodes[node] for node in launch.nodes])


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.double().nan_to_num(0.0, 0.0, 0.0) if not tensor.is_complex() else tensor.abs().double()


def _largest(tensor: torch.Tensor) -> float:
    return _finite(tensor).abs().max().item() if tensor.numel() else 0.0


def _size(tensor: torch.Tensor) -> float:
    """The root mean square of its finite numbers."""
    return float(torch.linalg.vector_norm(_finite(tensor))) / math.sqrt(max(tensor.numel(), 1))


def _ratio(error: float, size: float) -> float:
    return error / size if size else float(error > 0)


def _distance(ours: torch.Tensor, exact: torch.Tensor) -> float:
    if not torch.equal(ours.isfinite(), exact.isfinite()):
        return math.inf
    return _ratio(_size(_finite(ours) - _finite(exact)), _size(exact))


def _error_of(tensor: GraphTensor, exact: torch.Tensor) -> float:
    """Relative to the size of `exact`. Summaries give no more than the values would."""
    recorded, finite = Tensor(tensor.recorded), exact[exact.isfinite()].double()
    summary = recorded.summary
    if summary.count - summary.nan - summary.positive_inf - summary.negative_inf != finite.numel():
        return math.inf
    if tensor.recorded.is_kept() and (tensor.op < 0 or recorded.shape == tuple(exact.shape)):
        return _distance(values_of(tensor.recorded).to(exact.device).reshape(exact.shape), exact)
    if not finite.numel():
        return 0.0
    deviation = finite.std().item() if finite.numel() > 1 else 0.0
    ours = (finite.mean().item(), finite.abs().mean().item(), deviation)
    differences = map(lambda a, b: abs(a - b), ours, (summary.mean, summary.abs_mean, summary.std))
    return _ratio(max(differences), _size(finite))
