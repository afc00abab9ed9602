"""Follows the passes of DataLoaders, so that `check` can tell a batch that a loader repeats from one used twice."""

from __future__ import annotations

import contextlib
import linecache
import re
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from . import _compat

_TAKES_FIRST = re.compile(r"\bnext\(\s*iter\(")
_MOST_PASSES = 16


@dataclass
class _Pass:
    iterator: weakref.ref[Any]
    length: int
    shuffles: bool
    takes_first_at: str
    position: int = 0


passes: dict[int, _Pass] = {}  # The latest of each loader, by its id.


def begin_pass(original: Callable[[DataLoader[Any]], Any], loader: DataLoader[Any]) -> object:
    """It stands in for `DataLoader.__iter__`."""
    iterator = original(loader)
    # An error here must not reach the script. `check` then has no facts about this loader.
    with contextlib.suppress(Exception):
        caller = sys._getframe(2)
        file, line = caller.f_code.co_filename, caller.f_lineno
        takes_first_at = f"{file}:{line}" if _TAKES_FIRST.search(linecache.getline(file, line)) else ""
        if len(passes) >= _MOST_PASSES:
            passes.clear()
        if _compat.counts_batches(iterator):
            passes[id(loader)] = _Pass(weakref.ref(iterator), *_order_of(loader), takes_first_at)
    return iterator


def take_progress() -> tuple[int, int, int, bool, str] | None:
    """The arguments of `note_loader`, for the longest loader that has delivered a batch since the last call."""
    progress = None
    for key, one in list(passes.items()):
        if (iterator := one.iterator()) is not None:
            position = _compat.batches_delivered_by(iterator)
        else:
            passes.pop(key, None)
            position = 1 if one.takes_first_at else one.position
        fetched, one.position = position - one.position, position
        if fetched > 0 and (progress is None or one.length > progress[2]):
            progress = position, fetched, one.length, one.shuffles, one.takes_first_at
    return progress


def _order_of(loader: DataLoader[Any]) -> tuple[int, bool]:
    """Its length or 0, and whether it shuffles. Only PyTorch's own samplers are asked: others may change when asked."""
    batches: Any = loader.batch_sampler
    sampler = batches.sampler if type(batches) is BatchSampler else None
    if type(sampler) not in (SequentialSampler, RandomSampler, DistributedSampler):
        return 0, False
    return len(batches), getattr(sampler, "shuffle", type(sampler) is RandomSampler)
