"""The distance between two tensors, and what float64 can tell apart."""

import math

import torch

from .._rerun.distances import numbers_of

SAME = 1e-11  # Two results in float64 whose relative distance is below this are the same.
MASKED = 1e30  # A number beyond this stands for an infinity, as `finfo.min` does in an attention mask.


def norm(tensor: torch.Tensor) -> float:
    """Of its finite numbers, without the masked ones."""
    size = torch.linalg.vector_norm(numbers := numbers_of(tensor)).item()
    return size if size < MASKED else torch.linalg.vector_norm(without_masks(numbers)).item()


def without_masks(numbers: torch.Tensor) -> torch.Tensor:
    return torch.where(numbers.abs() < MASKED, numbers, 0.0)


def distance(a: torch.Tensor, b: torch.Tensor, least_norm: float = 0.0) -> float:
    """The norm of the difference over the larger norm. It is infinite if only one has a NaN, an Inf or a mask."""
    x, y = numbers_of(a), numbers_of(b)
    size = torch.linalg.vector_norm(x).item(), torch.linalg.vector_norm(y).item()
    if not size[0] + size[1] < MASKED:
        if not all(torch.equal(*pair) for pair in zip(_special(x), _special(y), strict=True)):
            return math.inf
        x, y = without_masks(x), without_masks(y)
        size = norm(x), norm(y)
    difference = torch.linalg.vector_norm(x - y).item()
    return difference and difference / max(*size, least_norm)


def _special(numbers: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return numbers.isnan(), numbers >= MASKED, numbers <= -MASKED


def is_short(numbers: torch.Tensor) -> torch.Tensor:
    """Which have few bits, such as 0, 1 and 0.5. Rounding has not made those, and they identify nothing."""
    return (numbers == numbers.bfloat16()) | ~(numbers.abs() < MASKED)


def epsilon_of(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps if dtype.is_floating_point or dtype.is_complex else 0.0


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
