"""Ends steps where DeepSpeed counts one. Its optimizer may step several times in one, or not at all."""

from collections.abc import Callable
from typing import Any

from ..._write.recorder import BaseRecorder
from .. import _compat, _hooks
from .._model import zero
from .._trainers.position import is_in_lightning
from .guard import Guard
from .numbers import numbered
from .open_steps import OpenSteps
from .updates import Updates


def _scale_of(engine: Any) -> float:
    return float(getattr(engine.optimizer, "loss_scale", 1.0)) if engine.fp16_enabled() else 1.0


class EngineSteps:
    def __init__(
        self, engines: zero.Engines, steps: OpenSteps, updates: Updates, recorder: BaseRecorder, guard: Guard
    ) -> None:
        self._engines = engines
        self._steps = steps
        self._updates = updates
        self._recorder = recorder
        self._guard = guard
        self._undo: Callable[[], None] | None = None

    def refresh(self) -> None:
        if self._undo is None and self._engines.all():
            self._updates.have_a_maker = True
            self._undo = _hooks.wrap(zero.engine_class(), "step", self._step)
        self._updates.stepped_by_trainer = set(self._engines.all())

    def detach(self) -> None:
        if self._undo:
            self._undo()

    def loss_scale(self) -> float:
        """What a backward pass's number has been multiplied by."""
        if self._undo is None or (engine := next(iter(self._engines.all().values()), None)) is None:
            return 1.0
        # Lightning divides the loss by the number of batches, and the engine then does that again.
        return _scale_of(engine) / (int(engine.gradient_accumulation_steps()) if is_in_lightning() else 1)

    def _step(self, step: Callable[..., object], engine: Any, /, *args: object, **kwargs: object) -> object:
        number = next((number for number, known in self._engines.all().items() if known is engine), None)
        if number is None:
            return step(engine, *args, **kwargs)
        counted, scale = engine.global_steps, _scale_of(engine)
        result = step(engine, *args, **kwargs)
        if engine.global_steps != counted:
            self._after_step(engine, number, scale)
        return result

    @_compat.uncompiled
    def _after_step(self, engine: Any, number: int, scale: float) -> None:
        self._guard.run(self._end_step, engine, number, scale)

    def _end_step(self, engine: Any, number: int, scale: float) -> None:
        if (step := self._steps.track().step) is None:
            return
        self._updates.note_stepped(number, by_trainer=True)
        if (norm := engine.get_global_grad_norm()) is not None:
            step.numbers[numbered("grad_norm", number)] = norm
        if engine.fp16_enabled():
            self._recorder.log("scaler.scale", scale)
            self._recorder.log("scaler.skipped", float(not engine.was_step_applied()))
