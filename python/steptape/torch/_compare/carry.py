"""Finds the results of earlier ops among the tensors that a step takes from outside, such as a KV cache.

The trace has their values in the run's own dtype. The execution in float64 must go on with its own.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._read.tensor import Tensor
from .._rerun.distances import is_inexact, numbers_of
from .._rerun.recipe import Check, Graph, Key, Load, Recipe, Skip, View, recorded_key, values_of, views_in
from .measure import is_short

_FEWEST_VALUES = 4
_MOST_TRIES = 4096


class Carried(NamedTuple):
    values: torch.Tensor
    writers: list[int]


def results_from_outside(recipe: Recipe) -> dict[Load, Skip | Graph]:
    """The loads that bring the results of an op that a rerun cannot execute, or of a compiled graph."""
    results: dict[Load, Skip | Graph] = {}
    maker: Skip | Graph | None = None
    for instruction in recipe.instructions:
        if not isinstance(instruction, Load):
            maker = instruction if isinstance(instruction, Skip | Graph) else None
        elif "collective" in (recorded := Tensor(instruction.recorded)).meaning.effects:
            results[instruction] = Skip(recorded.place.op_type, "it is a collective, which needs the other ranks")
        elif isinstance(maker, Graph):
            if instruction.view.storage in {view.storage for view in views_in([maker.results, maker.written])}:
                results[instruction] = maker
        elif maker and recorded.kind in ("output", "gradient"):
            results[instruction] = maker
    return results


def carried_by_key(recipes: Sequence[Recipe]) -> Counter[Key]:
    """How often each is loaded, of the tensors that have the fingerprint of an earlier op's result."""
    made: set[Key] = set()
    given: set[Key] = set()
    carried: Counter[Key] = Counter()
    for recipe in recipes:
        results = results_from_outside(recipe)
        for instruction in recipe.instructions:
            if isinstance(instruction, Check):
                is_result = not instruction.held and Tensor(instruction.recorded).kind != "input"
                if is_result and instruction.key and instruction.key not in given:
                    made.add(instruction.key)
            elif isinstance(instruction, Load) and instruction not in results:
                key = recorded_key(instruction.recorded)
                if key in carried or (key in made and _is_distinctive(values_of(instruction.recorded))):
                    carried[key] += 1
                else:
                    given.add(key)
    return carried


def _is_distinctive(values: torch.Tensor) -> bool:
    """Zeros and ones are equal by chance."""
    if not is_inexact(values.dtype):
        return False
    numbers = numbers_of(values).flatten()
    return not is_short(numbers).all() or len(numbers.unique()) >= _FEWEST_VALUES


class _Wanted(NamedTuple):
    view: View
    key: Key
    values: torch.Tensor
    probe: torch.Tensor  # Its largest number, which is rare,
    probe_offset: int  # and where that lies.


class Carrier:
    """A whole result is known by its fingerprint. A part of one is looked for in the memory of the step before."""

    def __init__(self, recipes: Sequence[Recipe]) -> None:
        self._uses = carried_by_key(recipes)
        self._following = dict(zip((recipe.step for recipe in recipes), recipes[1:], strict=False))
        self._by_key: dict[Key, Carried] = {}
        self._parts: dict[Key, Carried] = {}
        self._parts_for_next: dict[Key, Carried] = {}
        self._wanted: list[_Wanted] = []

    @property
    def looks_for_parts(self) -> bool:
        return bool(self._wanted)

    def begin(self, step: int) -> None:
        self._parts, self._parts_for_next, self._wanted = self._parts_for_next, {}, []
        if following := self._following.get(step):
            results = results_from_outside(following)
            for load in following.instructions:
                if isinstance(load, Load) and load not in results:
                    self._want(load)

    def offer_result(self, key: Key, wide: torch.Tensor, writers: list[int]) -> None:
        self._by_key[key] = Carried(wide.clone(), writers)

    def wants(self, key: Key | None) -> bool:
        return key is not None and self._uses[key] > 0

    def offer_memory(self, native: torch.Tensor, wide: torch.Tensor, writers: list[int]) -> None:
        """Both are a whole storage, as it is when its step is done with it."""
        alike = (each for each in self._wanted if each.values.dtype == native.dtype)
        fitting = [each for each in alike if each.view.extent <= len(native)]
        if not fitting:
            return
        native = native.cpu()
        present = set(native[torch.isin(native, torch.stack([each.probe for each in fitting]))].tolist())
        for each in (each for each in fitting if each.probe.item() in present):
            last_offset = len(native) - each.view.extent
            for offset in ((native == each.probe).nonzero()[:_MOST_TRIES, 0] - each.probe_offset).tolist():
                window = each.view.shape, each.view.strides, offset
                if 0 <= offset <= last_offset and torch.equal(native.as_strided(*window), each.values):
                    self._parts_for_next[each.key] = Carried(wide.as_strided(*window).clone(), writers)
                    break

    def take(self, key: Key) -> Carried | None:
        if key not in self._by_key:
            return self._parts.get(key)
        self._uses[key] -= 1
        return self._by_key[key] if self._uses[key] > 0 else self._by_key.pop(key)

    def _want(self, load: Load) -> None:
        view, key = load.view, recorded_key(load.recorded)
        if key in self._uses or "float" not in view.dtype or view.signs:
            return
        values = values_of(load.recorded).reshape(view.shape)
        if not _is_distinctive(values):
            return
        largest = values.double().nan_to_num(0.0, 0.0, 0.0).abs().argmax()
        index = torch.unravel_index(largest, view.shape) if view.shape else ()
        offset = sum(int(at) * stride for at, stride in zip(index, view.strides, strict=True))
        self._wanted.append(_Wanted(view, key, values, values.flatten()[largest], offset))
