"""Records each step's memory, and names what keeps the autograd graphs of earlier steps alive."""

from __future__ import annotations

import heapq
import itertools
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from ... import _native
from .. import _compat
from .._hidden import hidden
from .._model.names import ModelNames
from .._model.variables import script_variables

_SECONDS_BETWEEN_READINGS = 0.02  # Shorter steps share a reading.
_STEPS_BETWEEN_SEARCHES = 256  # After those in steps 2, 4, 8 and so on.
_GROWTH_THAT_WIDENS_SEARCH = 4 << 20
_MOST_NODES = 4096
_MOST_HOLDERS = 16


class MemoryWatch:
    def __init__(self, native: _native.Recorder, names: ModelNames) -> None:
        self._native = native
        self._names = names
        self._reading = self._reading_at_search = 0, 0
        self._next_reading = 0.0
        self._devices: set[torch.device] = set()
        self._steps = 0
        self._marks = 0, 0  # The numbers of autograd's next node at the last two searches.

    def step_ends(self, number: int) -> None:
        self._steps = steps = self._steps + 1
        is_early = steps < _STEPS_BETWEEN_SEARCHES
        searches = steps & (steps - 1) == 0 if is_early else number % _STEPS_BETWEEN_SEARCHES == 0
        if (now := time.monotonic()) >= self._next_reading or searches:
            if searches:
                self._find_devices()
            self._reading = _native.private_resident_bytes(), sum(map(_allocated_on, self._devices))
            self._next_reading = now + _SECONDS_BETWEEN_READINGS
        self._native.note_memory(*self._reading)
        if searches and steps > 1:
            with hidden():
                self._search()

    def _find_devices(self) -> None:
        with hidden():
            devices = {parameter.device for _, _, parameter in self._names.parameters()}
        self._devices = {device for device in devices if device.type in ("cuda", "xpu")}

    def _search(self) -> None:
        growth = sum(self._reading) - sum(self._reading_at_search)
        found: set[int] = set()
        for name, kind, value in self._candidates(growth >= _GROWTH_THAT_WIDENS_SEARCH) if self._marks[1] else ():
            if len(found) < _MOST_HOLDERS and id(value) not in found and _spans_steps(value, *self._marks):
                found.add(id(value))
                self._native.note_held_graph(name, kind)
        self._marks, self._reading_at_search = (self._marks[1], _compat.next_node_number()), self._reading

    def _candidates(self, has_grown: bool) -> Iterator[tuple[str, str, object]]:
        yield from ((name, "buffer", buffer) for name, _, buffer in self._names.buffers())
        if has_grown:
            for path, module in self._names.every_path():
                yield from ((f"{path}.{key}".lstrip("."), "attribute", value) for key, value in vars(module).items())
            yield from ((name, "variable", value) for name, value in script_variables())


def _spans_steps(value: object, older_mark: int, mark: int) -> bool:
    """Whether it holds nodes from after the last search, and from before that."""
    items: Any = value if type(value) in (list, deque) and value else [value]
    newest = [node for node in _nodes_of(items[-1]) if _compat.number_of_node(node) >= mark]
    if newest and len(items) > 1 and any(_compat.number_of_node(node) < mark for node in _nodes_of(items[0])):
        return True
    return any(_leads_back(node, older_mark, mark) for node in newest)


def _leads_back(newest: Any, older_mark: int, mark: int) -> bool:
    """Whether a node between the two marks lies behind it. An older one may be part of a constant."""
    # Going on from the oldest node leads straight along a chain through the steps.
    seen = {(number := _compat.number_of_node(newest)): newest}
    waiting = [number]
    while waiting and len(seen) < _MOST_NODES:
        for node, _ in seen[heapq.heappop(waiting)].next_functions:
            if node is None or (number := _compat.number_of_node(node)) in seen or number < older_mark:
                continue
            if number < mark:
                return True
            seen[number] = node
            heapq.heappush(waiting, number)
    return False


def _nodes_of(value: object) -> list[Any]:
    """The grad_fn of a tensor, or of the first few in a dict or tuple. A view's may be stale, so its base counts."""
    parts = value.values() if type(value) is dict else value if type(value) is tuple else [value]
    tensors = [
        _compat.base_of(part) for part in [*itertools.islice(parts, _MOST_HOLDERS)] if type(part) is torch.Tensor
    ]
    return [node for tensor in tensors if (node := tensor.grad_fn) is not None]


def _allocated_on(device: torch.device) -> int:
    """`memory_allocated` gives the same, after it has flattened and sorted all statistics."""
    try:
        statistics = torch.get_device_module(device).memory_stats_as_nested_dict(device)
        return int(statistics["allocated_bytes"]["all"]["current"])
    except (RuntimeError, KeyError):  # A pluggable allocator keeps none.
        return 0
