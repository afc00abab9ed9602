"""Collects what the models of a run return."""

from collections import Counter
from typing import NamedTuple

import torch

from ... import _native
from ..._read.tensor import Tensor
from .._rerun.distances import parts_of
from .._rerun.recipe import Key, Recipe
from .flow import Node, Origin
from .masks import Padding, replace_sentinels
from .observer import Called, Observer
from .treatment import Treatment


class Output(NamedTuple):
    name: str
    step: int
    nodes: list[int]
    native: torch.Tensor
    wide: torch.Tensor
    masks: list[torch.Tensor]  # Those of its call's attention masks that fit it.


class Returned(Observer):
    def __init__(self) -> None:
        self.outputs: list[Output] = []
        self.input_sizes: Counter[int] = Counter()  # Tells whether two runs get their samples in the same portions.
        self.weight_sizes: set[int] = set()  # Of every dimension.
        self._padding = Padding()
        self._has_returned = False

    def begin(self, step: Recipe) -> None:
        self._step = step.step

    def given(self, node: Node, treatment: Treatment, native: torch.Tensor, wide: torch.Tensor) -> None:
        if node.origin is Origin.WEIGHT:
            self.weight_sizes.update(native.shape)
        elif node.origin in (Origin.BATCH, Origin.OPERAND):
            if self._has_returned:
                self._padding, self._has_returned = Padding(), False
            self.input_sizes[node.numel] += node.numel > 1 or node.origin is Origin.BATCH
            self._padding.given(node, native)

    def made(self, node: Node, native: torch.Tensor, wide: torch.Tensor, called: Called | None) -> None:
        self._padding.made(node)

    def shown(
        self, recorded: _native.Tensor, key: Key | None, nodes: list[int], native: torch.Tensor, wide: torch.Tensor
    ) -> None:
        tensor = Tensor(recorded)
        if tensor.kind == "output" and tensor.meaning.role == "model_output" and native.numel():
            self._has_returned = True
            native, wide = _copy(native), _copy(wide)
            replace_sentinels(native, wide)
            masks = [mask for mask in self._padding.masks if wide.dim() > 1 and mask.shape == wide.shape[:2]]
            self.outputs.append(Output(tensor.name, self._step, nodes, native, wide, masks))


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """A complex number becomes its two parts."""
    copy = tensor.resolve_conj().to("cpu", memory_format=torch.contiguous_format, copy=True)
    copy = copy.float() if copy.is_floating_point() and copy.itemsize == 1 else copy
    return parts_of(copy)
