"""The optimizers of a recording, and which of their steps ends the run's step."""

import functools
from collections.abc import Iterable

from torch.optim import Optimizer

from ..errors import InvalidArgument

Optimizers = Optimizer | Iterable[Optimizer] | None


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
        return next((number for number, item in enumerate(self.items) if id(item) == optimizer_id), None)

    def completes(self, number: int, earlier: set[int]) -> bool:
        """Whether this optimizer's step ends a step in which the `earlier` ones have stepped."""
        return number == len(self.items) - 1


class FoundOptimizers(OptimizerList):
    """Those that a script turned out to make. A step ends once all that are in use have stepped, in any order."""

    def __init__(self) -> None:
        super().__init__(None)
        self._in_use: set[int] = set()

    def add(self, optimizer: Optimizer) -> None:
        """It is taken to replace those that have any of its parameters, until they step again."""
        if self.number_of(id(optimizer)) is None:
            parameters = _parameter_ids(optimizer)
            self._in_use = {n for n in self._in_use if parameters.isdisjoint(_parameter_ids(self.items[n]))}
            self._in_use.add(len(self.items))
            self.items.append(optimizer)

    def completes(self, number: int, earlier: set[int]) -> bool:
        if number in earlier:  # The loop has come round, so the others are idle.
            self._in_use = set(earlier)
        self._in_use.add(number)
        return self._in_use <= earlier | {number}


@functools.cache  # The probe holds on to the text.
def optimizer_name(number: int) -> str:
    return f"optimizer{number or ''}"


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Accelerate and Lightning hand out wrappers, whose own `step` runs no hooks."""
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return _unwrapped(inner) if isinstance(inner, Optimizer) else optimizer


def _parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
