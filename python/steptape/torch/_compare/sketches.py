"""Sums up a run's gradients and updates in a form that does not depend on names or layouts."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch

from .._rerun.distances import numbers_of
from .flow import Node, Origin
from .measure import norm

BUCKETS = 4093

# "statistics" are the buffers of one dimension, such as a running mean, and "buffers" the others.
What = Literal["gradients", "weights", "statistics", "buffers", "averages"]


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


class Start(NamedTuple):
    """A tensor as the run first has it."""

    node: Node
    buckets: torch.Tensor

    @staticmethod
    def of(node: Node, values: torch.Tensor) -> "Start":
        bits = (numbers_of(values).float().flatten().cpu() + 0.0).view(torch.int32)
        return Start(node, bits.remainder(BUCKETS).to(torch.int16))

    def sketch(self, native: torch.Tensor, wide: torch.Tensor, whole: torch.Tensor, nodes: list[int]) -> Sketch:
        """`whole` is what a difference is measured against."""
        return Sketch(self._sums(native), self._sums(wide), norm(whole) ** 2, nodes)

    def _sums(self, values: torch.Tensor) -> torch.Tensor:
        numbers = numbers_of(values).flatten().cpu()  # A GPU's bincount is not deterministic.
        rows = [torch.bincount(self.buckets, each, BUCKETS) for each in (numbers, numbers.abs().mul_(numbers))]
        return torch.stack(rows)


class Sketches:
    """One run's, by the names of their tensors."""

    def __init__(self) -> None:
        self.starts: dict[str, Start] = {}
        self._parts: dict[tuple[What, int], dict[str, Sketch]] = defaultdict(dict)

    def put(self, what: What, step: int, name: str, sketch: Sketch) -> None:
        self._parts[what, step][name] = sketch

    def parts(self, what: What, step: int) -> Mapping[str, Sketch]:
        return self._parts.get((what, step), {})

    def total(self, what: What, step: int) -> Sketch:
        return sum(self.parts(what, step).values(), Sketch())

    def counts(self, what: What, step: int, used: set[int]) -> torch.Tensor:
        """How many numbers each bucket has. A weight that the results depend on counts also if it is frozen."""
        names = set(self.parts(what, step))
        if what in ("gradients", "weights"):
            starts = self.starts.items()
            names |= {name for name, (node, _) in starts if node.origin is Origin.WEIGHT and node.index in used}
        counts = (torch.bincount(self.starts[name].buckets, minlength=BUCKETS) for name in names)
        return sum(counts, torch.zeros(BUCKETS, dtype=torch.int64))

    def nodes(self) -> set[int]:
        return {index for parts in self._parts.values() for sketch in parts.values() for index in sketch.nodes}
