"""Finds the rows of one run's outputs among those of the other, as a cache, padding or smaller batches cut them."""

import torch

from .._rerun.distances import numbers_of
from .measure import without_masks

_PROBES = 8
_MOST_CANDIDATES = 1 << 20
_FEWEST_PER_ROW = 16


def nearest_rows(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """For each row of `ours`, the number of an equal row of `theirs`, or else of a near one."""
    directions = torch.randn(ours.shape[1], _PROBES, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    x, y = (_projected(rows, directions) for rows in (ours, theirs))
    keys, order = y[:, 0].sort(stable=True)
    width = min(len(y), max(_MOST_CANDIDATES // len(x), _FEWEST_PER_ROW))
    firsts = (torch.searchsorted(keys, x[:, 0].contiguous()) - width // 2).clamp_(0, len(y) - width)
    found = []
    for some, first in zip(*(each.split(max(_MOST_CANDIDATES // width, 1)) for each in (x, firsts)), strict=True):
        candidates = order[first[:, None] + torch.arange(width)]
        nearest = (y[candidates] - some[:, None]).norm(dim=-1).argmin(1, keepdim=True)
        found.append(candidates.gather(1, nearest)[:, 0])
    return torch.cat(found)


def row_distances(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """Relative, and without what is not finite."""
    x, y = (without_masks(numbers_of(rows)).flatten(1) for rows in (ours, theirs))
    return torch.nan_to_num((x - y).norm(dim=1) / torch.maximum(x.norm(dim=1), y.norm(dim=1)), 0.0)


def _projected(rows: torch.Tensor, directions: torch.Tensor) -> torch.Tensor:
    numbers = rows.real + 2 * rows.imag if rows.is_complex() else rows.double()
    projected = numbers @ directions
    if projected.abs().max() < 1e20:
        return projected
    return numbers.where(numbers.abs() < 1e20, 0.0) @ directions
