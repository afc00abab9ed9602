"""How far apart rounding alone can put two runs in float64, for each of their results."""

import math
from functools import cached_property

import torch

from .flow import Node
from .jitter import InputJitter, OpJitter
from .measure import SAME, epsilon_of
from .observer import Observer
from .pair import Pair
from .side import Side

_TIMES_THE_INPUTS = 4
_TIMES_THE_OPS = 16
_TIMES_FOR_CHAOS = 1000
# The root of a difference that cancels, as in a distance, has an error that shrinks only with the root of the epsilon.
_TIMES_THE_GUESS = _TIMES_THE_OPS * math.sqrt(epsilon_of(torch.float32) / epsilon_of(torch.float64))
_LARGEST_OF_FLOAT64 = 1e-8  # Beyond this, agreement within the rounding of float64 says too little.
_SATURATED = 0.1  # An error above this no longer grows in step with its cause.
_LEAST_OF_INPUTS = epsilon_of(torch.float32) / 2  # A result of few numbers may move little by chance.
_NODES_BEFORE = 16


class Floors:
    def __init__(self, sides: tuple[Side, Side], pairs: list[Pair]) -> None:
        self._sides = sides
        self._pairs = pairs

    @cached_property
    def of_inputs(self) -> list[float]:
        """From the values that float64 has to take as a run rounded them."""
        rough = [side for side in self._sides if side.unexecuted or side.unpaired()]
        least = max((_error_before(side, node) for side in rough for node in side.unexecuted), default=0.0)
        least = max(least, _LEAST_OF_INPUTS) if rough else 0.0
        return [shift and max(shift, least) for shift in self._shifts([(side, InputJitter()) for side in rough])]

    @cached_property
    def of_ops(self) -> list[float]:
        """From the rounding of float64 itself. A run whose own rounding does little needs no further execution."""
        first = next(pair for pair in self._pairs if pair.gap > SAME)
        in_doubt = [side for side in self._sides if first.gap <= _TIMES_THE_GUESS * self._guess(side, first)]
        if not in_doubt:
            return [max(self._guess(side, pair) for side in self._sides) for pair in self._pairs]
        return self._shifts([(side, OpJitter(side.audit.cancelling())) for side in in_doubt])

    def resolution(self, number: int) -> float:
        """A result whose gap is below this agrees, as far as can be told."""
        of_inputs = max(SAME, _TIMES_THE_INPUTS * self.of_inputs[number])
        if self._pairs[number].gap <= of_inputs:
            return of_inputs
        return max(of_inputs, min(_TIMES_THE_OPS * self.of_ops[number], _LARGEST_OF_FLOAT64))

    def is_beyond_chaos(self, number: int) -> bool:
        return self._pairs[number].gap >= _TIMES_FOR_CHAOS * self.of_ops[number]

    def _shifts(self, jitters: list[tuple[Side, Observer]]) -> list[float]:
        shifts = [0.0] * len(self._pairs)
        for side, jitter in jitters:
            disturbed = side.results_with(jitter)
            moved = (pair.shift(side.number, side.results, disturbed) for pair in self._pairs)
            shifts = [*map(math.hypot, shifts, moved)]
        return shifts

    @staticmethod
    def _guess(side: Side, pair: Pair) -> float:
        """Its error in float64, if that shrinks in step with the epsilon."""
        error = pair.error_of(side.number, side.results)
        if error > _SATURATED or any(side.flow[index].dtype is torch.float64 for index in pair.nodes[side.number]):
            return math.inf
        return error * epsilon_of(torch.float64) / epsilon_of(torch.float32)


def _error_before(side: Side, node: Node) -> float:
    """An op that is not executed in float64 hands on the rounding error of its inputs."""
    errors = (side.audit.error.get(index, 0.0) for index in range(node.index - _NODES_BEFORE, node.index))
    return max((error for error in errors if error < _SATURATED), default=0.0)
