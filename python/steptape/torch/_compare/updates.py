"""Collects a run's gradients, and how its weights and buffers change."""

import weakref

import torch

from ... import _native
from ..._read.tensor import Tensor
from .._rerun.distances import numbers_of
from .._rerun.recipe import Key, Recipe
from .flow import Node, Origin
from .observer import Observer
from .run import Run
from .sketches import Sketches, Start, What
from .treatment import Treatment


class Updates(Observer):
    """Of a run that does not train, it follows only the state that the run writes to, and only in its last step."""

    def __init__(self, run: Run, sketches: Sketches) -> None:
        self.not_updated: dict[str, tuple[int, int]] = {}  # For a weight, how many of how many updates rounded away.
        self.gradient_nodes: set[int] = set()  # Also of the gradients that were added to or replaced later.
        self._sketches = sketches
        self._first: dict[str, tuple[torch.Tensor, Treatment]] = {}
        self._run = run
        self._written = run.written_state()

    def begin(self, step: Recipe) -> None:
        self._step = step.step
        self._gradients: dict[int, tuple[str, weakref.ref[torch.UntypedStorage]]] = {}  # By their addresses.

    def given(self, node: Node, treatment: Treatment, native: torch.Tensor, wide: torch.Tensor) -> None:
        is_wanted = self._run.trains or node.name in self._written
        if is_wanted and node.origin in (Origin.WEIGHT, Origin.BUFFER) and node.is_float:
            self._sketches.starts[node.name] = Start.of(node, treatment.apply(native))
            self._first[node.name] = native.clone(), treatment

    def shown(
        self, recorded: _native.Tensor, key: Key | None, nodes: list[int], native: torch.Tensor, wide: torch.Tensor
    ) -> None:
        tensor = Tensor(recorded)
        name, is_gradient = tensor.meaning.owner or tensor.name, tensor.kind == "gradient"
        if owner := self._scaled_in_place(tensor, native):
            name, is_gradient = owner, True
        elif not is_gradient and tensor.meaning.role not in ("weight", "buffer", "later_write"):
            return
        start = self._sketches.starts.get(name)
        if start is None or start.node.numel != native.numel():
            return
        if is_gradient:
            self.gradient_nodes.update(nodes)
            self._gradients[native.data_ptr()] = name, weakref.ref(native.untyped_storage())
            self._sketches.put("gradients", self._step, name, start.sketch(native, wide, wide, nodes))
        elif nodes != [start.node.index] and (self._run.trains or self._step == self._run.recipes[-1].step):
            self._note_update(name, start, nodes, native, wide)

    def _scaled_in_place(self, tensor: Tensor, native: torch.Tensor) -> str | None:
        """The weight whose gradient this op has clipped or unscaled. Without an optimizer, the trace does not say."""
        name, storage = self._gradients.get(native.data_ptr(), (None, None))
        if storage is None or storage() is not native.untyped_storage() or tensor.kind != "output":
            return None
        effects = tensor.meaning.effects
        return name if "in_place" in effects and "fill" not in effects else None

    def _note_update(self, name: str, start: Start, nodes: list[int], native: torch.Tensor, wide: torch.Tensor) -> None:
        first, treatment = self._first[name]
        before = first.reshape(native.shape)
        moved = numbers_of(native) - numbers_of(before), numbers_of(wide) - numbers_of(treatment.apply(before))
        is_weight = start.node.origin is Origin.WEIGHT
        what: What = "weights" if is_weight else "statistics" if native.dim() <= 1 else "buffers"
        self._sketches.put(what, self._step, name, start.sketch(*moved, wide, nodes))
        if is_weight:
            self.not_updated[name] = int(((moved[0] == 0) & (moved[1] != 0)).sum()), int(moved[1].count_nonzero())
