"""Finds equal and near rows in two matrices, by random projections."""

import torch

from .measure import MASKED, SAME, without_masks

_PROBES = 8
_MOST_CANDIDATES = 1 << 20
_FEWEST_PER_ROW = 16


def nearest_rows(ours: torch.Tensor, theirs: torch.Tensor) -> torch.Tensor:
    """For each row of `ours`, the number of an equal row of `theirs`, or else of a near one."""
    x, y = _projected(ours), _projected(theirs)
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
    x, y = (without_masks(rows) for rows in (ours, theirs))
    return torch.nan_to_num((x - y).norm(dim=1) / torch.maximum(x.norm(dim=1), y.norm(dim=1)), 0.0)


def classes_of(rows: torch.Tensor) -> torch.Tensor:
    """For each row a number, which equal rows share."""
    projected = _projected(rows)
    keys, order = projected[:, 0].sort()
    is_new = keys.diff(prepend=keys[:1]) > SAME * projected.norm(dim=1)[order]
    return torch.empty_like(order).scatter_(0, order, is_new.cumsum(0))


def _projected(rows: torch.Tensor) -> torch.Tensor:
    directions = torch.randn(rows.shape[1], _PROBES, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    projected = rows @ directions
    return projected if projected.abs().max() < MASKED / 1e6 else without_masks(rows) @ directions
