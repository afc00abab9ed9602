"""Gives the execution in float64 what enters a step: its state, its batch, and what earlier steps left."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._read.tensor import Tensor
from .._rerun.recipe import Check, Graph, Key, Load, Recipe, Skip, View, recorded_key, values_of
from .carry import Carrier, results_from_outside
from .flow import Flow, Node, Origin
from .inputs import Inputs
from .observer import Observer
from .storages import Storages
from .treatment import Treatment

_NO_OP = "something that is no op wrote to it"


class _Held(NamedTuple):
    """A weight, a buffer or an optimizer's state, as a step leaves it."""

    key: Key | None
    native: torch.Tensor
    wide: torch.Tensor
    writers: list[int]


class Sources:
    def __init__(self, recipes: Sequence[Recipe], inputs: Inputs, flow: Flow, observers: Sequence[Observer]) -> None:
        self._inputs = inputs
        self._flow = flow
        self._observers = observers
        self._carrier = Carrier(recipes)
        self._held: dict[str, _Held] = {}
        self._last_step: int | None = None
        self._first_keys: dict[str, Key] = {}
        checks = (each for recipe in recipes for each in recipe.instructions if isinstance(each, Check))
        self._weights = {check.name for check in checks if check.held and check.recorded.kind() == "parameter"}

    def begin(self, step: Recipe, storages: Storages) -> None:
        if self._last_step != step.step - 1:  # The steps in between are not executed in float64.
            self._held, self._first_keys = {}, {}
        self._step, self._storages, self._last_step = step, storages, step.step
        self._earlier, self._held = self._held, {}
        self._state_in: dict[int, list[tuple[str, View]]] = defaultdict(list)
        self._view_of = {view.storage: view for view in step.views}
        self._from_outside = results_from_outside(step)
        self._carrier.begin(step.step)

    def state(self, name: str, key: Key, view: View) -> None:
        earlier = self._earlier.pop(name, None)
        self._state_in[view.storage].append((name, view))
        if earlier and (earlier.key == key or _are_equal(earlier.native, self._storages.native.tensor(view))):
            self._storages.give(view, earlier.wide)
            self._storages.note_writers(view, earlier.writers)
        elif self._first_keys.setdefault(name, key) != key:
            self._take(Origin.UNEXECUTED, name, view, key, _NO_OP)
        else:
            self._take(Origin.WEIGHT if name in self._weights else Origin.BUFFER, name, view, key)

    def has_already(self, load: Load) -> bool:
        """The recorder loads memory again that it has lost track of, as after many small writes."""
        native = self._storages.native.tensor(load.view)
        is_computed = self._is_computed(self._storages.writers_of(load.view)) and load not in self._from_outside
        return is_computed and _are_equal(native, values_of(load.recorded).reshape(native.shape).to(native.device))

    def load(self, load: Load, *, is_changed: bool) -> None:
        view, key, recorded = load.view, recorded_key(load.recorded), Tensor(load.recorded)
        maker = self._from_outside.get(load)
        if isinstance(maker, Graph):  # The graph has been executed.
            return
        if isinstance(maker, Skip):
            overwritten = set(self._storages.writers_of(view))
            node = self._take(Origin.UNEXECUTED, maker.op_type, view, key, maker.reason)
            node.parents = overwritten
        elif carried := self._carrier.take(key):
            self._storages.give(view, carried.values)
            self._storages.note_writers(view, carried.writers)
            return
        elif is_changed and self._is_computed(self._storages.writers_of(view)):
            node = self._take(Origin.UNEXECUTED, recorded.name, view, key, _NO_OP)
        else:
            node = self._take(
                Origin.BATCH if recorded.meaning.role == "batch" else Origin.OPERAND, recorded.name, view, key
            )
        node.recorded = load.recorded

    def check(self, check: Check) -> None:
        if check.held:
            self._hold(check.name, check.view, check.key)
        elif check.key and self._carrier.wants(check.key):
            self._carrier.offer_result(
                check.key, self._storages.tensor(check.view), self._storages.writers_of(check.view)
            )

    def release(self, storage: int) -> None:
        """Call it before the storage is freed."""
        for name, state in self._state_in.pop(storage, ()):
            if name not in self._held:
                self._hold(name, state, None)
        view = self._view_of.get(storage)
        if self._carrier.looks_for_parts and view and self._storages.is_wide(view):
            length = self._step.storage_sizes[storage] // getattr(torch, view.dtype).itemsize
            flat = view._replace(number=-1, offset=0, shape=(length,), strides=(1,), signs=0)
            if self._is_computed(writers := self._storages.writers_of(flat)):
                self._carrier.offer_memory(self._storages.native.tensor(flat), self._storages.tensor(flat), writers)

    def _is_computed(self, writers: list[int]) -> bool:
        return any(self._flow[index].origin is Origin.OP for index in writers)

    def _take(self, origin: Origin, name: str, view: View, key: Key, note: str = "") -> Node:
        native = self._storages.native.tensor(view)
        treatment = Treatment(is_paired=False) if note else self._inputs.treatments[key]
        note = note or (repr(native.item()) if native.numel() == 1 else "")
        node = self._flow.add(self._step.step, origin, name, native, note=note, holds_weight=name in self._weights)
        node.operand = node.index if origin is Origin.OPERAND else None
        values = treatment.apply(native)
        values = values.clone() if values is native else values
        for observer in self._observers:
            observer.given(node, treatment, native, values)
        self._storages.give(view, values, treatment if treatment.is_paired and not treatment.twin else None)
        self._storages.note_writers(view, [node.index])
        return node

    def _hold(self, name: str, view: View, key: Key | None) -> None:
        storages = self._storages
        if not storages.is_only_read(view.storage):
            self._held[name] = _Held(
                key, storages.native.tensor(view), storages.tensor(view), storages.writers_of(view)
            )


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and bool(((a == b) | ((a != a) & (b != b))).all())
