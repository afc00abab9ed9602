"""Finds a parameter's elements in a flat buffer, which may be spread over ranks."""

import functools
import math
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..._placement import Placement
from .parts import Local


class Cut(NamedTuple):
    """This rank's elements of one parameter."""

    start: int
    size: int
    shape: tuple[int, ...]  # The whole parameter's.
    placement: str = ""

    def of(self, buffer: torch.Tensor) -> Local:
        """Call it inside `hidden`."""
        if buffer.numel() < self.start + self.size:
            return Local(buffer, skipped="its optimizer has moved it out of memory")
        elements = buffer.detach().reshape(-1)[self.start : self.start + self.size]
        if not self.placement:
            return Local(elements.view(self.shape))
        whole = self.shape or (1,)
        return Local(elements.view(*[1] * (len(whole) - 1), self.size), self.placement, whole)


_members: weakref.WeakKeyDictionary[Any, tuple[tuple[int, ...], int]] = weakref.WeakKeyDictionary()


def members_of(group: Any) -> tuple[tuple[int, ...], int]:
    """Its ranks, and this one's place among them. The last step closes after the script has destroyed its groups."""
    if group is None:
        return (), 0
    if group not in _members:
        _members[group] = tuple(dist.get_process_group_ranks(group)), dist.get_rank(group)
    return _members[group]


def cut_of(shape: tuple[int, ...], place: int, piece: int, group: Any, *, base: int = 0) -> Cut:
    """The parameter lies at `place` in a buffer, of which each rank of the group has `piece` elements.

    This rank keeps its piece at `base`. Without a group it has the whole buffer.
    """
    size, (ranks, own) = math.prod(shape), members_of(group)
    if len(ranks) <= 1 or not size:
        return Cut(base + place if size else 0, size, shape)
    own_start = own * piece
    first, end = max(place, own_start), min(place + size, own_start + piece)
    # Those that lie within one piece share a placement, because a run may use only so many.
    start = place - place % piece if place % piece + size <= piece else place
    placement = placement_over(f"F({start}:{piece})", ranks)
    return Cut(base + first - own_start, end - first, shape, placement) if end > first else Cut(0, 0, shape, placement)


@functools.lru_cache(maxsize=4096)
def placement_over(role: str, ranks: tuple[int, ...]) -> str:
    return Placement(role, ranks).text
