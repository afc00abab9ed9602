"""A step's recipe, as the native reader gives it. schema/recipe_parts.h says what it means."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import _native
from .._tensors import torch_memory

# Its number, its storage's, dtype, offset in elements, shape, strides, device, and signs.
View = tuple[int, int, str, int, tuple[int, ...], tuple[int, ...], str, int]
# What a held tensor is known by: the code of its dtype, how many numbers it has, and its fingerprint.
Key = tuple[int, int, int]

STATE, LOAD, CHECK, CALL, SKIP, SEED, MODE, CHANGED, RAISE = range(9)
CONJUGATED, NEGATED = 1, 2


class Recipe(NamedTuple):
    step: int
    attempt: int
    framework: str
    settings: list[tuple[str, str]]
    storage_sizes: list[int]
    views: list[View]
    # Each is an action, its subject, its operands, and the storages that no later one uses.
    instructions: list[tuple[int, str, list[Any], list[int]]]


class Call(NamedTuple):
    op: str
    arguments: list[Any]  # A tuple among them is a view.
    results: list[View | list[View | None] | None]
    written: list[View]

    @property
    def op_type(self) -> str:
        return self.op.rpartition(".")[0]

    def outputs(self) -> list[View]:
        return [*views_in(self.results), *self.written]


class Check(NamedTuple):
    view: View
    recorded: _native.Tensor
    key: Key | None
    held: bool


def views_in(operands: list[Any]) -> Iterator[View]:
    for operand in operands:
        if type(operand) is tuple:
            yield operand
        elif type(operand) is list:
            yield from views_in(operand)


def key_of(tensor: torch.Tensor) -> Key | None:
    """None for one that cannot be read."""
    memory = torch_memory(tensor.cpu())
    return None if memory[4] else (memory[1], tensor.numel() * (1 + tensor.is_complex()), _native.fingerprint(memory))


def values_of(recorded: _native.Tensor) -> torch.Tensor:
    name, shape = recorded.layout()
    stored = recorded.read_bytes()
    dtype = getattr(torch, name)
    return torch.from_numpy(stored).view(dtype).reshape(shape) if stored.size else torch.empty(shape, dtype=dtype)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A copy, in row-major order."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return np.asarray(copy.reshape(-1).view(torch.uint8)).data
