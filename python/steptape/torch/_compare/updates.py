"""Collects a run's gradients, and how its weights and buffers change."""

import weakref
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ... import _native
from ..._read.tensor import Tensor
from .._rerun.distances import numbers_of
from .._rerun.recipe import Key, Recipe
from .flow import Node, Origin
from .measure import norm
from .observer import Observer
from .treatment import Treatment

BUCKETS = 4093


@dataclass
class Sketch:
    """Sums of one number for each weight, such as its gradient, in buckets that the weight's first value picks.

    So it is the same however the weights are named, transposed, fused or split, and it changes if a gradient goes to
    the wrong weight. The first row sums the numbers, and the second their squares with their signs.
    """

    native: torch.Tensor = field(default_factory=lambda: torch.zeros(2, BUCKETS, dtype=torch.float64))
    wide: torch.Tensor = field(default_factory=lambda: torch.zeros(2, BUCKETS, dtype=torch.float64))
    squares: float = 0.0  # Of the numbers that a difference is measured against.
    nodes: list[int] = field(default_factory=list)

    def __add__(self, other: "Sketch") -> "Sketch":
        return Sketch(
            self.native + other.native, self.wide + other.wide, self.squares + other.squares, self.nodes + other.nodes
        )


class _Start(NamedTuple):
    node: Node
    native: torch.Tensor
    treatment: Treatment
    buckets: torch.Tensor


class Updates(Observer):
    """Its sketches are of the "gradients", the "weights", the running "statistics", and the other "buffers"."""

    def __init__(self, written: Collection[str], *, trains: bool) -> None:
        """Of a run that does not train, it follows only the state that is `written`."""
        self.not_updated: dict[str, tuple[int, int]] = {}  # For a weight, how many of how many updates rounded away.
        self.gradient_nodes: set[int] = set()  # Also of the gradients that were added to or replaced later.
        self._sketches: dict[tuple[str, int], dict[str, Sketch]] = defaultdict(dict)
        self._starts: dict[str, _Start] = {}
        self._written = written
        self._trains = trains

    def sketch(self, what: str, step: int) -> Sketch | None:
        parts = self._sketches.get((what, step))
        return sum(parts.values(), Sketch()) if parts else None

    def names(self, what: str, step: int) -> Collection[str]:
        return self._sketches.get((what, step), {}).keys()

    def counts(self, what: str, step: int, used: set[int]) -> torch.Tensor:
        """How many numbers each bucket has. A weight that the results depend on counts also if it is frozen."""
        names = set(self.names(what, step))
        if what in ("gradients", "weights"):
            starts = self._starts.items()
            names |= {name for name, (node, *_) in starts if node.origin is Origin.WEIGHT and node.index in used}
        counts = (torch.bincount(self._starts[name].buckets, minlength=BUCKETS) for name in names)
        return sum(counts, torch.zeros(BUCKETS, dtype=torch.int64))

    def nodes(self) -> set[int]:
        return {index for parts in self._sketches.values() for sketch in parts.values() for index in sketch.nodes}

    def begin(self, step: Recipe) -> None:
        self._step = step.step
        self._gradients: dict[int, tuple[str, weakref.ref[torch.UntypedStorage]]] = {}  # By their addresses.

    def given(self, node: Node, treatment: Treatment, native: torch.Tensor, wide: torch.Tensor) -> None:
        is_cache = node.origin is Origin.BUFFER and native.dim() > 1
        is_wanted = self._trains or (node.name in self._written and not is_cache)
        if is_wanted and node.origin in (Origin.WEIGHT, Origin.BUFFER) and node.is_float:
            bits = (numbers_of(treatment.apply(native)).float().flatten().cpu() + 0.0).view(torch.int32)
            self._starts[node.name] = _Start(node, native.clone(), treatment, bits.remainder(BUCKETS).to(torch.int16))

    def shown(
        self, recorded: _native.Tensor, key: Key | None, nodes: list[int], native: torch.Tensor, wide: torch.Tensor
    ) -> None:
        tensor = Tensor(recorded)
        name, is_gradient = tensor.meaning.owner or tensor.name, tensor.kind == "gradient"
        if owner := self._scaled_in_place(tensor, native):
            name, is_gradient = owner, True
        elif not is_gradient and tensor.meaning.role not in ("weight", "buffer", "later_write"):
            return
        start = self._starts.get(name)
        if start is None or start.native.numel() != native.numel():
            return
        if is_gradient:
            self.gradient_nodes.update(nodes)
            self._gradients[native.data_ptr()] = name, weakref.ref(native.untyped_storage())
            self._sketches["gradients", self._step][name] = _sketch(start, native, wide, norm(wide), nodes)
        elif nodes != [start.node.index]:
            self._note_update(name, start, nodes, native, wide)

    def _scaled_in_place(self, tensor: Tensor, native: torch.Tensor) -> str | None:
        """The weight whose gradient this op has clipped or unscaled. Without an optimizer, the trace does not say."""
        name, storage = self._gradients.get(native.data_ptr(), (None, None))
        if storage is None or storage() is not native.untyped_storage() or tensor.kind != "output":
            return None
        effects = tensor.meaning.effects
        return name if "in_place" in effects and "fill" not in effects else None

    def _note_update(
        self, name: str, start: _Start, nodes: list[int], native: torch.Tensor, wide: torch.Tensor
    ) -> None:
        before = start.native.reshape(native.shape)
        moved = numbers_of(native) - numbers_of(before), numbers_of(wide) - numbers_of(start.treatment.apply(before))
        what = "weights" if start.node.origin is Origin.WEIGHT else "statistics" if native.dim() <= 1 else "buffers"
        self._sketches[what, self._step][name] = _sketch(start, *moved, norm(wide), nodes)
        if what == "weights":
            self.not_updated[name] = int(((moved[0] == 0) & (moved[1] != 0)).sum()), int(moved[1].count_nonzero())


def _sketch(start: _Start, native: torch.Tensor, wide: torch.Tensor, size: float, nodes: list[int]) -> Sketch:
    def sums(values: torch.Tensor) -> torch.Tensor:
        numbers = numbers_of(values).flatten().cpu()  # A GPU's bincount is not deterministic.
        rows = [torch.bincount(start.buckets, each, BUCKETS) for each in (numbers, numbers.abs().mul_(numbers))]
        return torch.stack(rows)

    return Sketch(sums(native), sums(wide), size**2, nodes)
