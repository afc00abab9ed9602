"""Decides where the steps of a PyTorch run begin and end."""

from __future__ import annotations

import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._kinds import Kind
from .._messages import warn_once
from .._recorder import BaseRecorder
from .._settings import TorchOptions
from . import _hooks
from ._capture import Capture
from ._distribution import Distribution
from ._hidden import hidden
from ._hooks import Closure
from ._levels import Level
from ._module_capture import ModuleCapture
from ._names import ModelNames
from ._op_capture import OpCapture
from ._optimizers import OptimizerList, optimizer_name
from ._parts import is_dtensor
from ._rerunnable import RerunPolicy
from ._sink import Sink
from ._tracks import Step, ThreadState, Track

_LOST = "part of a step is not recorded"
_SUSPICIOUSLY_MANY_CALLS = 1025
_HOW_STEPS_END = "A step ends with step() of the optimizer that was passed to record(), or with next_step()"
_EVALUATION_CALLS = 4
# Inference changes no weight, and reading them all could cost as much as the step. On average it reads this much.
_HELD_BYTES_PER_INFERENCE_STEP = 16 << 20

tags: contextvars.ContextVar[Mapping[str, object] | None] = contextvars.ContextVar("steptape.tags", default=None)


class Stepper(_hooks.Listener):
    """Follows a run for one recording. Its methods keep their faults from the run, unless the recorder is strict."""

    def __init__(
        self,
        recorder: BaseRecorder,
        names: ModelNames,
        optimizers: OptimizerList,
        level: Level,
        options: TorchOptions,
        rerun: RerunPolicy | None,
    ) -> None:
        self.level = level
        self.names = names
        self.optimizers = optimizers
        self._recorder = recorder
        self._distribution = Distribution(names)
        self._sink = Sink(
            recorder._native, self._distribution, force_device_path=bool(options.get("force_device_path"))
        )
        self._most_evaluation_calls = options.get("evaluation_calls", _EVALUATION_CALLS)
        self._trigger_sync = bool(options.get("trigger_sync"))
        self._training = Track() if optimizers.items else None
        self._tracks: list[Track] = []
        self._thread = ThreadState()
        self._process = os.getpid()
        self._attached = True
        self._paused = False
        self._last_step: int | None = None
        self._newest: Step | None = None
        self._called_in_steps: set[int] = set()
        self._held_bytes_due = 0
        self._capture: Capture
        if level == "ops":
            self._capture = OpCapture(
                self._sink, names, rerun, optimizer_temporaries=bool(options.get("optimizer_temporaries"))
            )
        else:
            self._capture = ModuleCapture(self._sink, names, self._before_gradient, self._guarded)
        self._guarded(self._start)
        _hooks.add(self)

    def log_from_device(self, name: str, value: torch.Tensor) -> bool:
        """False if it lies on the host."""
        if deferred := self._sink.defers(value):
            self._guarded(self._log_from_device, name, value)
        return deferred

    def close_step(self) -> None:
        self._guarded(self._close_step, self._track())

    def close_step_if_ending(self) -> bool:
        """Whether the calling thread is then between steps."""
        if (step := self._track().step) and step.ending:
            self.close_step()
        return self._track().step is None

    def set_paused(self, paused: bool) -> None:
        self._guarded(self._set_paused, paused)

    def wait_for_devices(self) -> None:
        self._guarded(self._sink.transfers.send, wait=True)

    def detach(self, *, interrupted: bool) -> None:
        _hooks.remove(self)
        with contextlib.ExitStack() as last_first:
            last_first.callback(setattr, self, "_attached", False)
            last_first.callback(self._guarded, self._capture.close)
            last_first.callback(self.wait_for_devices)
            for track in self._all_tracks():
                last_first.callback(self._guarded, self._close_step, track, interrupted=interrupted)

    def trains(self) -> bool:
        return self._training is not None

    def knows(self, module: nn.Module) -> bool:
        return self.names.find(module) is not None

    def in_call(self) -> bool:
        return bool(self._thread.calls)

    def add_models(self, models: list[nn.Module]) -> None:
        """Records these too from now on, each under the name of its class."""
        self.names.add_by_class(models)
        if (step := self._track().step) and step.capture:
            self._guarded(step.capture.follow_members)

    def release_dropped(self) -> None:
        """Lets go of dropped models and optimizers. A step that is ending gets their weights first."""
        self._guarded(self._release_dropped)

    # The next two run for every module, on cold caches, so they make as few calls as they can.

    def before_call(self, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None:
        if not (named := self.names.find(module)):
            return
        thread = self._thread
        calls = thread.calls
        # Torch calls no hook when Ctrl-C ends a call, and a notebook goes on afterwards.
        if calls and calls[0] is named and not _hooks.is_inside(caller, thread.outermost):
            calls.clear()
        calls.append(named)
        if len(calls) == 1:
            thread.outermost = caller
            self._guarded(self._enter_model, module, args, caller)
        if thread.capture:
            thread.capture.enter(named)
        if len(calls) == 1 and self._recorder._callback:
            self._deliver_earlier_triggers()

    def after_call(self, module: nn.Module, args: tuple[object, ...], output: object) -> None:
        thread = self._thread
        calls = thread.calls
        if not calls or (id(module) != calls[-1].id and self.names.find(module) is None):
            return
        named = calls.pop()
        if thread.capture:
            raised = output is None and sys.exc_info()[0] is not None
            wrapped = calls and calls[-1].name == named.name  # Its wrapper has the same name, and is recorded instead.
            try:
                thread.capture.leave(named, args, output, not (raised or wrapped))
            except Exception as error:
                self._recorder._fault(_LOST, error)
        if not calls:
            thread.outermost = None
            if thread.capture and self._distribution.active and not _hooks.in_backward():
                self._guarded(self._distribution.after_backward_of, output, self._after_backward)
            self._guarded(self._leave_outermost)

    def before_graph(self, inputs: list[torch.Tensor]) -> None:
        """Where the model's call was compiled away, a graph that takes its parameters stands for it."""
        thread = self._thread
        if not thread.calls and not self._in_update(sys._getframe()) and self.names.has_any_parameter(inputs):
            thread.in_graph = True
            self._guarded(self._enter_outermost, evaluating=not torch.is_grad_enabled())
            self._deliver_earlier_triggers()

    def after_graph(self) -> None:
        if self._thread.in_graph:
            self._thread.in_graph = False
            self._guarded(self._leave_outermost)

    def backward_begins(self) -> None:
        self._guarded(self._join_backward)

    def before_update(self, optimizer: Optimizer, closure: Closure | None, caller: FrameType) -> Closure | None:
        number = self.optimizers.number_of(id(optimizer))
        if number is None or self._in_update(caller.f_back):  # A subclass's step may call that of its base.
            return None
        self._thread.update = caller
        self._guarded(self._enter_update, number, has_closure=closure is not None)
        if closure is None:
            self._deliver_before_update()
            return None

        def recorded_closure() -> object:
            """It runs the forward and backward passes, which are not the optimizer's."""
            self._thread.update = None
            self._guarded(self._leave_optimizer, listen=True)
            try:
                loss = closure()
            finally:
                self._thread.update = caller
                self._guarded(self._enter_optimizer, number)
            self._deliver_before_update()
            return loss

        return recorded_closure

    def after_update(self, optimizer: Optimizer, caller: FrameType) -> None:
        if self._thread.update is caller:
            self._thread.update = None
            self._guarded(self._leave_optimizer, listen=False)
            self._guarded(self._note_stepped, self.optimizers.number_of(id(optimizer)))

    def scaler_updates(self, scaler: Any) -> None:
        self._guarded(self._note_scaler, scaler)

    def _release_dropped(self) -> None:
        for track in self._all_tracks():
            with track.lock:
                if track.step and track.step.ending:
                    self._close_step(track)
        open_steps = [step for track in self._all_tracks() if (step := track.step)]
        self.names.release_dropped()
        self.optimizers.release_dropped(renumber=not open_steps)
        self._capture.follow_members()
        for step in open_steps:
            if step.capture:
                step.capture.follow_members()

    def _start(self) -> None:
        self._capture.initial_state()
        self._sink.transfers.send(wait=True)  # The initial state closes when the first step begins.
        self._capture.leave_steps()
        self._update_watch()

    def _enter_model(self, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None:
        evaluating = not module.training and not torch.is_grad_enabled()
        # A teacher or an encoder that the loop calls first looks like an evaluation, and is the start of a step.
        if evaluating and self._training and (self._newest is None or id(module) in self._called_in_steps):
            evaluating = not self.names.is_frozen_helper(module)
        if not evaluating:
            self._called_in_steps.add(id(module))
        self._enter_outermost(evaluating=evaluating)
        if self._distribution.active:
            self._distribution.before_call(module)
        if self._thread.capture and not _hooks.in_backward():
            self._thread.capture.inputs(args, _hooks.keyword_arguments(caller))

    def _enter_outermost(self, *, evaluating: bool) -> None:
        thread = self._thread
        thread.step = thread.capture = None
        if _hooks.in_backward():  # Checkpointing runs the forward pass again, inside the backward pass.
            thread.capture = step.capture if (step := self._step_of_backward()) else None
            return
        track = self._track()
        with track.lock:
            between_steps = track.step is None or track.step.ending
            evaluating = evaluating and between_steps and track is self._training
            thread.step = self._step_to_evaluate_in(track) if evaluating else self._step_to_call_in(track)
        thread.capture = None if thread.step is None or self._paused else thread.step.capture
        if thread.capture:
            thread.capture.join(evaluating=evaluating)
            thread.capture.listen(True)
        else:
            self._capture.leave_steps()

    def _step_to_evaluate_in(self, track: Track) -> Step | None:
        """The first calls of an evaluation are recorded in the step before it."""
        if (step := track.step) and step.evaluation_calls < self._most_evaluation_calls:
            step.evaluation_calls += 1
            if step.wants_held and step.capture and not self._paused:
                step.wants_held = False
                step.capture.held_tensors()
            return step
        self._close_step(track)
        return None

    def _step_to_call_in(self, track: Track) -> Step:
        last = track.step
        just_recorded = last is not None and last.ending and last.wants_held and track is self._training
        if last is not None and last.ending:
            self._close_step(track)
        step = track.step or self._open_step(track, just_recorded=just_recorded)
        step.model_calls += 1
        if step.model_calls == _SUSPICIOUSLY_MANY_CALLS:
            number = step.handle.number
            warn_once(f"step {number} has not ended after {step.model_calls} calls of the model. {_HOW_STEPS_END}")
        return step

    def _leave_outermost(self) -> None:
        step, capture = self._thread.step, self._thread.capture
        self._thread.step = self._thread.capture = None
        if step is None:
            return
        if self._training is not None:
            if step.ending and capture:
                capture.listen(False)
            return
        step.ending = True
        if capture and not torch.is_grad_enabled():  # Otherwise a backward pass and an update by hand may follow.
            capture.listen(False)
            step.wants_held = False
            self._held_bytes_due -= _HELD_BYTES_PER_INFERENCE_STEP
            if self._held_bytes_due <= 0:
                self._held_bytes_due = self.names.held_bytes()
                capture.held_tensors()

    def _before_gradient(self) -> bool:
        step = self._step_of_backward()
        return bool(step and step.capture and not self._paused)

    def _step_of_backward(self) -> Step | None:
        """On an accelerator the backward pass runs on a thread of autograd's, which has no steps of its own."""
        if self._training:
            return self._ensure_training_step()
        own = self._thread.track.step if self._thread.track else None
        return own or next((t.step for t in self._all_tracks() if t.step is self._newest), None)

    @_hooks.uncompiled
    def _after_backward(self) -> None:
        self._guarded(self._record_reduced_gradients)

    def _record_reduced_gradients(self) -> None:
        if (step := self._step_of_backward()) and step.capture and not self._paused:
            step.has_reduced_gradients = True
            step.capture.join()
            step.capture.reduced_gradients()

    def _join_backward(self) -> None:
        step = self._step_of_backward()
        if step and step.capture and not self._paused:
            step.capture.join()
            step.capture.listen(True)

    def _ensure_training_step(self, optimizer: int | None = None) -> Step | None:
        """Where the forward pass cannot be seen, a step begins with its backward pass or its optimizer."""
        if (track := self._training) is None:
            return None
        with track.lock:
            step = track.step
            if step is not None and step.ending and (not step.model_calls or optimizer in step.stepped):
                self._close_step(track)
            return track.step or self._open_step(track)

    def _in_update(self, frame: FrameType | None) -> bool:
        return self._thread.update is not None and _hooks.is_inside(frame, self._thread.update)

    def _enter_update(self, number: int, *, has_closure: bool) -> None:
        if has_closure and (step := self._track().step) and step.ending:
            self._close_step(self._track())
        self._ensure_training_step(number)
        if not has_closure:
            self._enter_optimizer(number)

    def _enter_optimizer(self, number: int) -> None:
        if (step := self._track().step) and step.capture and not self._paused:
            if self._distribution.active and not step.has_reduced_gradients:  # Its model's call was not seen.
                self._record_reduced_gradients()
            name, kind = self._optimizer_op(number)
            step.capture.enter_optimizer(name, self.optimizers.items[number])
            if self._trigger_sync and not step.stepped:
                self._sink.transfers.send(wait=True)
            if self._sink.native.wants_parameters_before and not step.stepped:
                step.capture.keep_for_trigger()
            self._sink.native.begin_op(name, kind, "optimizer", "")

    def _deliver_earlier_triggers(self) -> None:
        """Those of the step at hand wait for its optimizer."""
        step = self._thread.step
        self._deliver_triggers(step.handle.number if step and not step.ending else None)

    def _deliver_triggers(self, before_step: int | None = None) -> None:
        if self._recorder._callback and self._attached and os.getpid() == self._process and not _hooks.in_backward():
            self._recorder._deliver_triggers(before_step)

    def _deliver_before_update(self) -> None:
        """A callback that raises here keeps the update from running."""
        try:
            self._deliver_triggers()
        except BaseException:
            self._thread.update = None
            self._guarded(self._leave_optimizer, listen=True)
            raise

    def _leave_optimizer(self, *, listen: bool) -> None:
        if (step := self._track().step) and step.capture:
            step.capture.leave_optimizer()
            if listen:
                step.capture.listen(not self._paused)

    def _note_stepped(self, number: int) -> None:
        if (step := self._track().step) is None:
            return
        step.ending |= self.optimizers.completes(number, step.stepped)
        step.stepped.append(number)
        if step.capture:
            step.capture.listen(not step.ending and not self._paused)
            self._sink.native.end_op(*self._optimizer_op(number), "optimizer")
        self._update_watch()

    def _optimizer_op(self, number: int) -> tuple[str, str]:
        return optimizer_name(number), self.optimizers.items[number].kind

    def _note_scaler(self, scaler: Any) -> None:
        states = getattr(scaler, "_per_optimizer_states", {})
        numbers = [number for number in map(self.optimizers.number_of, states) if number is not None]
        if not numbers or (step := self._track().step or self._ensure_training_step()) is None:
            return
        for number in sorted(set(numbers).difference(step.stepped)):
            self._note_stepped(number)
        if step.capture:
            with hidden():
                flags = [flag for state in states.values() for flag in state["found_inf_per_device"].values()]
                skipped = sum(flag.to(scaler._scale.device, non_blocking=True) for flag in flags) > 0
                self._recorder.log("scaler.scale", scaler._scale)
                self._recorder.log("scaler.skipped", skipped)

    def _log_from_device(self, name: str, value: torch.Tensor) -> None:
        step = self._track().step
        if self._paused or (step is not None and step.capture is None):
            return
        if value.numel() != 1 or value.is_complex() or is_dtensor(value):
            self._sink.record(name, [value], Kind.LOGGED)
        elif (number := step.handle.number if step else self._last_step) is not None:
            self._sink.transfers.log(name, value, number)

    def _set_paused(self, paused: bool) -> None:
        self._paused = paused
        for track in self._all_tracks():
            if (step := track.step) and step.capture:
                step.capture.listen(not paused and not step.ending)
        self._update_watch()

    def _update_watch(self) -> None:
        step = self._training and self._training.step
        between_steps = self._training is not None and (not step or step.ending)
        self._capture.watch(between_steps and not self._paused)

    def _open_step(self, track: Track, *, just_recorded: bool = False) -> Step:
        if track is not self._training:
            self._close_steps_of_ended_threads()
        self._distribution.refresh()
        handle = self._recorder._begin_step(tags=tags.get())
        step = self._newest = track.step = Step(handle, None)
        if handle.recorded:
            step.capture = self._capture.begin_step(handle.number, just_recorded=just_recorded)
        self._update_watch()
        return step

    def _close_steps_of_ended_threads(self) -> None:
        for track in self._all_tracks():
            if track.thread is not None and not track.thread.is_alive():
                with contextlib.suppress(ValueError):  # Another thread saw it first.
                    self._tracks.remove(track)
                    self._close_step(track)

    def _close_step(self, track: Track, *, interrupted: bool = False) -> None:
        with track.lock:
            step, track.step = track.step, None
            if step is None:
                return
            self._last_step = step.handle.number if step.capture else None
            try:
                if step.capture:
                    # The recorder would take another thread's tensors for those of the newest step.
                    mine = track.thread is None or track is self._thread.track or len(self._recorder._open_steps) == 1
                    step.capture.end(with_held=step.wants_held and mine and not self._paused)
            finally:
                step.capture = None
                self._sink.transfers.send(lambda: step.handle.end(interrupted=interrupted and not step.ending))
        self._update_watch()

    def _track(self) -> Track:
        if track := self._training or self._thread.track:
            return track
        track = self._thread.track = Track(threading.current_thread())
        self._tracks.append(track)
        return track

    def _all_tracks(self) -> list[Track]:
        return [self._training] if self._training else list(self._tracks)

    def _guarded(self, action: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        if not self._attached or os.getpid() != self._process:
            return
        try:
            action(*args, **kwargs)
        except Exception as error:
            self._recorder._fault(_LOST, error)
