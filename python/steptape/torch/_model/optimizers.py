"""The optimizers of a recording, and which of their steps ends the run's step."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch.optim import Optimizer

from ...errors import InvalidArgument
from .. import _compat


class OptimizerWrapper(Protocol):
    optimizer: Any


Optimizers = Optimizer | OptimizerWrapper | Iterable[Optimizer | OptimizerWrapper] | None

# A critic may step several times for each step of its generator. Beyond this, the others are taken to be idle.
_MOST_REPEATS = 10
_NUMBERS = (float, int)


class KnownOptimizer:
    """Keeps an optimizer's groups and state, and not the optimizer, so that it is seen when the script drops that."""

    def __init__(self, optimizer: Optimizer, on_dropped: Callable[[], None] | None = None) -> None:
        self.kind = type(optimizer).__name__
        self.id: int | None = id(optimizer)  # None once it is dropped, because another object may take its place.
        self._attributes = vars(optimizer)
        self._on_dropped = on_dropped
        self.reference = weakref.ref(optimizer, self._drop if on_dropped else None)
        self._held = None if on_dropped else optimizer
        # Lookahead, SAM and ZeroRedundancyOptimizer each hold another optimizer. The two count as one.
        self.inner = [value for value in self._attributes.values() if isinstance(value, Optimizer)]

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        optimizer = self.reference()
        return self._attributes.get("param_groups", []) if optimizer is None else optimizer.param_groups

    @property
    def state(self) -> Any:
        optimizer = self.reference()
        own = self._attributes.get("state", {}) if optimizer is None else optimizer.state
        if not self.inner:
            return own
        merged: dict[object, dict[object, object]] = {}
        for states in (*(inner.state for inner in self.inner), own):
            for parameter, state in states.items():
                if isinstance(state, dict):
                    merged.setdefault(parameter, {}).update(state)
        return merged

    def holds(self, optimizer_id: int | None) -> bool:
        return any(id(inner) == optimizer_id for inner in self.inner)

    def parameter_ids(self) -> set[int]:
        return {id(parameter) for group in self.param_groups for parameter in group["params"]}

    def forget(self) -> None:
        self._attributes, self.inner = {}, []

    def _drop(self, _: object) -> None:
        self.id = None
        if self._on_dropped:
            self._on_dropped()


class OptimizerList:
    """Those that the user named. The last one ends the step."""

    def __init__(self, given: Optimizers) -> None:
        items = [*map(innermost, [] if given is None else given if isinstance(given, Iterable) else [given])]
        if not all(isinstance(item, Optimizer) for item in items):
            raise InvalidArgument(
                f"the optimizer is a {type(given).__name__}, and must be a torch.optim.Optimizer, a wrapper of one, "
                "or a list of them"
            )
        self.items = [KnownOptimizer(item) for item in items]

    def number_of(self, optimizer_id: int) -> int | None:
        ids = [item.id for item in self.items]
        if optimizer_id in ids:
            return ids.index(optimizer_id)
        return next((number for number, item in enumerate(self.items) if item.holds(optimizer_id)), None)

    def completes(self, number: int, earlier: list[int]) -> bool:
        """Whether this optimizer's step ends a step in which the `earlier` ones have stepped."""
        return number == len(self.items) - 1

    def release_dropped(self, *, renumber: bool) -> None:
        """Lets go of the optimizers that the script has dropped. With `renumber` they also give up their numbers."""
        for item in self.items:
            if item.id is None:
                item.forget()
        if renumber:
            self.items[:] = [item for item in self.items if item.id is not None]


class FoundOptimizers(OptimizerList):
    """Optimizers whose order is not known. A step ends once all that are in use have stepped."""

    def __init__(self, given: Iterable[Optimizer] = ()) -> None:
        super().__init__(given)
        self._in_use = set(self.items)
        self._any_stepped = False

    def add(self, optimizer: Optimizer, on_dropped: Callable[[], None]) -> None:
        """It is taken to replace those that have stepped or have any of its parameters, until they step again."""
        if self.number_of(id(optimizer)) is not None:
            return
        known = KnownOptimizer(optimizer, on_dropped)
        if wrapped := [item for item in self.items if known.holds(item.id)]:
            self.items[self.items.index(wrapped[0])] = known
            self._in_use = self._in_use.difference(wrapped) | {known}
            return
        parameters = known.parameter_ids()
        beside = set() if self._any_stepped else {o for o in self.items if parameters.isdisjoint(o.parameter_ids())}
        self._in_use = (self._in_use & beside) | {known}
        self._any_stepped = False
        self.items.append(known)

    def completes(self, number: int, earlier: list[int]) -> bool:
        stepped = {self.items[n] for n in (*earlier, number)}
        self._any_stepped = True
        self._in_use = stepped if earlier.count(number) >= _MOST_REPEATS else self._in_use | stepped
        self._in_use = {item for item in self._in_use if item.id is not None}
        return self._in_use <= stepped


@functools.cache  # The probe holds on to the text.
def optimizer_name(number: int) -> str:
    return f"optimizer{number or ''}"


def describe_update(number: int, optimizer: KnownOptimizer | None) -> tuple[str, str, str]:
    """The name, type and arguments of its entry."""
    if optimizer is None:
        return "optimizer", "update by hand", ""
    return optimizer_name(number), optimizer.kind, describe_settings(optimizer)


def describe_settings(optimizer: KnownOptimizer) -> str:
    """Like "lr=0.001, eps=1e-08". Groups that differ in a setting give it as "lr=0.1|0.01". Tensors are left out."""
    settings = [
        (key, value)
        for group in optimizer.param_groups
        for key, value in group.items()
        if isinstance(value, _NUMBERS) or (type(value) is tuple and type(value and value[0]) is float)
    ]
    return _described(tuple(settings))


@functools.lru_cache(maxsize=16)  # It runs in every step, and formatting floats is slow.
def _described(settings: tuple[tuple[str, object], ...]) -> str:
    texts: dict[str, dict[str, None]] = {}
    for key, value in settings:
        texts.setdefault(key, {})[str(value)] = None
    return ", ".join(f"{key}={'|'.join(values)}" for key, values in texts.items() if [*values] != ["False"])


def innermost(optimizer: Any) -> Any:
    """Accelerate, Lightning, DeepSpeed and Megatron hand out wrappers, whose own `step` runs no hooks."""
    inner = _compat.optimizer_inside(optimizer)
    found = optimizer if inner is None or inner is optimizer else innermost(inner)
    return found if isinstance(found, Optimizer) else optimizer
