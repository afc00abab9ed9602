"""Holds each op of a run to float64: how much rounding adds there, where that does harm, and what it cannot explain."""

import contextlib
import math
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ... import _native
from .._rerun.distances import error_of, largest, numbers_of, size_of
from .._rerun.execution import pair_results
from .._rerun.float64 import call_in_float64, widen
from .._rerun.graph import StoredGraph
from .._rerun.kernel_check import KernelCheck
from .._rerun.memory import Memory
from .._rerun.recipe import GraphTensor, Key, Recipe, key_of
from .flow import Flow, Node, Origin
from .inputs import Treatment
from .measure import MASKED, distance, epsilon_of, name_of, norm
from .observer import Called, Observer

_TIMES_EPSILON = 4
_LEAST_FAULT = 1e-4
_TIMES_THE_NOISE = 16
_ALL_NOISE = 0.25
_NEARLY_ZERO = 1e-6
_TF32 = 2.0**-10
_HALF_EPSILON = 1e-4  # Every dtype of 16 bits or fewer has more.
_LOWEST_HALF = -6e4
_LARGEST_POSITION = 1e9
# These may add up many numbers in 16 bits, and lose any share of the sum.
_ACCUMULATES = re.compile("index_add|index_put|scatter|embedding|cum|_backward|loss|col2im|prod|sum|mean|pool")
_HAS_FREE_SIGNS = re.compile("linalg_(eig|svd|qr|lstsq|lu|ldl)|geqrf")


class Fault(NamedTuple):
    """A result that is further from float64 than rounding explains."""

    node: Node
    error: float
    tolerance: float
    is_reproduced: bool  # The kernel gives it here too. Otherwise only the trace has it.


class Harm(NamedTuple):
    node: Node
    what: str
    is_overflow: bool = False
    may_be_mask: bool = False


class Audit(Observer):
    def __init__(self, flow: Flow) -> None:
        self.error: dict[int, float] = {}  # For each node, its distance from float64.
        self.added: dict[int, float] = {}
        self.of_zero: set[int] = set()  # The nodes whose right result is zero, and those that only pass such noise on.
        self.rounded: list[tuple[Node, torch.dtype]] = []  # The inputs that were rounded as the other run's are.
        self.treatments: dict[int, Treatment] = {}  # For each input.
        self.faults: list[Fault] = []
        self.harm: list[Harm] = []
        self.kernels: list[KernelCheck] = []
        self.other_bits: set[int] = set()  # The nodes that the rerun does not give bit for bit, and all after them.
        self.other_choices: set[int] = set()  # Those after an integer or a random number that it does not.
        self.other_draws: set[int] = set()
        self._flow = flow
        self._own: dict[int, float] = {}  # The distance from float64 on the same inputs.
        self._epsilon: dict[int, float] = {}  # Of the coarsest dtype on the way.
        self._noise = torch.Generator().manual_seed(0)

    def begin(self, step: Recipe) -> None:
        self.kernels.append(KernelCheck())
        precisions = [value for name, value in step.settings if name.startswith("mkldnn.")]
        on_device = any(view.device != "cpu" for view in step.views)
        self._least_epsilon = (
            epsilon_of(torch.bfloat16) if "bf16" in precisions else _TF32 if on_device or "tf32" in precisions else 0.0
        )

    def given(self, node: Node, treatment: Treatment, native: torch.Tensor, wide: torch.Tensor) -> None:
        self._epsilon[node.index] = epsilon_of(node.dtype)
        self.treatments[node.index] = treatment
        if dtype := treatment.rounded_to:
            self.rounded.append((node, dtype))
            self.error[node.index] = epsilon_of(dtype) / 4  # About that, and measuring it would take a pass.
            if _merges_integers(native, wide):
                self.harm.append(Harm(node, f"holds integers that {name_of(dtype)} cannot tell apart"))

    def made(self, node: Node, native: torch.Tensor, wide: torch.Tensor, called: Called | None) -> None:
        index = node.index
        for tainted in (self.other_bits, self.other_choices):
            if tainted and not tainted.isdisjoint(node.parents):
                tainted.add(index)
        inherited = self._inherited(node)
        self._epsilon[index] = max([epsilon_of(node.dtype), *(self._epsilon.get(each, 0.0) for each in node.parents)])
        if not node.is_float:
            return
        error = self.error[index] = distance(native, wide)
        own = error if not inherited else 0.0
        if (
            called
            and node.origin is Origin.OP
            and error
            and (exact := _on_own_inputs(called) if inherited else wide) is not None
        ):
            own = distance(native, exact) if inherited else error
            self._judge(node, own, native, exact, called)
        self._own[index] = own
        if _ALL_NOISE < error < math.inf and (norm(wide) < _NEARLY_ZERO * norm(native) or self.of_zero & node.parents):
            self.of_zero.add(index)
        self.added[index] = max(own, 0.0 if self.rounded or math.isinf(inherited) else error - inherited)
        if math.isinf(error) and not math.isinf(inherited):
            self._note_overflow(node, native, wide)
        elif own and epsilon_of(node.dtype) > _HALF_EPSILON and _merges_integers(wide, native):
            self.harm.append(Harm(node, f"gives integers that {name_of(node.dtype)} cannot tell apart"))

    def shown(
        self, recorded: _native.Tensor, key: Key | None, nodes: list[int], native: torch.Tensor, wide: torch.Tensor
    ) -> None:
        if key is None or not nodes or key_of(native) == key:
            return
        node = self._flow[max(nodes)]
        follows_other_bits = node.index in self.other_bits or not self.other_bits.isdisjoint(nodes)
        self.other_bits.add(node.index)
        if node.origin is Origin.RANDOM:
            self.other_draws.add(node.index)
        if not node.is_float or node.origin is not Origin.OP:
            self.other_choices.add(node.index)
        if node.index in self.other_choices or _HAS_FREE_SIGNS.search(node.name):
            return
        error, epsilon, noise = error_of(GraphTensor(-1, 0, recorded, key), native), epsilon_of(node.dtype), 0.0
        if follows_other_bits:
            epsilon, noise = self._epsilon[node.index], max(self.error.get(node.index, 0.0), self._inherited(node))
        tolerance = self._floor(epsilon) + _TIMES_THE_NOISE * max(noise, self._own.get(node.index, 0.0))
        if error > tolerance:
            self.faults.append(Fault(node, error, tolerance, is_reproduced=False))

    def graph(self, graph: StoredGraph, memory: Memory) -> None:
        self.kernels[-1].check(graph, memory)

    def _inherited(self, node: Node) -> float:
        return max((self.error.get(parent, 0.0) for parent in node.parents), default=0.0)

    def _floor(self, epsilon: float) -> float:
        return max(_TIMES_EPSILON * max(epsilon, self._least_epsilon), _LEAST_FAULT)

    def _judge(self, node: Node, own: float, native: torch.Tensor, exact: torch.Tensor, called: Called) -> None:
        if own <= self._floor(epsilon_of(node.dtype)) or _HAS_FREE_SIGNS.search(node.name):
            return
        floats = [tensor for tensor in _tensors_in(called.native) if tensor.is_floating_point()] or [native]
        epsilon = max(epsilon_of(tensor.dtype) for tensor in (native, *floats))
        limits = torch.finfo(min((native, *floats), key=lambda tensor: torch.finfo(tensor.dtype).max).dtype)
        is_in_range = all(largest(x) ** 2 * max(x.numel(), 1) < limits.max for x in (exact, *floats))
        if not is_in_range or 0 < size_of(exact) < math.sqrt(limits.tiny):
            return
        if epsilon > _HALF_EPSILON and _ACCUMULATES.search(node.name):
            return
        # A result whose terms cancel moves much when they move a little, and no kernel could do better.
        moved = _on_own_inputs(
            called, lambda x: x * (1 + epsilon * torch.randn(x.shape, generator=self._noise).to(x.device))
        )
        tolerance = self._floor(epsilon) + _TIMES_THE_NOISE * (math.inf if moved is None else distance(moved, exact))
        if own > tolerance:
            self.faults.append(Fault(node, own, tolerance, is_reproduced=True))

    def _note_overflow(self, node: Node, native: torch.Tensor, wide: torch.Tensor) -> None:
        ours, exact = numbers_of(native), numbers_of(wide)
        lost = ~ours.isfinite() & (exact.abs() < MASKED)
        if lost.any():
            what = f"overflows in {name_of(node.dtype)}" if ours[lost].isinf().any() else "gives NaN"
            what += f", where float64 has up to {exact[lost].abs().max().item():.3g}"
            self.harm.append(Harm(node, what, is_overflow=True, may_be_mask=bool((exact[lost] < _LOWEST_HALF).all())))


def _on_own_inputs(called: Called, change: Any = None) -> torch.Tensor | None:
    """The result in float64, from the inputs that the run's own op had."""

    def widened(operand: Any) -> Any:
        if type(operand) is list:
            return [*map(widened, operand)]
        if not isinstance(operand, torch.Tensor):
            return operand
        wide = widen(operand)
        wide = change(wide) if change and wide.is_floating_point() else wide
        return wide.clone() if wide is operand and called.call.written else wide

    call, arguments = called.call, widened(called.native)
    with contextlib.suppress(RuntimeError, IndexError, TypeError):
        results = dict(pair_results(call, call_in_float64(called.op, arguments)))
        pairs = zip(_flat(call.arguments), _flat(arguments), strict=True)
        results |= {view: tensor for view, tensor in pairs if view in call.written}
        view = call.outputs()[called.slot]
        return results[view] if view in results and results[view].shape == view.shape else None
    return None


def _flat(operands: list[Any]) -> Iterable[Any]:
    return (item for operand in operands for item in (operand if type(operand) is list else [operand]))


def _tensors_in(operands: list[Any]) -> list[torch.Tensor]:
    return [item for item in _flat(operands) if isinstance(item, torch.Tensor)]


def _merges_integers(exact: torch.Tensor, rounded: torch.Tensor) -> bool:
    """As with positions above 256 in bfloat16."""
    if exact.is_complex() or exact.numel() < 2 or not exact[(-1,) * exact.dim()].item().is_integer():
        return False
    if not torch.equal(exact, exact.round()):
        return False
    small = exact.abs() < _LARGEST_POSITION
    return len(exact[small].unique()) > len(rounded[small].float().unique())
