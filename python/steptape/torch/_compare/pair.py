"""One result that both runs have, or the reason why a result decides nothing."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .measure import distance
from .results import Results

# Gives the result from an execution of its run, in float64 or else in the run's own dtype.
Take = Callable[[Results, bool], torch.Tensor]


class Excuse(NamedTuple):
    """Why the verdict is undecided."""

    reason: str
    sentence: str


class Pair(NamedTuple):
    name: str
    takes: tuple[Take, Take]  # For A and B. Both give the same shape.
    nodes: tuple[list[int], list[int]]
    least_norm: float  # A distance is relative to the result's norm, or to this if that is larger.
    gap: float  # The distance between the runs in float64.

    def error(self, a: Results, b: Results) -> float:
        """The distance between the runs in their own dtypes."""
        return distance(self.takes[0](a, False), self.takes[1](b, False), self.least_norm)

    def error_of(self, side: int, results: Results) -> float:
        """The distance of one run from its own execution in float64."""
        return distance(self.takes[side](results, False), self.takes[side](results, True), self.least_norm)

    def shift(self, side: int, results: Results, disturbed: Results) -> float:
        return distance(self.takes[side](results, True), self.takes[side](disturbed, True), self.least_norm)
