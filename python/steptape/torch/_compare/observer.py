"""What a run's execution in float64 reports. `native` is a value in the run's own dtype, and `wide` in float64."""

from typing import Any, NamedTuple

import torch

from ... import _native
from .._rerun.graph import StoredGraph
from .._rerun.memory import Memory
from .._rerun.ops import Op
from .._rerun.recipe import Call, Key, Recipe
from .flow import Node
from .treatment import Treatment


class Called(NamedTuple):
    call: Call
    op: Op
    native: list[Any]  # Its arguments, as they were before it wrote to any.
    wide: list[Any]
    slot: int = 0  # Among the call's outputs.


class Observer:
    """Both tensors may be overwritten once a method returns."""

    def begin(self, step: Recipe) -> None:
        pass

    def given(self, node: Node, treatment: Treatment, native: torch.Tensor, wide: torch.Tensor) -> None:
        """An input. It may change `wide` if that is not paired."""

    def made(self, node: Node, native: torch.Tensor, wide: torch.Tensor, called: Called | None) -> None:
        """An op's result, whose `wide` it may change. `called` is None inside a compiled graph, or if it was copied."""

    def overwritten(self, operand: int, nodes: list[int], native: torch.Tensor, wide: torch.Tensor) -> None:
        """These nodes have been written to the memory of an operand."""

    def left_the_tape(self, node: Node) -> None:
        """In float64 the result has another shape than the run's later ops expect, so it takes the run's values."""

    def shown(
        self, recorded: _native.Tensor, key: Key | None, nodes: list[int], native: torch.Tensor, wide: torch.Tensor
    ) -> None:
        """A tensor that the trace has. `key` is its fingerprint, if the rerun should have those bits."""

    def graph(self, graph: StoredGraph, memory: Memory) -> None:
        pass
