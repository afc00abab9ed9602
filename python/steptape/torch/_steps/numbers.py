"""Logs the numbers that people follow: each optimizer's loss and rate. The recorder adds the norm of its gradients."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ..._write.recorder import BaseRecorder
from .._hidden import hidden
from .._model.changes import Gradients, sample_of
from .._model.names import ModelNames
from .._model.optimizers import KnownOptimizer
from .tracks import Step


@dataclass
class _Loss:
    """The sum over the backward passes that have reached the same optimizers."""

    total: float | torch.Tensor
    batches: int = 1


def numbered(stem: str, optimizer: int) -> str:
    return f"{stem}{optimizer if optimizer > 0 else ''}"


class Numbers:
    def __init__(self, recorder: BaseRecorder, names: ModelNames, optimizers: list[KnownOptimizer]) -> None:
        self.logged_by_user: set[str] = set()
        self._recorder = recorder
        self._names = names
        self._optimizers = optimizers
        self._losses: dict[frozenset[int], _Loss] = {}
        self._gradients: dict[int | None, Gradients] = {}  # By the id of each optimizer, if there are several.
        self._has_trained = False

    def add_loss(self, loss: torch.Tensor, scale: float) -> None:
        """Call it inside `hidden`. Once a model has trained, a pass in `eval()` mode is an analysis, and no batch."""
        training = any(root.training for root in self._names.roots())
        self._has_trained |= training
        if self._has_trained and not training:
            return
        value = (float(loss) if loss.is_cpu else loss.reshape(()).float()) / scale
        if (earlier := self._losses.get(reached := self._optimizers_reached())) is None:
            self._losses[reached] = _Loss(value)
            return
        for each in (earlier.total, value) if earlier.batches == 1 else (value,):
            self._recorder._log("batch_loss", each)
        earlier.total, earlier.batches = earlier.total + value, earlier.batches + 1

    def log_loss(self, optimizer: int) -> None:
        """Before its update. With -1, that is by hand."""
        if own := [reached for reached in self._losses if optimizer in reached or not reached or optimizer < 0]:
            with hidden():
                total = sum(self._losses.pop(reached).total for reached in own)
                if (name := numbered("loss", optimizer)) not in self.logged_by_user:
                    self._recorder._log(name, total)

    def note_rate(self, step: Step, optimizer: int) -> None:
        """That of its first group, and those of the groups that differ from it."""
        name, groups = numbered("lr", optimizer), self._optimizers[optimizer].param_groups
        if name in step.numbers or step.handle is None or not groups:
            return
        first = groups[0].get("lr")
        for index, group in enumerate(groups):
            rate = group.get("lr")
            if isinstance(rate, torch.Tensor) and not index:
                with hidden():  # A scheduler writes to it in place.
                    step.numbers[name] = rate.clone()
            elif isinstance(rate, float | int) and (not index or rate != first):
                step.numbers[f"{name}.group{index}" if index else name] = float(rate)

    def close(self, step: Step) -> None:
        """A name that the script logs itself is left to it."""
        while self._losses:
            self.log_loss(min(next(iter(self._losses)), default=0))
        for name, value in step.numbers.items():
            if name not in self.logged_by_user:
                self._recorder._log(name, value)

    def _optimizers_reached(self) -> frozenset[int]:
        """Empty if there is only one, or it cannot be told."""
        if len(self._optimizers) < 2:
            return frozenset()
        known, self._gradients = self._gradients, {}
        for optimizer in self._optimizers:
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            self._gradients[optimizer.id] = known.get(optimizer.id) or Gradients(sample_of(parameters), are_new=True)
        return frozenset(
            n for n, optimizer in enumerate(self._optimizers) if self._gradients[optimizer.id].have_grown()
        )
