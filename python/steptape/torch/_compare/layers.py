"""The profile: the error between two runs, layer by layer. Native code pairs and measures the layers."""

from typing import NamedTuple

import torch

from ... import _native
from ..._read.tensor import Tensor
from .._rerun.recipe import Key, Recipe
from .observer import Observer

_ROWS_AT_EACH_END = 128


class Layer(NamedTuple):
    recorded: _native.Tensor
    nodes: list[int]  # Of all its calls.


class Row(NamedTuple):
    a: Layer
    b: Layer
    error: float
    float64_error: float


class Profile:
    def __init__(self, *, of_ops: bool) -> None:
        """Its layers are the modules' outputs, or `of_ops` every op's."""
        self._native = _native.LayerProfile()
        self._layers: tuple[dict[int, Layer], dict[int, Layer]] = ({}, {})
        self._of_ops = of_ops

    def observer(self, side: int, *, first_step_only: bool) -> Observer:
        return _Collector(self, side, first_step_only=first_step_only)

    def rows(self) -> list[Row]:
        layers_a, layers_b = self._layers
        return [Row(layers_a[a], layers_b[b], error, exact or 0.0) for a, b, error, exact, _ in self._native.rows()]

    def add(self, side: int, layer: Layer, native: torch.Tensor, wide: torch.Tensor) -> None:
        tensor = Tensor(layer.recorded)
        if not (wide.is_floating_point() and wide.numel() and layer.recorded.kind() == "output"):
            return
        if self._of_ops or "module" in tensor.meaning.effects:
            number = self._native.add(side, layer.recorded, _ends(native).numpy(), _ends(wide).numpy())
            self._layers[side].setdefault(number, Layer(layer.recorded, [])).nodes.extend(layer.nodes)


class _Collector(Observer):
    def __init__(self, profile: Profile, side: int, *, first_step_only: bool) -> None:
        self._profile = profile
        self._side = side
        self._steps_left = 1 if first_step_only else torch.inf

    def begin(self, step: Recipe) -> None:
        self._steps_left -= 1

    def shown(
        self, recorded: _native.Tensor, key: Key | None, nodes: list[int], native: torch.Tensor, wide: torch.Tensor
    ) -> None:
        if self._steps_left >= 0:
            self._profile.add(self._side, Layer(recorded, nodes), native, wide)


def _ends(tensor: torch.Tensor) -> torch.Tensor:
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
    if len(rows) > 2 * _ROWS_AT_EACH_END:
        rows = torch.cat([rows[:_ROWS_AT_EACH_END], rows[-_ROWS_AT_EACH_END:]])
    return rows.to("cpu", torch.float64).contiguous()
