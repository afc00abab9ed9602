"""The memory and the calls of a step that is executed in float64."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from .enums import DTYPES, FLOATS
from .memory import Memory
from .ops import Op
from .recipe import Recipe, View
from .substitutes import SUBSTITUTES

_BYTES_PER_NUMBER = {name: getattr(torch, name).itemsize for name in FLOATS} | {"complex64": 4, "complex128": 8}


def widen(tensor: torch.Tensor) -> torch.Tensor:
    """Integers and masks stay as they are."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    return tensor.double() if str(tensor.dtype).removeprefix("torch.") in FLOATS else tensor


class WideMemory(Memory):
    """Holds every float in float64, apart from a storage whose bits are read as several dtypes."""

    def __init__(self, step: Recipe) -> None:
        widths: dict[int, set[int]] = defaultdict(set)
        for view in step.views:
            widths[view.storage].add(_BYTES_PER_NUMBER.get(view.dtype, 0))
        self._factors = {storage: 8 // min(each) for storage, each in widths.items() if len(each) == 1 and min(each)}
        super().__init__([size * self._factors.get(storage, 1) for storage, size in enumerate(step.storage_sizes)])

    def is_wide(self, view: View) -> bool:
        return view.storage in self._factors

    def tensor(self, view: View) -> torch.Tensor:
        return super().tensor(self._widened(view))

    def take(self, view: View, tensor: torch.Tensor) -> None:
        super().take(self._widened(view), tensor)

    def _widened(self, view: View) -> View:
        if not self.is_wide(view):
            return view
        return view._replace(dtype="complex128" if view.dtype.startswith("complex") else "float64")


def call_in_float64(op: Op, arguments: list[Any]) -> Sequence[Any]:
    """The tensors among `arguments` are wide already. A result that is only the kernel's scratch space may be None."""
    named = {parameter.name: argument for parameter, argument in zip(op.parameters, arguments, strict=False)}
    if substitute := SUBSTITUTES.get(op.label):
        leading = substitute(named)
        return [*leading, *[None] * (op.result_count - len(leading))]
    for name, argument in named.items():
        if name.endswith("dtype") and DTYPES.get(argument) in FLOATS:
            named[name] = torch.float64
        elif name.endswith("dtype") and DTYPES.get(argument) == "complex64":
            named[name] = torch.complex128
        elif name == "half_to_float":
            named[name] = False
    scales = {name: named[name] for name in named if _is_a_scale(op, name) and named[name] is not None}
    named |= {name: scale.float() for name, scale in scales.items()}
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # For factories, and the division of integers.
    try:
        results = op([*named.values()])
    finally:
        torch.set_default_dtype(default)
    for name, scale in scales.items():
        scale.copy_(named[name])
    return results


def _is_a_scale(op: Op, name: str) -> bool:
    """The kernels that serve a GradScaler take its numbers only in float32."""
    return name in ("found_inf", "inv_scale", "grad_scale") or (op.label, name) == ("_amp_update_scale_", "self")
