"""Holds one call of a kernel to float64 on the very inputs that it had, so that no earlier error plays a part."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._rerun.defaults import with_defaults
from .._rerun.distances import largest, size_of
from .._rerun.execution import pair_results
from .._rerun.float64 import call_in_float64, widen
from .measure import distance, epsilon_of, is_half
from .observer import Called

TIMES_THE_NOISE = 16
HAS_FREE_SIGNS = re.compile("linalg_(eig|svd|qr|lstsq|lu|ldl)|geqrf")
# These may add up many numbers in 16 bits, and lose any share of the sum.
_ACCUMULATES = re.compile("index_add|index_put|scatter|embedding|cum|_backward|loss|col2im|prod|sum|mean|pool")

Change = Callable[[torch.Tensor], torch.Tensor]


def exact_result(called: Called, change: Change | None = None) -> torch.Tensor | None:
    """`change` is applied to each float input first."""
    call = called.call
    arguments = [_widened(each, change, copies=bool(call.written)) for each in called.native]
    try:
        results = dict(pair_results(call, call_in_float64(called.op, with_defaults(called.op, call, arguments))))
    except (RuntimeError, IndexError, TypeError):
        return None
    pairs = zip(_flat(call.arguments), _flat(arguments), strict=True)
    results |= {view: tensor for view, tensor in pairs if view in call.written}
    view = call.outputs()[called.slot]
    return results[view] if view in results and results[view].shape == view.shape else None


def tolerance_for(called: Called, native: torch.Tensor, exact: torch.Tensor, floor: Callable[[float], float]) -> float:
    """How far from `exact` a right kernel can be. `floor` gives that from an epsilon, if no terms cancel."""
    floats = [native, *(x for x in _flat(called.native) if isinstance(x, torch.Tensor) and x.is_floating_point())]
    coarsest = max((tensor.dtype for tensor in floats), key=epsilon_of)
    limits = min((torch.finfo(tensor.dtype) for tensor in floats), key=lambda each: each.max)
    may_overflow = any(largest(x) >= math.sqrt(limits.max / max(x.numel(), 1)) for x in (exact, *floats[1:]))
    may_underflow = 0 < size_of(exact) < math.sqrt(limits.tiny)
    may_lose_terms = is_half(coarsest) and _ACCUMULATES.search(called.op.label)
    if may_overflow or may_underflow or may_lose_terms or HAS_FREE_SIGNS.search(called.op.label):
        return math.inf
    # A result whose terms cancel moves much when they move a little, and no kernel could do better.
    epsilon, noise = epsilon_of(coarsest), torch.Generator().manual_seed(0)
    moved = exact_result(
        called, lambda x: x * (1 + epsilon * torch.randn(x.shape, generator=noise).double().to(x.device))
    )
    return math.inf if moved is None else floor(epsilon) + TIMES_THE_NOISE * distance(moved, exact)


def _widened(operand: Any, change: Change | None, *, copies: bool) -> Any:
    if type(operand) is list:
        return [_widened(each, change, copies=copies) for each in operand]
    if not isinstance(operand, torch.Tensor):
        return operand
    wide = widen(operand)
    wide = change(wide) if change and wide.is_floating_point() else wide
    return wide.clone() if copies and wide is operand else wide


def _flat(operands: list[Any]) -> Iterator[Any]:
    return (item for operand in operands for item in (operand if type(operand) is list else [operand]))
