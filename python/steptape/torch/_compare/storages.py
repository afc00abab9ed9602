"""The memory of one step, in its own dtypes and in float64, and the nodes that have written it."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from .._rerun.float64 import WideMemory
from .._rerun.memory import Memory, write
from .._rerun.recipe import Call, Graph, Load, Recipe, View
from .treatment import Treatment


class Storages(WideMemory):
    def __init__(self, step: Recipe, native: Memory) -> None:
        super().__init__(step)
        self.native = native
        self._writers: dict[int, dict[tuple[int, int, tuple[int, ...]], list[int]]] = defaultdict(dict)
        # A weight that the step only reads is widened at each use, so that no float64 copy of a model is held.
        self._only_read: dict[int, tuple[View, Treatment]] = {}
        self._written: set[int] = set()
        for instruction in step.instructions:
            if isinstance(instruction, Load):
                self._written.add(instruction.view.storage)
            elif isinstance(instruction, Call | Graph):
                self._written.update(view.storage for view in instruction.written if view)

    def tensor(self, view: View) -> torch.Tensor:
        if view.storage in self._only_read:
            return self._only_read[view.storage][1].apply(self.native.tensor(view))
        return super().tensor(view)

    def is_only_read(self, storage: int) -> bool:
        return storage in self._only_read

    def give(self, view: View, values: torch.Tensor, treatment: Treatment | None = None) -> None:
        """Writes an input. With a `treatment`, that makes `values` from the run's own."""
        if view.storage in self._only_read:  # A flat buffer holds several weights, which may not be treated alike.
            other, its_treatment = self._only_read.pop(view.storage)
            write(self.tensor(other), its_treatment.apply(self.native.tensor(other)))
        if treatment and view.storage not in self._written:
            self._only_read[view.storage] = view, treatment
        else:
            write(self.tensor(view), values)
        self._written.add(view.storage)

    def note_writers(self, view: View, nodes: Iterable[int]) -> None:
        begin, end = _bytes_of(view)
        writes = self._writers[view.storage]
        writes.pop((begin, end, view.shape), None)  # So the latest comes last.
        writes[begin, end, view.shape] = [*nodes]

    def writers_of(self, view: View) -> list[int]:
        begin, end = _bytes_of(view)
        writes = self._writers[view.storage].items()
        window, latest = next(reversed(writes), (None, []))
        if window == (begin, end, view.shape):
            return [*latest]
        return [node for (first, last, _), nodes in writes if first < end and begin < last for node in nodes]

    def free(self, storage: int) -> None:
        self._writers.pop(storage, None)
        self._only_read.pop(storage, None)
        super().free(storage)


def _bytes_of(view: View) -> tuple[int, int]:
    size = getattr(torch, view.dtype).itemsize
    return view.offset * size, (view.offset + view.extent) * size
