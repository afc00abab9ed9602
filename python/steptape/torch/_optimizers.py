"""The optimizers of a recording, and which of their steps ends the run's step."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator

from torch.optim import Optimizer

from ..errors import InvalidArgument

Optimizers = Optimizer | Iterable[Optimizer] | None

# A critic may step several times for each step of its generator. Beyond this, the others are taken to be idle.
_MOST_REPEATS = 10
_NUMBERS = (float, int)


class OptimizerList:
    """Those that the user named. The last one ends the step."""

    def __init__(self, given: Optimizers) -> None:
        items = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
        if not all(isinstance(item, Optimizer) for item in items):
            raise InvalidArgument(
                f"the optimizer is a {type(given).__name__}, and must be a torch.optim.Optimizer or a list of them"
            )
        self.items = [_unwrapped(item) for item in items]

    def number_of(self, optimizer_id: int) -> int | None:
        ids = [*map(id, self.items)]
        return ids.index(optimizer_id) if optimizer_id in ids else None

    def completes(self, number: int, earlier: list[int]) -> bool:
        """Whether this optimizer's step ends a step in which the `earlier` ones have stepped."""
        return number == len(self.items) - 1


class FoundOptimizers(OptimizerList):
    """Optimizers whose order is not known. A step ends once all that are in use have stepped."""

    def __init__(self, given: Iterable[Optimizer] = ()) -> None:
        super().__init__(given)
        self._in_use = set(map(id, self.items))
        self._any_stepped = False

    def add(self, optimizer: Optimizer) -> None:
        """It is taken to replace those that have stepped or have any of its parameters, until they step again."""
        if self.number_of(id(optimizer)) is not None:
            return
        parameters = _parameter_ids(optimizer)
        beside = set() if self._any_stepped else {id(o) for o in self.items if parameters.isdisjoint(_parameter_ids(o))}
        self._in_use = (self._in_use & beside) | {id(optimizer)}
        self._any_stepped = False
        self.items.append(optimizer)

    def completes(self, number: int, earlier: list[int]) -> bool:
        stepped = {id(self.items[n]) for n in (*earlier, number)}
        self._any_stepped = True
        self._in_use = stepped if earlier.count(number) >= _MOST_REPEATS else self._in_use | stepped
        return self._in_use <= stepped

    @contextlib.contextmanager
    def held_weakly(self) -> Iterator[None]:
        """The optimizers that are freed inside the block are forgotten."""
        references = [weakref.ref(item) for item in self.items]
        self.items.clear()
        try:
            yield
        finally:
            self.items += filter(None, (reference() for reference in references))
            self._in_use &= set(map(id, self.items))


@functools.cache  # The probe holds on to the text.
def optimizer_name(number: int) -> str:
    return f"optimizer{number or ''}"


def describe_settings(optimizer: Optimizer) -> str:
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


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand out wrappers, whose own `step` runs no hooks."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return _unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
