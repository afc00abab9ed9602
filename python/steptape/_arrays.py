"""Finds the memory of a tensor from any framework, without copying it where that is possible."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _native
from ._placement import Part
from ._signals import raise_if_from_handler

# The summarizer, the device's index, its stream, and whether the tensor is a conjugated view, and a negated one.
Device = tuple[int, int, int, bool, bool]
# Address, dtype code, shape, strides in elements, why it is skipped, the object that keeps the address valid, for a
# part its placement and whole shape, and its device unless that is the host.
Memory = tuple[int, int, Sequence[int], Sequence[int], str, object, str, Sequence[int], Device | None]

PACKED_FLOAT4 = "float4_e2m1fn_x2"


def skipped(reason: str) -> Memory:
    return (0, 0, (), (), reason, None, "", (), None)


def placed(memory: Memory, placement: str, whole_shape: Sequence[int]) -> Memory:
    return (*memory[:6], placement, whole_shape, memory[8])


def failed(error: BaseException) -> Memory:
    return skipped(f"reading it raised {type(error).__name__}: {error}".encode(errors="replace").decode())


def unreadable(error: Exception) -> Memory:
    raise_if_from_handler(error)
    return failed(error)


def memory_of(value: object) -> Memory:
    """Takes PyTorch tensors, NumPy arrays, and whatever offers DLPack, the buffer protocol or `__array__`.

    What cannot be read comes back as skipped, with the reason.
    """
    try:
        return _find_memory(value)
    except Exception as error:
        return unreadable(error)


def _find_memory(value: object) -> Memory:
    if isinstance(value, np.ndarray):
        return _numpy_memory(value)
    if isinstance(value, Part):
        return placed(_find_memory(value.value), str(value.placement), [int(size) for size in value.whole_shape])
    if value is None:
        return skipped("it is None")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        from .torch._model.tensors import memory_where_it_lies

        return memory_where_it_lies(value)
    if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
        return _numpy_memory(np.from_dlpack(value))
    return _numpy_memory(np.asarray(value))


def is_one_number(memory: Memory) -> bool:
    _, code, shape, _, reason, _, placement, _, _ = memory
    return not (reason or placement or code in _CODES_OF_PAIRS or any(size != 1 for size in shape))


def scalar_of(memory: Memory) -> float | None:
    """The number in a real tensor that has exactly one, or None. For a tensor on a device, it waits."""
    tensor: Any = memory[5]
    return float(tensor.item()) if is_one_number(memory) else None


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16" or name.startswith(("float8", "float4")):
        import ml_dtypes

        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)
    return np.dtype(name)


def unpacked_float4(pairs: npt.NDArray[np.uint8]) -> npt.NDArray[Any]:
    """NumPy has no packed dtype, so the two numbers of each byte get a last dimension of their own."""
    return np.stack([pairs & 15, pairs >> 4], axis=-1).astype(np.uint8, copy=False).view(numpy_dtype("float4_e2m1fn"))


_CODES_OF_PAIRS = tuple(map(_native.dtype_code, ("complex64", "complex128", PACKED_FLOAT4)))


@functools.cache
def _dtype_code(dtype: np.dtype[Any]) -> int:
    return _native.dtype_code(dtype.name)


def _numpy_memory(array: npt.NDArray[Any]) -> Memory:
    code = _dtype_code(array.dtype)
    if not code:
        return skipped(f"its dtype is {array.dtype}")
    if not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    strides = [stride // array.itemsize for stride in array.strides]
    return (array.__array_interface__["data"][0], code, array.shape, strides, "", array, "", (), None)
