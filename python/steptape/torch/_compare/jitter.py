"""Disturbs the execution in float64, to see how far that alone moves the results."""

import torch

from .._rerun.distances import is_inexact, parts_of
from .flow import Node, Origin
from .measure import epsilon_of, is_half, is_short
from .observer import Called, Observer
from .treatment import Treatment

_PERIOD = 65521  # A prime, so that the noise lines up with no row.


class _Jitter(Observer):
    def __init__(self) -> None:
        self._noise = torch.randn(2 * _PERIOD, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        self._used = 0

    def _shake(self, values: torch.Tensor, size: float, where: torch.Tensor) -> None:
        """`where` has the shape of `values`, or for complex ones that of their parts."""
        numbers = parts_of(values)
        count, start = numbers.numel(), self._used % _PERIOD
        self._used += count + 1
        noise = self._noise[start : start + _PERIOD].repeat(count // _PERIOD + 1)[:count].view(numbers.shape)
        numbers.mul_(noise.to(numbers.device).mul_(where).mul_(size).add_(1))


def _can_be_written(values: torch.Tensor) -> bool:
    overlaps = any(stride == 0 and size > 1 for size, stride in zip(values.shape, values.stride(), strict=True))
    return is_inexact(values.dtype) and not overlaps and not values.is_conj()


class OpJitter(_Jitter):
    """Moves each op's result by about as much as float64 rounds it."""

    def made(self, node: Node, native: torch.Tensor, wide: torch.Tensor, called: Called | None) -> None:
        if _can_be_written(wide) and not node.is_view:
            numbers = parts_of(wide)
            self._shake(wide, epsilon_of(torch.float64), numbers != numbers.float())


class InputJitter(_Jitter):
    """Moves each value that float64 has to take as the run rounded it, by about as much as that rounding."""

    def given(self, node: Node, treatment: Treatment, native: torch.Tensor, wide: torch.Tensor) -> None:
        if not treatment.is_paired and (node.numel > 1 or node.origin is Origin.UNEXECUTED):
            self._round_again(wide, treatment.rounded_to or node.dtype)

    def made(self, node: Node, native: torch.Tensor, wide: torch.Tensor, called: Called | None) -> None:
        if node.origin is Origin.UNEXECUTED or (node.origin is Origin.RANDOM and is_rounded_draw(node)):
            self._round_again(wide, node.dtype)

    def _round_again(self, values: torch.Tensor, dtype: torch.dtype) -> None:
        if _can_be_written(values):
            numbers = parts_of(values)
            is_exact = numbers == numbers.round() if is_half(dtype) else is_short(numbers)
            # Folding a batch norm rounds several times in float32. What is cast to 16 bits is rounded once.
            self._shake(values, epsilon_of(dtype) / (4 if is_half(dtype) else 2), ~is_exact)


def is_rounded_draw(node: Node) -> bool:
    return is_half(node.dtype) and "bernoulli" not in node.name and "dropout" not in node.name
