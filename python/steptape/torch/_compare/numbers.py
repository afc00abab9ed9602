"""Looks each number that one run computes in float64 up in the other run, whatever its tensor and layout."""

from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from .._rerun.distances import numbers_of
from .flow import Node
from .measure import MASKED, SAME
from .observer import Called, Observer

_MOST_NUMBERS = 1 << 23
_FEWEST_SAMPLES = 8
_FOUND = 0.99  # The share of its new numbers that a matched tensor has in the other run.
_IDENTICAL = 1e-14
_SAMPLES_FOR_SCALE = 256
_SHARE_OF_A_PARTNER = 0.05


def rate_for(count: int) -> int:
    """One number in how many is kept."""
    return 1 << max(count // _MOST_NUMBERS, 0).bit_length()


class Sampler(Observer):
    """Keeps the numbers that can identify a tensor. Zeros, masks, integers and copied weights all fit float32.

    A large run keeps only those with certain bits, so that both runs keep the same ones wherever they lie.
    """

    def __init__(self, rate: int) -> None:
        self.samples: dict[int, npt.NDArray[np.float64]] = {}
        self._rate = rate

    def made(self, node: Node, native: torch.Tensor, wide: torch.Tensor, called: Called | None) -> None:
        if not node.is_float or node.is_view:
            return
        numbers = numbers_of(wide).cpu().numpy().ravel("K")
        if self._rate > 1 and len(numbers) >= _FEWEST_SAMPLES * self._rate:
            numbers = numbers[np.flatnonzero(numbers.view(np.int32)[1::2] & (self._rate - 1) == 1)]
        numbers = numbers[np.abs(numbers) < MASKED]
        numbers = numbers[numbers != numbers.astype(np.float32)]
        if len(numbers):
            self.samples[node.index] = numbers


class Numbers:
    """A run's samples in order, each with the node that first made it."""

    def __init__(self, sampler: Sampler, node_count: int) -> None:
        samples = sampler.samples
        values = np.concatenate([np.zeros(1), *samples.values()])
        owners = np.repeat(np.array([node_count, *samples], np.int32), [1, *map(len, samples.values())])
        self._scale = np.zeros(node_count + 1)
        for index, numbers in samples.items():
            self._scale[index] = np.median(np.abs(numbers[:: len(numbers) // _SAMPLES_FOR_SCALE + 1]))
        samples.clear()
        order = np.argsort(values)
        values, owners = values[order], owners[order]
        firsts = np.flatnonzero(np.diff(values, prepend=-np.inf) > _IDENTICAL * np.abs(values))
        self._values, self._owners = values[firsts], np.minimum.reduceat(owners, firsts)
        self.born = np.bincount(self._owners, minlength=node_count + 1)[:node_count]  # How many each node made first,
        self.found: npt.NDArray[Any] = np.zeros(node_count)  # and how many of those the other run has.

    def look_up(self, other: "Numbers") -> None:
        values, theirs = self._values, other._values
        right = np.searchsorted(theirs, values).clip(max=len(theirs) - 1)
        left = (right - 1).clip(min=0)
        nearest = np.where(np.abs(values - theirs[left]) < np.abs(theirs[right] - values), left, right)
        tolerance = SAME * np.maximum(np.abs(values), self._scale[self._owners])
        is_found = (np.abs(theirs[nearest] - values) <= tolerance) & (theirs[nearest] != 0)
        self._partners = np.where(is_found, other._owners[nearest], -1)
        self.found = np.bincount(self._owners, is_found, len(self.born) + 1)[: len(self.born)]

    def matched(self) -> set[int]:
        return set(np.flatnonzero((self.born > 0) & (self.found >= _FOUND * self.born)).tolist())

    def partners_of(self, nodes: set[int]) -> set[int]:
        """The other run's nodes that made a good share of the numbers of one of these."""
        chosen = np.isin(self._owners, [*nodes]) & (self._partners >= 0)
        pairs, counts = np.unique(np.stack([self._owners[chosen], self._partners[chosen]]), axis=1, return_counts=True)
        return set(pairs[1, counts > _SHARE_OF_A_PARTNER * self.born[pairs[0]]].tolist())
