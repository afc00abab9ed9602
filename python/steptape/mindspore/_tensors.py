"""Reads MindSpore's tensors without running an operator on them."""

from collections.abc import Iterator, Mapping
from typing import Any

import mindspore as ms
import numpy as np

from .. import _arrays

_DEEPEST_NESTING = 8


class _OnHost:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        tensor = self._tensor
        if tensor.dtype == ms.bfloat16:  # asnumpy refuses it under NumPy 2.
            return np.frombuffer(tensor.get_bytes(), _arrays.numpy_dtype("bfloat16")).reshape(tensor.shape)
        return tensor.asnumpy()


def readable(value: object) -> object:
    """What the recorder can take in place of `value`."""
    return _OnHost(value) if isinstance(value, ms.Tensor) else value


def memory_of(value: Any) -> _arrays.Memory:
    if getattr(value, "has_init", False):  # Reading would initialise it, and draw random numbers out of turn.
        return _arrays.skipped("it is not initialised yet")
    return _arrays.memory_of(readable(value))


def tensors_in(value: object, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, ms.Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping) and depth < _DEEPEST_NESTING:
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth + 1)
