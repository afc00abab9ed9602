"""How far rounding can take each node of a compiled graph from its value in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .distances import distance, is_inexact, ratio, size_of
from .graph import Node
from .recipe import GraphTensor

_TIMES_THE_NOISE = 8
_LEAST_TOLERANCE = 2e-5  # A summary is little more exact.
_FEW_NUMBERS = 32  # With fewer, the distance at one node may be small by chance.
_SUMS = frozenset({"add", "sub", "sum", "mean", "cumsum"})
_STEPS = frozenset({"floor", "ceil", "round", "trunc", "sign", "sgn", "remainder", "fmod", "floor_divide"})


class WrongKernel(NamedTuple):
    tensor: GraphTensor
    kernel: str
    error: float
    tolerance: float
    by_values: bool  # Otherwise only its summary was compared, and the error is at least this.
    fused: list[Node]


@dataclass(frozen=True)
class Trust:
    """Its numbers are relative to the size of the node's value."""

    noise: float = 0.0  # The distance between the two executions.
    floor: float = 0.0  # From the coarsest dtype and the longest sum on the way to it.
    follows_decision: bool = False  # Such as a comparison of floats.
    follows_flip: bool = False  # The run decided something otherwise than the execution here.
    # The first buffer on the way that was beyond its tolerance. Its error may show in full only in later ones.
    suspect: WrongKernel | None = None

    @property
    def tolerance(self) -> float:
        return _TIMES_THE_NOISE * self.noise + max(2 * self.floor, _LEAST_TOLERANCE)


def trust_in(node: Node, ours: Any, exact: Any, exact_inputs: Sequence[Any], inputs: Sequence[Trust]) -> Trust:
    """`ours` is its value with the kernels' precision, and `exact` that in float64."""
    noise, floor = max(each.noise for each in inputs), max(each.floor for each in inputs)
    is_float = is_inexact(node.dtype)
    decides = floor > 0 and ((node.dtype is not None and not is_float) or node.name in _STEPS)
    if isinstance(ours, torch.Tensor) and isinstance(exact, torch.Tensor) and ours.shape == exact.shape:
        noise = max(distance(ours, exact), min(noise, 1.0) if exact.numel() < _FEW_NUMBERS else 0.0)
    if node.dtype and is_float and isinstance(exact, torch.Tensor):
        floor = max(floor, torch.finfo(node.dtype).eps)
        # The order of a sum matters, and more so where its terms cancel.
        for terms in (each for each in exact_inputs if node.name in _SUMS and isinstance(each, torch.Tensor)):
            count = max(terms.numel() / max(exact.numel(), 1), 1)
            rounding = torch.finfo(torch.float32).eps * math.sqrt(count)
            error = rounding * size_of(terms) / (count if node.name == "mean" else 1)
            floor, noise = max(floor, rounding), max(noise, ratio(error, size_of(exact)) / _TIMES_THE_NOISE)
    return Trust(
        noise,
        floor,
        decides or any(each.follows_decision for each in inputs),
        any(each.follows_flip for each in inputs),
        next((each.suspect for each in inputs if each.suspect), None),
    )
