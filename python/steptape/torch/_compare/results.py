"""Collects what a run is judged by: the outputs of its models, its gradients, and its weights after each update."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ... import _native
from ..._read.tensor import Tensor
from .._rerun.distances import numbers_of
from .._rerun.recipe import Key, Recipe
from .flow import Node, Origin
from .inputs import Treatment
from .measure import norm
from .observer import Observer

BUCKETS = 4093


class Output(NamedTuple):
    name: str
    step: int
    nodes: list[int]
    native: torch.Tensor
    wide: torch.Tensor
    masks: list[torch.Tensor]  # The inputs of its call that may say which tokens are real.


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


class Results(Observer):
    def __init__(self, *, trains: bool) -> None:
        self.outputs: list[Output] = []
        self.counts = {origin: torch.zeros(BUCKETS, dtype=torch.int64) for origin in (Origin.WEIGHT, Origin.BUFFER)}
        self.not_updated: dict[str, tuple[int, int]] = {}  # For a weight, how many of how many updates rounded away.
        self.without_start: set[str] = set()  # The weights that have a gradient, and whose first values are unknown.
        self._sketches: dict[tuple[str, int], dict[str, Sketch]] = defaultdict(dict)
        self._starts: dict[str, _Start] = {}
        self._masks: list[torch.Tensor] = []
        self._has_returned = False
        self._trains = trains

    def sketch(self, what: str, step: int) -> Sketch | None:
        """Of the "gradients", the "weights" or the "buffers"."""
        parts = self._sketches.get((what, step))
        return sum(parts.values(), Sketch()) if parts else None

    def nodes(self) -> set[int]:
        sketches = (sketch for parts in self._sketches.values() for sketch in parts.values())
        return set[int]().union(*(each.nodes for each in self.outputs), *(each.nodes for each in sketches))

    def begin(self, step: Recipe) -> None:
        self._step = step.step

    def given(self, node: Node, treatment: Treatment, native: torch.Tensor, wide: torch.Tensor) -> None:
        if node.origin in (Origin.BATCH, Origin.OPERAND):
            self._note_mask(node, native)
        elif self._trains and node.origin in self.counts and node.is_float and node.name not in self._starts:
            bits = (numbers_of(treatment.apply(native)).float().flatten() + 0.0).view(torch.int32)
            buckets = bits.remainder(BUCKETS).to(torch.int16)
            self._starts[node.name] = _Start(node, native.clone(), treatment, buckets)
            if node.origin is Origin.WEIGHT:
                self.counts[node.origin] += torch.bincount(buckets, minlength=BUCKETS).cpu()

    def shown(
        self, recorded: _native.Tensor, key: Key | None, nodes: list[int], native: torch.Tensor, wide: torch.Tensor
    ) -> None:
        kind, tensor = recorded.kind(), Tensor(recorded)
        if kind == "output" and tensor.meaning.role == "model_output" and native.numel():
            self._has_returned = True
            self.outputs.append(Output(tensor.name, self._step, nodes, _copy(native), _copy(wide), self._masks))
        elif kind == "gradient" and self._trains:
            owner = tensor.meaning.owner or ""
            start = self._starts.get(owner)
            if start and start.native.numel() == native.numel():
                self._sketches["gradients", self._step][owner] = _sketch(start, native, wide, norm(wide), nodes)
            else:
                self.without_start.add(owner)
        elif tensor.meaning.role in ("weight", "buffer", "later_write"):
            self._note_update(tensor.meaning.owner or tensor.name, nodes, native, wide)

    def _note_update(self, name: str, nodes: list[int], native: torch.Tensor, wide: torch.Tensor) -> None:
        start = self._starts.get(name)
        if start is None or start.native.shape != native.shape or nodes == [start.node.index]:
            return
        moved = (
            numbers_of(native) - numbers_of(start.native),
            numbers_of(wide) - numbers_of(start.treatment.apply(start.native)),
        )
        what = "weights" if start.node.origin is Origin.WEIGHT else "buffers"
        self._sketches[what, self._step][name] = _sketch(start, *moved, norm(wide), nodes)
        if what == "weights":
            self.not_updated[name] = int(((moved[0] == 0) & (moved[1] != 0)).sum()), int(moved[1].count_nonzero())
        elif not any(name in parts for (_, step), parts in self._sketches.items() if step != self._step):
            self.counts[Origin.BUFFER] += torch.bincount(start.buckets, minlength=BUCKETS).cpu()

    def _note_mask(self, node: Node, values: torch.Tensor) -> None:
        """An attention mask has a run of ones in each row, and zeros for the padding before or after it."""
        if self._has_returned:
            self._masks, self._has_returned = [], False
        if node.is_float or values.dim() != 2 or not values.numel() or not ((values == 0) | (values == 1)).all():
            return
        if values.dtype is torch.bool and "attention_mask" not in node.name and "padding_mask" not in node.name:
            return  # PyTorch's own modules mark the padding with True.
        real = (values == 0 if "padding_mask" in node.name else values != 0).cpu()
        is_plausible = real.any(1).all() and (real.diff(dim=1).sum(1) <= 1).all() and "type" not in node.name
        if is_plausible and not real.all():
            self._masks.append(real)


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.resolve_conj().to("cpu", memory_format=torch.contiguous_format, copy=True)


def _sketch(start: _Start, native: torch.Tensor, wide: torch.Tensor, size: float, nodes: list[int]) -> Sketch:
    def sums(values: torch.Tensor) -> torch.Tensor:
        numbers = numbers_of(values).flatten()
        rows = [torch.bincount(start.buckets, each, BUCKETS) for each in (numbers, numbers.abs().mul_(numbers))]
        return torch.stack(rows).cpu()

    return Sketch(sums(native), sums(wide), size**2, nodes)
