"""Holds each op of a run to float64: how much rounding adds there, where that does harm, and what it cannot explain."""

import math
from typing import NamedTuple

import torch

from ... import _native
from .._rerun.distances import error_of, numbers_of
from .._rerun.graph import StoredGraph
from .._rerun.kernel_check import KernelCheck, Outcome
from .._rerun.memory import Memory
from .._rerun.recipe import GraphTensor, Key, Recipe, key_of
from .flow import Flow, Node, Origin
from .measure import MASKED, distance, epsilon_of, is_half, name_of, norm
from .observer import Called, Observer
from .own_error import HAS_FREE_SIGNS, TIMES_THE_NOISE, exact_result, tolerance_for
from .treatment import Treatment

_TIMES_EPSILON = 4
_LEAST_FAULT = 1e-4
_ALL_NOISE = 0.25
_NEARLY_ZERO = 1e-6
_TF32 = 2.0**-10
_LOWEST_HALF = -6e4
_LARGEST_POSITION = 1e9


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
        own = 0.0 if inherited else error
        if called and node.origin is Origin.OP and error:
            own = self._judge(node, native, exact_result(called) if inherited else wide, called)
        self._own[index] = own
        if _ALL_NOISE < error < math.inf and (norm(wide) < _NEARLY_ZERO * norm(native) or self.of_zero & node.parents):
            self.of_zero.add(index)
        self.added[index] = max(own, 0.0 if self.rounded or math.isinf(inherited) else error - inherited)
        if math.isinf(error) and not math.isinf(inherited):
            self._note_overflow(node, native, wide)
        elif own and is_half(node.dtype) and _merges_integers(wide, native):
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
        if node.index in self.other_choices or HAS_FREE_SIGNS.search(node.name):
            return
        error, epsilon, noise = error_of(GraphTensor(-1, 0, recorded, key), native), epsilon_of(node.dtype), 0.0
        if follows_other_bits:
            epsilon, noise = self._epsilon[node.index], max(self.error.get(node.index, 0.0), self._inherited(node))
        tolerance = self._floor(epsilon) + TIMES_THE_NOISE * max(noise, self._own.get(node.index, 0.0))
        if error > tolerance:
            self.faults.append(Fault(node, error, tolerance, is_reproduced=False))

    def graph(self, graph: StoredGraph, memory: Memory) -> None:
        self.kernels[-1].check(graph, memory)

    def cancelling(self) -> set[int]:
        """The nodes whose own error is far above the rounding of their result, as when terms cancel in the kernel."""
        return {
            index for index, own in self._own.items() if own > TIMES_THE_NOISE * epsilon_of(self._flow[index].dtype)
        }

    def why_unverified(self) -> str:
        """For the first compiled kernel that is neither right nor wrong for certain. It is empty if one is wrong."""
        if any(check.wrong for check in self.kernels):
            return ""
        return next((check.first_unverified for check in self.kernels if check.counts[Outcome.UNVERIFIED]), "")

    def _inherited(self, node: Node) -> float:
        return max((self.error.get(parent, 0.0) for parent in node.parents), default=0.0)

    def _floor(self, epsilon: float) -> float:
        return max(_TIMES_EPSILON * max(epsilon, self._least_epsilon), _LEAST_FAULT)

    def _judge(self, node: Node, native: torch.Tensor, exact: torch.Tensor | None, called: Called) -> float:
        """Gives the op's own error."""
        own = 0.0 if exact is None else distance(native, exact)
        if exact is not None and own > self._floor(epsilon_of(node.dtype)):
            tolerance = tolerance_for(called, native, exact, self._floor)
            self.faults += [Fault(node, own, tolerance, is_reproduced=True)] if own > tolerance else []
        return own

    def _note_overflow(self, node: Node, native: torch.Tensor, wide: torch.Tensor) -> None:
        ours, exact = numbers_of(native), numbers_of(wide)
        lost = ~ours.isfinite() & (exact.abs() < MASKED)
        if lost.any():
            what = f"overflows in {name_of(node.dtype)}" if ours[lost].isinf().any() else "gives NaN"
            what += f", where float64 has up to {exact[lost].abs().max().item():.3g}"
            self.harm.append(Harm(node, what, is_overflow=True, may_be_mask=bool((exact[lost] < _LOWEST_HALF).all())))


def _merges_integers(exact: torch.Tensor, rounded: torch.Tensor) -> bool:
    """As with positions above 256 in bfloat16."""
    if exact.is_complex() or exact.numel() < 2 or not float(exact[(-1,) * exact.dim()]).is_integer():
        return False
    if not torch.equal(exact, exact.round()):
        return False
    small = exact.abs() < _LARGEST_POSITION
    return len(exact[small].unique()) > len(rounded[small].float().unique())
