"""Disturbs the execution in float64, to see how far that alone moves the results."""

import math
from collections.abc import Collection

import torch

from .._rerun.distances import is_inexact, parts_of
from .._rerun.memory import write
from .flow import Node, Origin
from .measure import MASKED, epsilon_of, is_half, is_short
from .observer import Called, Observer
from .own_error import exact_result
from .treatment import Treatment

_PERIOD = 65521  # A prime, so that the noise lines up with no row.
_FRACTION_BITS, _OF_FLOAT32, _OF_SIMPLE_NUMBERS = 52, 23, 16
_BITS_OF_AN_EXACT_CONSTANT = {torch.float32: 8, torch.float16: 4, torch.bfloat16: 4}  # Such as 0.5 and 0.375.


def _can_be_written(values: torch.Tensor) -> bool:
    overlaps = any(stride == 0 and size > 1 for size, stride in zip(values.shape, values.stride(), strict=True))
    return is_inexact(values.dtype) and not overlaps and not values.is_conj()


class OpJitter(Observer):
    """Moves each number by about as much as float64 rounds it.

    It sets the last two bits, so a copy stays equal to its original, and a maximum to the number that it came from.
    """

    def __init__(self, cancelling: Collection[int]) -> None:
        """`cancelling` has the nodes whose kernels lose many digits. Those are called again on disturbed inputs."""
        self._cancelling = cancelling

    def made(self, node: Node, native: torch.Tensor, wide: torch.Tensor, called: Called | None) -> None:
        if node.is_view or not _can_be_written(wide):
            return
        if called and node.index in self._cancelling and not called.call.written:
            again = exact_result(
                called._replace(native=called.wide), lambda x: _set_last_bits(x.clone(), _OF_SIMPLE_NUMBERS)
            )
            write(wide, wide if again is None else again)
        _set_last_bits(wide, _OF_FLOAT32)


def _set_last_bits(values: torch.Tensor, exact_bits: int) -> torch.Tensor:
    """A number with at most `exact_bits` in its fraction has not been rounded, and stays."""
    if (numbers := parts_of(values)).dtype is torch.float64:
        bits = numbers.view(torch.int64)
        is_rounded = bits & ((1 << _FRACTION_BITS - exact_bits) - 1) != 0
        bits.copy_(torch.where(is_rounded, bits & ~3 | 2, bits))
    return values


class InputJitter(Observer):
    """Moves each value that float64 has to take as the run rounded it, by about as much as that rounding."""

    def __init__(self) -> None:
        self._noise = torch.randn(2 * _PERIOD, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
        self._used = 0

    def given(self, node: Node, treatment: Treatment, native: torch.Tensor, wide: torch.Tensor) -> None:
        if not treatment.is_paired and (node.numel > 1 or node.origin is Origin.UNEXECUTED):
            self._round_again(wide, treatment.rounded_to or node.dtype)

    def made(self, node: Node, native: torch.Tensor, wide: torch.Tensor, called: Called | None) -> None:
        if node.origin is Origin.UNEXECUTED or (node.origin is Origin.RANDOM and is_rounded_draw(node)):
            self._round_again(wide, node.dtype)
        elif is_folded_constant(node) and _can_be_written(wide):
            wide.mul_(1 + epsilon_of(node.dtype) / 2)

    def _round_again(self, values: torch.Tensor, dtype: torch.dtype) -> None:
        if not _can_be_written(values):
            return
        numbers = parts_of(values)
        is_exact = numbers == numbers.round() if is_half(dtype) else is_short(numbers)
        # Folding a batch norm rounds several times in float32. What is cast to 16 bits is rounded once.
        size = epsilon_of(dtype) / (4 if is_half(dtype) else 2)
        count, start = numbers.numel(), self._used % _PERIOD
        self._used += count + 1
        noise = self._noise[start : start + _PERIOD].repeat(count // _PERIOD + 1)[:count].view(numbers.shape)
        numbers.mul_(noise.to(numbers.device).mul_(~is_exact).mul_(size).add_(1))


def is_rounded_draw(node: Node) -> bool:
    return is_half(node.dtype) and "bernoulli" not in node.name and "dropout" not in node.name


def is_folded_constant(node: Node) -> bool:
    """The compiler turns `ones(n) * 0.1` into `full(n, 0.10000000149)`, which keeps the rounding of its dtype."""
    value, bits = node.arguments.get("fill_value"), _BITS_OF_AN_EXACT_CONSTANT.get(node.dtype)
    if node.inner is None or bits is None or type(value) is not float or not abs(value) < MASKED:
        return False
    is_exact = value.is_integer() or math.ldexp(math.frexp(value)[0], bits).is_integer()
    return not is_exact and torch.tensor(value, dtype=node.dtype).item() == value
