"""Collects the averages of the weights that a run keeps outside its models, as `AveragedModel` does.

The trace has no name for those, because no module that holds them is called. They are known by how they are written.
"""

import torch

from .._rerun.recipe import Recipe
from .flow import Flow, Node, Origin
from .observer import Called, Observer
from .sketches import Sketch, Sketches, Start
from .treatment import Treatment


class Averages(Observer):
    def __init__(self) -> None:
        self._weight_sizes: set[int] = set()
        self._sizes: dict[int, int] = {}  # Of the weights, and of the nodes that are made from one number by number.
        self._starts: dict[int, Start] = {}
        self._written: dict[tuple[int, int], Sketch] = {}  # By the operand and the step.

    def begin(self, step: Recipe) -> None:
        self._step = step.step

    def given(self, node: Node, treatment: Treatment, native: torch.Tensor, wide: torch.Tensor) -> None:
        if node.origin is Origin.WEIGHT and node.numel > 1:
            self._weight_sizes.add(node.numel)
            self._sizes[node.index] = node.numel
        elif node.origin is Origin.OPERAND and node.is_float and node.numel in self._weight_sizes:
            self._starts[node.index] = Start.of(node, treatment.apply(native))

    def made(self, node: Node, native: torch.Tensor, wide: torch.Tensor, called: Called | None) -> None:
        if any(self._sizes.get(parent) == node.numel for parent in node.parents):
            self._sizes[node.index] = node.numel

    def overwritten(self, operand: int, nodes: list[int], native: torch.Tensor, wide: torch.Tensor) -> None:
        start = self._starts.get(operand)
        if start and start.node.numel == native.numel() and not self._sizes.keys().isdisjoint(nodes):
            self._written[operand, self._step] = start.sketch(native, wide, wide, nodes)

    def add_to(self, sketches: Sketches, flow: Flow, used: set[int]) -> None:
        """What the `used` nodes have is no average, such as the momentum of an optimizer. It shows in other results."""
        read = {flow[index].operand for index in used}
        for (operand, step), sketch in self._written.items():
            if operand not in read:
                sketches.starts[f"#{operand}"] = self._starts[operand]
                sketches.put("averages", step, f"#{operand}", sketch)
