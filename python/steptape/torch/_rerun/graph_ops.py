"""Decides which nodes of a stored graph may be executed, and calls them.

The rules are those of `ops`, but views are allowed. Inductor's own primitives and the arithmetic on sizes are written
here, in plain ops. No kernel's source is in a trace.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from . import ops
from .memory import device_for

_LARGEST_EXPONENT = 64


def _power(base: float, exponent: float) -> Any:
    if abs(exponent) > _LARGEST_EXPONENT or abs(base) > 2**63:
        raise ValueError("the power is too large for a size")
    return base**exponent


def _softmax_statistics(x: torch.Tensor, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    largest = x.amax(axis, keepdim=True)
    return largest, (x - largest).exp().sum(axis, keepdim=True)


def _iota(length: int, *, start: int, step: int, dtype: torch.dtype, device: torch.device, **_: object) -> torch.Tensor:
    return torch.arange(length, dtype=dtype, device=device) * step + start


def _random(size: list[int], seed: torch.Tensor, mode: str, **_: object) -> torch.Tensor:
    return (torch.randn if mode == "randn" else torch.rand)(size, device=seed.device)


def _pooling(name: str) -> Callable[..., Any]:
    """Inductor registers these two when it is imported."""
    return lambda *arguments: _compat.inductor_primitive(name)(*arguments)


_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mult": operator.mul,
    "Div": operator.truediv,
    "Pow": _power,
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "USub": operator.neg,
    "BitAnd": operator.and_,
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "BitOr": operator.or_,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "math.floor": math.floor,
    "math.ceil": math.ceil,
    "math.trunc": math.trunc,
    "torch.sym_float": float,
    "torch.sym_int": int,
    "torch._sym_sqrt": math.sqrt,
    "torch.sym_max": max,
    "torch.sym_min": min,
    "torch.sym_not": operator.not_,
}
_PLAIN: dict[str, Callable[..., Any]] = {
    "aten.sym_size.int": torch.Tensor.size,
    "aten.sym_stride.int": torch.Tensor.stride,
    "aten.sym_numel.default": torch.Tensor.numel,
    "aten.sym_storage_offset.default": torch.Tensor.storage_offset,
    "aten._local_scalar_dense.default": torch.Tensor.item,
    "prims.convert_element_type.default": lambda x, dtype: torch.Tensor.to(x, dtype=dtype),
    "prims.device_put.default": lambda x, device, *_: torch.Tensor.to(x, device=device),
    "prims.iota.default": _iota,
    "prims.fma.default": lambda a, b, c: torch.mul(a, b) + c,
    "prims.rev.default": torch.flip,
    "prims.sum.default": lambda x, axes, **_: torch.sum(x, axes),
    "prims.prepare_softmax_online.default": _softmax_statistics,
    "prims.inductor_force_stride_order.default": lambda x, _: x,
    "prims._unsafe_index_put_.default": torch.index_put_,
    "prims.inductor_seeds.default": lambda count, device: torch.zeros(count, dtype=torch.int64, device=device),
    "prims.inductor_seed.default": lambda device: torch.zeros((), dtype=torch.int64, device=device),
    "prims.inductor_lookup_seed.default": lambda seeds, index: torch.select(seeds, 0, index),
    "prims.inductor_random.default": _random,
    "prims.inductor_randint.default": lambda low, high, size, seed: torch.randint(low, high, size, device=seed.device),
    **{
        f"prims.{name}.default": _pooling(name)
        for name in ("_low_memory_max_pool_with_offsets", "_low_memory_max_pool_offsets_to_indices")
    },
}
_RANDOM = frozenset({"prims.inductor_random.default", "prims.inductor_randint.default"})


@functools.cache
def _aten_op(name: str) -> ops.Op:
    namespace, _, overload = name.partition(".")
    if namespace != "aten":
        raise ops.Refused("it is a collective" if namespace.startswith("_c10d") else "it is a custom op")
    return ops.Op(f"aten::{overload}", may_be_view=True)


def dropout_scale(share: float, trains: bool | None) -> float:
    """What `native_dropout` multiplies the numbers by that it keeps."""
    return 1.0 if trains is False else 1 / (1 - share) if share < 1 else 0.0


def parameter_names(name: str) -> list[str]:
    """Empty for what is no op of ATen."""
    try:
        return [parameter.name for parameter in _aten_op(name).parameters]
    except ops.Refused:
        return []


def draws(name: str, arguments: list[Any]) -> bool:
    """Whether its result is random. The compiled code drew other numbers than a rerun does."""
    return name in _RANDOM or (
        name.startswith("aten.") and name not in _PLAIN and _aten_op(name).draws_by_default(arguments)
    )


def call(name: str, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Raises ops.Refused, or whatever the op raises."""
    if name == "getitem" and isinstance(arguments[0], list | tuple):
        return arguments[0][arguments[1]]
    if function := _ON_NUMBERS.get(name.removeprefix("python.")):
        if not all(isinstance(argument, int | float) for argument in arguments):
            raise ops.Refused("it is not arithmetic on sizes")
        return function(*arguments)
    if function := _PLAIN.get(name):
        if any(isinstance(value, str) and value not in ("rand", "randn") for value in (*arguments, *keywords.values())):
            raise ops.Refused("it takes text")
        return function(*arguments, **keywords)
    return _aten_op(name).call_with_keywords(arguments, keywords)


def constant(kind: str, text: Any) -> Any:
    """For what a graph's JSON writes as {kind: text}."""
    if kind == "float":
        return float(text)
    if kind == "complex":
        return complex(text)
    if kind == "device":
        return device_for(text)
    value = vars(torch).get(text) if kind == "torch" else None
    if value is not torch.strided and not isinstance(value, torch.dtype | torch.memory_format):
        raise ops.Refused("one of its arguments is an object")
    return value
