"""The distance between two tensors, and what float64 can tell apart."""

import math
from collections.abc import Sequence

import torch

from .._rerun.distances import is_inexact, numbers_of

SAME = 1e-11  # Two results in float64 whose relative distance is below this are the same.
MASKED = 1e30  # A number beyond this stands for an infinity, as `finfo.min` does in an attention mask.
_PIECE = 1 << 19


def norm(tensor: torch.Tensor) -> float:
    """Of its finite numbers, without the masked ones."""
    size = float(torch.linalg.vector_norm(numbers := numbers_of(tensor)))
    return size if size < MASKED else float(torch.linalg.vector_norm(without_masks(numbers)))


def without_masks(numbers: torch.Tensor) -> torch.Tensor:
    return torch.where(numbers.abs() < MASKED, numbers, 0.0)


def distance(a: torch.Tensor, b: torch.Tensor, least_norm: float = 0.0) -> float:
    """The norm of the difference over the larger norm. It is infinite if only one has a NaN, an Inf or a mask."""
    if not (is_inexact(a.dtype) or is_inexact(b.dtype)):  # Integers are equal, or not.
        return math.sqrt(int((a != b).sum()) / max(a.numel(), 1))
    norms = [_norms(x, y) for x, y in zip(_pieces(a), _pieces(b), strict=True)]
    difference, *sizes = (math.hypot(*each) for each in zip(*norms, strict=True))
    return difference and difference / max(*sizes, least_norm) if difference < math.inf else math.inf


def _pieces(tensor: torch.Tensor) -> Sequence[torch.Tensor]:
    """They fit the processor's cache, and so do the temporaries that are made of them."""
    if tensor.numel() <= _PIECE or not tensor.is_cpu:
        return [tensor]
    axis = max(range(tensor.dim()), key=lambda axis: min(tensor.shape[axis], tensor.numel() // _PIECE))
    return torch.split(tensor, max(tensor.shape[axis] * _PIECE // tensor.numel(), 1), axis)


def _norms(a: torch.Tensor, b: torch.Tensor) -> tuple[float, float, float]:
    """Of the difference, and of each."""
    x, y = numbers_of(a), numbers_of(b)
    sizes = torch.linalg.vector_norm(x).item(), torch.linalg.vector_norm(y).item()
    if not sum(sizes) < MASKED:
        if not all(torch.equal(*pair) for pair in zip(_special(x), _special(y), strict=True)):
            return math.inf, 1.0, 1.0
        x, y = without_masks(x), without_masks(y)
        sizes = norm(x), norm(y)
    return torch.linalg.vector_norm(x - y).item(), *sizes


def _special(numbers: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return numbers.isnan(), numbers >= MASKED, numbers <= -MASKED


def is_short(numbers: torch.Tensor) -> torch.Tensor:
    """Which have few bits, such as 0, 1 and 0.5. Rounding has not made those, and they identify nothing."""
    return (numbers == numbers.bfloat16()) | ~(numbers.abs() < MASKED)


def epsilon_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def is_half(dtype: torch.dtype) -> bool:
    """Whether it is a float of 16 bits or fewer."""
    return dtype.is_floating_point and dtype.itemsize <= 2


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
