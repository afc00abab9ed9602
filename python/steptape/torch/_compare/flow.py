"""The dataflow of a run: one node for each input and for each result of an op, across its steps."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import _native


class Origin(enum.Enum):
    OP = "op"
    RANDOM = "random op"
    UNEXECUTED = "op that was not executed in float64"  # Its values are the run's own.
    WEIGHT = "weight"
    BUFFER = "buffer"  # Or an optimizer's state.
    BATCH = "input"
    OPERAND = "tensor"  # An op read it, and no recorded op wrote it.


INPUTS = frozenset({Origin.WEIGHT, Origin.BUFFER, Origin.BATCH, Origin.OPERAND})


@dataclass(eq=False)
class Node:
    index: int
    step: int
    origin: Origin
    name: str  # The op's type, or the input's name.
    dtype: torch.dtype  # The run's own.
    numel: int
    parents: set[int] = field(default_factory=set)
    arguments: dict[str, Any] = field(default_factory=dict)  # Those that are no tensors.
    recorded: _native.Tensor | None = None  # What the trace has of it.
    near: _native.Tensor | None = None  # Without that, as inside an optimizer: the next recorded tensor that it feeds.
    inner: tuple[str, str] | None = None  # The scope and the line of an op inside a compiled graph.
    note: str = ""  # Why it was not executed, or the value of an input of one number.
    siblings: range = range(0)  # All new results of its op, if that makes them together.
    holds_weight: bool = False  # It is a weight, or has been written to one.
    operand: int | None = None  # The operand that it is, or has been written to.
    is_view: bool = False  # Only inside a compiled graph is a view a node.
    is_lost: bool = False  # It could not be executed in any dtype, and the trace lacks its values.

    @property
    def label(self) -> str:
        """Such as "add"."""
        return self.name.rpartition(":")[2]

    @property
    def is_float(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex


class Flow:
    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def __getitem__(self, index: int) -> Node:
        return self.nodes[index]

    def add(self, step: int, origin: Origin, name: str, like: torch.Tensor, **more: Any) -> Node:
        self.nodes.append(Node(len(self.nodes), step, origin, name, like.dtype, like.numel(), **more))
        return self.nodes[-1]

    def operand_of(self, nodes: Iterable[int]) -> int | None:
        return next((operand for index in nodes if (operand := self.nodes[index].operand) is not None), None)

    def read_nodes(self) -> set[int]:
        """Those that some op reads."""
        return {parent for node in self.nodes for parent in node.parents}

    def ancestors(self, start: Iterable[int]) -> set[int]:
        """With those of `start`."""
        seen = set(start)
        waiting = [*seen]
        while waiting:
            fresh = self.nodes[waiting.pop()].parents - seen
            seen |= fresh
            waiting += fresh
        return seen

    def descendants(self, start: Iterable[int]) -> set[int]:
        """With those of `start`."""
        seen = set(start)
        for node in self.nodes[min(seen, default=len(self.nodes)) :]:
            if not seen.isdisjoint(node.parents):
                seen.add(node.index)
        return seen

    def lend_place(self, start: Iterable[int], recorded: _native.Tensor) -> None:
        """To these nodes and the ops before them, as far as they have none."""
        waiting = [*start]
        while waiting:
            node = self.nodes[waiting.pop()]
            if node.recorded is None and node.near is None and node.origin not in INPUTS:
                node.near = recorded
                waiting += node.parents
