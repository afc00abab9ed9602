"""Decides which steps get a recipe, and what of their state they keep."""

from __future__ import annotations

import torch

from ... import _arguments, _native
from ..._kinds import Keep
from ..._write.recorder import RecorderStats
from ..._write.settings import TorchOptions
from .. import _numerics
from .._model.names import ModelNames
from .._model.optimizers import KnownOptimizer
from .._model.parts import local_of

SNAPSHOT_EVERY = 50
_REST = 10  # Steps between a snapshot and one that mends a loss.


class RerunPolicy:
    def __init__(self, options: TorchOptions, names: ModelNames, optimizers: list[KnownOptimizer]) -> None:
        wanted = options["rerunnable"]
        armed = wanted == "trigger"
        self._steps = _native.StepSet("all" if wanted is True or armed else _arguments.steps_text(wanted))
        self._every = options.get("snapshot_every", 0 if armed else SNAPSHOT_EVERY)
        size = _snapshot_bytes(names, optimizers)
        budget = _arguments.byte_size("budget", options.get("budget", _native.RecorderOptions().budget_bytes))
        # What the budget must hold two of. Without snapshots of its own, a trigger takes one only if that is so.
        self.snapshot_bytes = size if self._every or armed or 2 * size <= budget else 0
        # A trigger fires after the forward pass has updated them.
        self._buffers = Keep.SMALL if self.snapshot_bytes and (armed or options.get("trigger")) else Keep.CHANGED
        self._last_step: int | None = None
        self._last_snapshot: int | None = None
        self._triggers_served = self._losses = 0

    @staticmethod
    def of(options: TorchOptions, names: ModelNames, optimizers: list[KnownOptimizer]) -> RerunPolicy | None:
        if options.get("rerunnable", False) is False or not options.get("enabled", True):
            return None
        return RerunPolicy(options, names, optimizers)

    def begin_step(
        self, number: int, stats: RecorderStats, *, just_recorded: bool
    ) -> tuple[int, int, bool, str] | None:
        """The fields of the probe's StateRequest, or None if the step is not to be rerunnable."""
        if not self._steps.contains(number):
            return None
        follows, self._last_step = self._last_step == number - 1, number
        due = not follows or number % (self._every or SNAPSHOT_EVERY) == 0
        missed_trigger, self._triggers_served = stats.triggers > self._triggers_served, stats.triggers
        # A loss breaks the chain. A snapshot mends it, but may be what a slow disk cannot take.
        losses = stats.values_dropped + stats.summaries_dropped + stats.steps_dropped
        mends = self._last_snapshot is not None and losses > self._losses and number >= self._last_snapshot + _REST
        if (due and self._every) or (missed_trigger and self.snapshot_bytes) or mends:
            self._last_snapshot, self._losses = number, losses
            trained, buffers = Keep.ALL, Keep.ALL
        else:  # A checkpoint lacks the buffers that are not persistent.
            trained, buffers = Keep.CHANGED if follows else Keep.NONE, Keep.ALL if due else self._buffers
        settings = "\n".join(f"{key}={value}" for key, value in _numerics.settings().items())
        return trained, buffers, just_recorded and follows, settings

    def serves(self, triggers: int) -> bool:
        """Whether the triggers that have fired in this step get a snapshot in it."""
        self._triggers_served = triggers
        if self.snapshot_bytes:
            self._last_snapshot = self._last_step
        return self.snapshot_bytes > 0


def _snapshot_bytes(names: ModelNames, optimizers: list[KnownOptimizer]) -> int:
    """An optimizer that has not stepped yet is expected to be like Adam, unless it is one of torch's leaner ones."""
    total = names.held_bytes()
    for optimizer in optimizers:
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        total += sum(_size(value) for state in states for value in state.values() if isinstance(value, torch.Tensor))
        for group in optimizer.param_groups:
            fresh = sum(_size(p) for p in group["params"] if p.requires_grad and p not in optimizer.state)
            momentum = 1 if group.get("momentum") else 0
            copies = {"SGD": momentum, "RMSprop": 1 + momentum, "Adagrad": 1, "Muon": 1, "Adafactor": 0}
            total += fresh * copies.get(optimizer.kind, 2)
    return total


def _size(tensor: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(tensor) else local_of(tensor).tensor.numel() * tensor.itemsize
