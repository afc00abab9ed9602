"""A step's recipe. The native reader fills these types by name, and schema/recipe_parts.h says what they mean."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import _native
from ..._read.tensor import Tensor
from ..._records import Place, place_of
from .._model.tensors import numbers_per_element, torch_memory

CONJUGATED, NEGATED = 1, 2


class View(NamedTuple):
    number: int
    storage: int
    dtype: str
    offset: int  # In elements.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: str
    signs: int

    @property
    def extent(self) -> int:
        """How many elements lie from its first to its last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))


class Key(NamedTuple):
    """What a held tensor is known by."""

    dtype: int  # Its code.
    numbers: int
    fingerprint: int


class Name(NamedTuple):
    """Tells a tensor from the others of its step."""

    tensor: str
    call: int


class State(NamedTuple):
    name: str
    view: View
    key: Key


class Load(NamedTuple):
    view: View
    recorded: _native.Tensor


class Call(NamedTuple):
    op: str
    arguments: list[Any]  # A tensor among them is a View.
    results: list[View | list[View | None] | None]
    written: list[View]

    @property
    def op_type(self) -> str:
        return self.op.rpartition(".")[0]

    def outputs(self) -> list[View]:
        return [*views_in(self.results), *self.written]


class Check(NamedTuple):
    name: str
    view: View
    recorded: _native.Tensor
    key: Key | None
    held: bool

    @property
    def place(self) -> Place:
        return place_of(self.recorded.place())


class Skip(NamedTuple):
    op_type: str
    reason: str


class Seed(NamedTuple):
    device: str
    size: int
    words: list[int]


class Mode(NamedTuple):
    grad: bool = False
    cpu_autocast: int | None = None
    cuda_autocast: int | None = None


class Changed(NamedTuple):
    name: str


class Raise(NamedTuple):
    op: str
    arguments: list[Any]


class GraphTensor(NamedTuple):
    op: int  # Of the description, or -1 - N for the Nth of the graph's results and written arguments.
    slot: int
    recorded: _native.Tensor
    key: Key | None

    @property
    def place(self) -> Place:
        return place_of(self.recorded.place())


class Graph(NamedTuple):
    description: _native.Tensor
    arguments: list[Any]
    results: list[View | None]
    written: list[View | None]
    tensors: list[GraphTensor]


Instruction = State | Load | Call | Check | Skip | Seed | Mode | Changed | Raise | Graph


class Recipe(NamedTuple):
    step: int
    attempt: int
    framework: str
    settings: list[tuple[str, str]]
    storage_sizes: list[int]
    views: list[View]
    instructions: list[Instruction]
    finished: list[list[int]]  # For each instruction, the storages that no later one uses.


class Plan(NamedTuple):
    steps: list[int]
    kept: dict[Key, _native.Tensor]
    obstacle: str  # Why there are no steps.


def read_recipe(trace: _native.Trace, step: int) -> Recipe:
    return _native.read_recipe(trace, step, sys.modules[__name__])


def plan_rerun(trace: _native.Trace, step: int, at_hand: list[Key]) -> Plan:
    return _native.plan_rerun(trace, step, at_hand, sys.modules[__name__])


def name_of(place: Place) -> Name:
    return Name(place.tensor, place.call)


def views_in(operands: list[Any]) -> Iterator[View]:
    for operand in operands:
        if type(operand) is View:
            yield operand
        elif type(operand) is list:
            yield from views_in(operand)


def key_of(tensor: torch.Tensor) -> Key | None:
    """None for one that cannot be read."""
    memory = torch_memory(tensor.cpu())
    _, dtype, _, _, why_skipped, *_ = memory
    if why_skipped:
        return None
    return Key(dtype, tensor.numel() * numbers_per_element(tensor), _native.fingerprint(memory))


def recorded_key(recorded: _native.Tensor) -> Key:
    tensor = Tensor(recorded)
    return Key(_native.dtype_code(tensor.dtype), tensor.summary.count, recorded.own_fingerprint())


def values_of(recorded: _native.Tensor) -> torch.Tensor:
    name, shape = recorded.layout()
    stored = recorded.read_bytes()
    dtype = getattr(torch, name)
    return torch.from_numpy(stored).view(dtype).reshape(shape) if stored.size else torch.empty(shape, dtype=dtype)


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """A copy, in row-major order."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return np.asarray(copy.reshape(-1).view(torch.uint8)).data
