"""Follows optimizers and gradient scalers, whose updates end a run's steps."""

from types import FrameType

import torch
from torch.optim import Optimizer

from ..._kinds import Watch
from ..._write.recorder import BaseRecorder
from .. import _compat, _hooks
from .._capture.protocol import StepCapture
from .._distributed.distribution import Distribution
from .._hidden import hidden
from .._hooks import Closure
from .._model.optimizers import OptimizerList, optimizer_name
from .guard import Guard
from .open_steps import OpenSteps
from .tracks import Step, Track


class Updates:
    def __init__(
        self,
        recorder: BaseRecorder,
        steps: OpenSteps,
        optimizers: OptimizerList,
        distribution: Distribution,
        guard: Guard,
        *,
        waits_for_triggers: bool,
    ) -> None:
        self._recorder = recorder
        self._native = recorder._native
        self._steps = steps
        self._thread = steps.thread
        self._optimizers = optimizers
        self._distribution = distribution
        self._guard = guard
        self.have_a_maker = False  # Whether a known optimizer has stepped, or a trainer makes them.
        self.stepped_by_trainer: set[int] = set()  # Their steps count once the trainer says so.
        self._waits_for_triggers = waits_for_triggers

    def may_be_by_hand(self) -> bool:
        """A wrapper such as SAM writes to the parameters itself before its inner optimizer first steps."""
        return not self.have_a_maker and not any(optimizer.inner for optimizer in self._optimizers.items)

    def is_running(self, frame: FrameType | None) -> bool:
        return self._thread.update is not None and _hooks.is_inside(frame, self._thread.update)

    def before(self, optimizer: Optimizer, closure: Closure | None, caller: FrameType) -> Closure | None:
        """Returns the closure to use instead."""
        number = self._optimizers.number_of(id(optimizer))
        if number is None or self.is_running(caller.f_back):  # A subclass's step may call that of its base.
            return None
        self._thread.update = caller
        self._guard.run(self._enter_update, number, closure is not None)
        if closure is None:
            self._deliver_triggers()
            return None

        def recorded_closure() -> object:
            """It runs the forward and backward passes, which are not the optimizer's."""
            self._thread.update = None
            self._guard.run(self._leave_optimizer, True)
            try:
                loss = closure()
            finally:
                self._thread.update = caller
                self._guard.run(self._enter_optimizer, number)
            self._deliver_triggers()
            return loss

        return recorded_closure

    def after(self, optimizer: Optimizer, caller: FrameType) -> None:
        if self._thread.update is caller:
            self._thread.update = None
            self._guard.run(self._leave_optimizer, False)
            self._guard.run(self.note_stepped, self._optimizers.number_of(id(optimizer)))

    def prepare(self, step: Step) -> None:
        """Before a step's first update, its triggers fire and get the weights. This is the step's one wait."""
        if step.stepped or step.handle is None or step.capture is None:
            return
        if self._waits_for_triggers:
            self._native.await_devices()
        if self._native.wants_parameters_before:
            step.capture.keep_for_trigger()

    def deliver_earlier_triggers(self, *, update_is_captured: bool = False) -> None:
        """As a model is called. Those of the step at hand wait for its optimizer, where a step usually has its wait."""
        step = self._thread.step
        if step and step.handle is None:  # A graph is being captured.
            return
        if self._waits_for_triggers and self._recorder._callback and (update_is_captured or not self._steps.training):
            self._guard.run(self._native.await_devices)
        self._guard.deliver_triggers(step.number if step and not self._steps.track().tracker.updated else None)

    def record_by_hand(self, step: Step) -> None:
        self._steps.numbers.log_loss(-1)
        if capture := self._steps.capture_of(step):
            self._record_update(step, capture, -1)

    def record_carried_gradients(self) -> None:
        if capture := self._steps.capture_of(self._steps.of_backward()):
            capture.carried_gradients()

    def record_reduced_gradients(self) -> None:
        step = self._steps.of_backward()
        if step and (capture := self._steps.capture_of(step)):
            step.has_reduced_gradients = True
            self._steps.thinning.settle(step, keeps_loose_ops=True)
            capture.join()
            capture.reduced_gradients()

    def note_stepped(self, number: int, *, by_trainer: bool = False) -> None:
        track = self._steps.track()
        if (step := track.step) is None:
            return
        self.have_a_maker = True
        if by_trainer or number not in self.stepped_by_trainer:
            # An engine may make spare optimizers of its own, which the script never steps.
            is_only_engine = by_trainer and len(self.stepped_by_trainer) == 1
            is_last = self._optimizers.completes(number, track.tracker.stepped) or is_only_engine
            track.tracker.update_ends(number, last=is_last)
        step.stepped.append(number)
        self._steps.numbers.log_loss(number)  # Unless the update was skipped, that is done.
        if step.capture:
            self._steps.numbers.note_rate(step, number)
            self._native.end_op(optimizer_name(number), self._optimizers.items[number].kind, "optimizer")
        self._go_on(track, step, Watch.AFTER_TRAINER if by_trainer else Watch.AFTER_OPTIMIZER)

    def note_trainer_step(self) -> None:
        """The trainer says that the step is done, whether or not an optimizer has stepped."""
        track = self._steps.track()
        if (step := track.step) and not track.tracker.updated:
            self._steps.thinning.settle(step, keeps_loose_ops=True)
            track.tracker.update_ends(None)
            self._go_on(track, step, Watch.AFTER_TRAINER)

    def _go_on(self, track: Track, step: Step, how: int) -> None:
        if step.capture:
            if track.tracker.updated and step.handle and not step.has_read_held:
                step.capture.watch(how)
            step.capture.listen(not track.tracker.updated and not self._steps.paused)
        self._steps.update_watch()

    def note_scaler(self, scaler: object) -> None:
        """Logs the scale, and whether the update was skipped. Neither waits for a device."""
        flags_by_optimizer = _compat.overflow_flags_of(scaler)
        numbers = {number for number in map(self._optimizers.number_of, flags_by_optimizer) if number is not None}
        if not numbers or (step := self._steps.track().step or self._steps.of_backward()) is None:
            return
        self._steps.thinning.settle(step, keeps_loose_ops=True)
        for number in sorted(numbers.difference(step.stepped)):
            self.note_stepped(number)
        if step.capture and (scale := _compat.loss_scale_of(scaler)) is not None:
            with hidden():
                flags = [flag.to(scale.device, non_blocking=True) for of in flags_by_optimizer.values() for flag in of]
                self._recorder.log("scaler.scale", scale)
                self._recorder.log("scaler.skipped", sum(flags, torch.zeros_like(scale)) > 0)

    def _enter_update(self, number: int, has_closure: bool) -> None:
        self._steps.of_update(number, has_closure=has_closure)
        if not has_closure:
            self._enter_optimizer(number)

    def _enter_optimizer(self, number: int) -> None:
        step = self._steps.track().step
        self._steps.numbers.log_loss(number)
        if step and (capture := self._steps.capture_of(step)):
            if self._distribution.active:
                if not step.has_reduced_gradients:  # Its model's call was not seen.
                    self.record_reduced_gradients()
                self._distribution.note_update()
            self._record_update(step, capture, number)
            capture.enter_optimizer(optimizer_name(number))
            self._native.begin_op(optimizer_name(number), self._optimizers.items[number].kind, "optimizer", "")

    def _record_update(self, step: Step, capture: StepCapture, number: int) -> None:
        self._steps.thinning.settle(step, keeps_loose_ops=True)
        capture.record_update(number, self._optimizers.items[number] if number >= 0 else None)
        self.prepare(step)

    def _leave_optimizer(self, listen: bool) -> None:
        if (step := self._steps.track().step) and step.capture:
            step.capture.leave_optimizer()
            if listen:
                step.capture.listen(not self._steps.paused)

    def _deliver_triggers(self) -> None:
        """A callback that raises here keeps the update from running."""
        try:
            self._guard.deliver_triggers()
        except BaseException:
            self._thread.update = None
            self._guard.run(self._leave_optimizer, True)
            raise
