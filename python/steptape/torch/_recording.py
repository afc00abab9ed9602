"""Decides where the steps of a PyTorch run begin and end."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._kinds import Kind
from ..recorder import BaseRecorder, OpenStep
from . import _hooks, _levels, _settings
from ._capture import Capture, StepCapture
from ._hooks import Closure
from ._messages import warn_once
from ._module_capture import ModuleCapture
from ._names import ModelNames, Models, NamedModule
from ._op_capture import OpCapture
from ._optimizers import OptimizerList, Optimizers, optimizer_name
from ._settings import TorchOptions
from ._sink import Sink
from ._transfers import hidden

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LOST = "part of a step is not recorded"
_SUSPICIOUSLY_MANY_CALLS = 1025
_HOW_STEPS_END = "A step ends with step() of the optimizer that was passed to record(), or with next_step()"
_EVALUATION_CALLS = 4
# Inference changes no weight, and reading them all could cost as much as the step. On average it reads this much.
_HELD_BYTES_PER_INFERENCE_STEP = 16 << 20

_tags: contextvars.ContextVar[Mapping[str, object] | None] = contextvars.ContextVar("steptape.tags", default=None)


@dataclass
class _Step:
    handle: OpenStep
    capture: StepCapture | None  # None if the step is only counted.
    model_calls: int = 0
    evaluation_calls: int = 0
    stepped: set[int] = field(default_factory=set)  # The numbers of optimizers.
    ending: bool = False  # It closes at the next forward call, so that what is logged until then belongs to it.
    wants_held: bool = True


@dataclass
class _Track:
    """A line of steps: the one of training, or without an optimizer one for each thread."""

    thread: threading.Thread | None = None
    step: _Step | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: list[NamedModule] = []  # The modules that are running, outermost first.
        self.outermost: FrameType | None = None  # The frame that runs the first of them.
        self.step: _Step | None = None  # The one that the outermost belongs to.
        self.capture: StepCapture | None = None  # Its capture, if this call is recorded.
        self.in_graph = False  # Whether a compiled graph stands for the outermost call.
        self.update: FrameType | None = None  # The frame that runs an optimizer's step.
        self.track: _Track | None = None


class Recording(BaseRecorder, _hooks.Listener):
    """A PyTorch run that is being recorded. `record` makes one."""

    def __init__(
        self, path: str | os.PathLike[str], model: Models, optimizers: OptimizerList, options: TorchOptions
    ) -> None:
        self._names = ModelNames(model, optimizers.items)
        self._attached = options.get("enabled", True)
        self.level = _levels.choose(options.get("level"), self._names) if self._attached else "modules"
        super().__init__(path, _levels.recorder_options(options, self.level, optimizers), torch_threads=True)
        self._sink = Sink(self._native, device_summaries=bool(options.get("device_summaries")))
        self._optimizers = optimizers
        self._most_evaluation_calls = options.get("evaluation_calls", _EVALUATION_CALLS)
        self._training = _Track() if optimizers.items else None
        self._tracks: list[_Track] = []
        self._thread = _ThreadState()
        self._process = os.getpid()
        self._paused = False
        self._last_step: int | None = None
        self._held_bytes_due = 0
        if not self._attached:
            return
        self._capture: Capture
        if self.level == "ops":
            temporaries = bool(options.get("optimizer_temporaries"))
            self._capture = OpCapture(self._sink, self._names, optimizer_temporaries=temporaries)
        else:
            self._capture = ModuleCapture(self._sink, self._names, self._before_gradient, self._guarded)
        self._guarded(self._start)
        _hooks.add(self)
        atexit.register(self.close)

    @_hooks.uncompiled
    def log(self, name: str, value: object) -> None:
        """Logs a number, or a tensor, whose values are then kept. One on an accelerator costs no wait."""
        if isinstance(value, torch.Tensor) and self._sink.defers(value):
            self._guarded(self._log_from_device, name, value)
        elif type(value) is torch.Tensor and value.is_cpu and value.dtype is torch.float32 and not value.dim():
            self._guarded(lambda: self._native.log_scalar(name, value.item()))  # The usual case, kept short.
        else:
            super().log(name, value)

    @contextlib.contextmanager
    def tags(self, **tags: object) -> Iterator[None]:
        """Tags the steps that begin inside the block, on its thread or task. One that is ending closes with it."""
        token = _tags.set({**(_tags.get() or {}), **tags})
        try:
            yield
        finally:
            _tags.reset(token)
            self._close_if_ending()

    def next_step(self) -> None:
        """Closes the current step now. The next forward call begins another."""
        self._guarded(self._close_step, self._track())

    def pause(self) -> None:
        """Closes a step that is ending, and then ignores the run until `resume`. Its steps are still counted."""
        self._close_if_ending()
        super().pause()
        self._guarded(self._set_paused, True)

    def resume(self) -> None:
        super().resume()
        self._guarded(self._set_paused, False)

    def flush(self) -> None:
        self._guarded(self._sink.transfers.send, wait=True)
        super().flush()

    def knows(self, module: nn.Module) -> bool:
        return self._names.find(module) is not None

    def in_call(self) -> bool:
        return bool(self._thread.calls)

    def add_models(self, models: list[nn.Module]) -> None:
        """Records these too from now on, each under the name of its class."""
        self._names.add_by_class(models)
        if (step := self._track().step) and step.capture:
            self._guarded(step.capture.follow_members)

    # The next two run for every module, on cold caches, so they make as few calls as they can.

    def before_call(self, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None:
        if not (named := self._names.find(module)):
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

    def after_call(self, module: nn.Module, args: tuple[object, ...], output: object, caller: FrameType) -> None:
        thread = self._thread
        calls = thread.calls
        if not calls or (module is not calls[-1].module and self._names.find(module) is None):
            return
        named = calls.pop()
        if thread.capture:
            raised = output is None and sys.exc_info()[0] is not None
            wrapped = calls and calls[-1].name == named.name  # Its wrapper has the same name, and is recorded instead.
            try:
                thread.capture.leave(named, args, output, None if raised or wrapped else caller)
            except Exception as error:
                self._fault(_LOST, error)
        if not calls:
            thread.outermost = None
            self._guarded(self._leave_outermost)

    def before_graph(self, inputs: list[torch.Tensor]) -> None:
        """Where the model's call was compiled away, a graph that takes its parameters stands for it."""
        thread = self._thread
        if not thread.calls and not self._in_update(sys._getframe()) and self._names.has_any_parameter(inputs):
            thread.in_graph = True
            self._guarded(self._enter_outermost, evaluating=not torch.is_grad_enabled())

    def after_graph(self) -> None:
        if self._thread.in_graph:
            self._thread.in_graph = False
            self._guarded(self._leave_outermost)

    def backward_begins(self) -> None:
        self._guarded(self._join_backward)

    def before_update(self, optimizer: Optimizer, closure: Closure | None, caller: FrameType) -> Closure | None:
        number = self._optimizers.number_of(id(optimizer))
        if number is None or self._in_update(caller.f_back):  # A subclass's step may call that of its base.
            return None
        self._thread.update = caller
        self._guarded(self._enter_update, number, has_closure=closure is not None)
        if closure is None:
            return None

        def recorded_closure() -> object:
            """It runs the forward and backward passes, which are not the optimizer's."""
            self._thread.update = None
            self._guarded(self._leave_optimizer, listen=True)
            try:
                return closure()
            finally:
                self._thread.update = caller
                self._guarded(self._enter_optimizer, number)

        return recorded_closure

    def after_update(self, optimizer: Optimizer, caller: FrameType) -> None:
        if self._thread.update is caller:
            self._thread.update = None
            self._guarded(self._leave_optimizer, listen=False)
            self._guarded(self._note_stepped, self._optimizers.number_of(id(optimizer)))

    def scaler_updates(self, scaler: Any) -> None:
        self._guarded(self._note_scaler, scaler)

    def _start(self) -> None:
        self._capture.initial_state()
        self._sink.transfers.send(wait=True)  # The initial state closes when the first step begins.
        self._capture.leave_steps()
        self._update_watch()

    def _enter_model(self, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None:
        self._enter_outermost(evaluating=not module.training and not torch.is_grad_enabled())
        if self._thread.capture and not _hooks.in_backward():
            self._thread.capture.inputs(args, _hooks.keyword_arguments(caller))

    def _enter_outermost(self, *, evaluating: bool) -> None:
        thread, track = self._thread, self._track()
        thread.step = thread.capture = None
        if _hooks.in_backward():  # Checkpointing runs the forward pass again, inside the backward pass.
            thread.capture = track.step.capture if track.step else None
            return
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

    def _step_to_evaluate_in(self, track: _Track) -> _Step | None:
        """The first calls of an evaluation are recorded in the step before it."""
        if (step := track.step) and step.evaluation_calls < self._most_evaluation_calls:
            step.evaluation_calls += 1
            return step
        self._close_step(track)
        return None

    def _step_to_call_in(self, track: _Track) -> _Step:
        if track.step is not None and track.step.ending:
            self._close_step(track)
        step = track.step or self._open_step(track)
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
                self._held_bytes_due = self._names.held_bytes()
                capture.held_tensors()

    def _before_gradient(self) -> bool:
        step = self._ensure_training_step() if self._training else self._track().step
        return bool(step and step.capture and not self._paused)

    def _join_backward(self) -> None:
        step = self._ensure_training_step()
        if step and step.capture and not self._paused:
            step.capture.join()
            step.capture.listen(True)

    def _ensure_training_step(self, optimizer: int | None = None) -> _Step | None:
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
            step.capture.enter_optimizer(optimizer_name(number), type(self._optimizers.items[number]).__name__)

    def _leave_optimizer(self, *, listen: bool) -> None:
        if (step := self._track().step) and step.capture:
            step.capture.leave_optimizer()
            if listen:
                step.capture.listen(not self._paused)

    def _note_stepped(self, number: int) -> None:
        if (step := self._track().step) is None:
            return
        step.ending |= self._optimizers.completes(number, step.stepped)
        step.stepped.add(number)
        if step.capture:
            step.capture.listen(not step.ending and not self._paused)
        self._update_watch()

    def _note_scaler(self, scaler: Any) -> None:
        states = getattr(scaler, "_per_optimizer_states", {})
        numbers = [number for number in map(self._optimizers.number_of, states) if number is not None]
        if not numbers or (step := self._track().step or self._ensure_training_step()) is None:
            return
        for number in set(numbers) - step.stepped:
            self._note_stepped(number)
        if step.capture:
            with hidden():
                flags = [flag for state in states.values() for flag in state["found_inf_per_device"].values()]
                skipped = sum(flag.to(scaler._scale.device, non_blocking=True) for flag in flags) > 0
                self.log("scaler.scale", scaler._scale)
                self.log("scaler.skipped", skipped)

    def _log_from_device(self, name: str, value: torch.Tensor) -> None:
        step = self._track().step
        if self._paused or (step is not None and step.capture is None):
            return
        if value.numel() != 1 or value.is_complex():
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

    def _open_step(self, track: _Track) -> _Step:
        if track is not self._training:
            self._close_steps_of_ended_threads()
        handle = self._begin_step(tags=_tags.get())
        step = track.step = _Step(handle, None)
        if handle.recorded:
            step.capture = self._capture.begin_step()
        self._update_watch()
        return step

    def _close_steps_of_ended_threads(self) -> None:
        for track in self._all_tracks():
            if track.thread is not None and not track.thread.is_alive():
                with contextlib.suppress(ValueError):  # Another thread saw it first.
                    self._tracks.remove(track)
                    self._close_step(track)

    def _close_if_ending(self) -> None:
        if (step := self._track().step) and step.ending:
            self.next_step()

    def _close_step(self, track: _Track, *, interrupted: bool = False) -> None:
        with track.lock:
            step, track.step = track.step, None
            if step is None:
                return
            self._last_step = step.handle.number if step.capture else None
            try:
                if step.capture:
                    # The recorder would take another thread's tensors for those of the newest step.
                    mine = track.thread is None or track is self._thread.track or len(self._open_steps) == 1
                    step.capture.end(with_held=step.wants_held and mine and not self._paused)
            finally:
                self._sink.transfers.send(lambda: step.handle.end(interrupted=interrupted and not step.ending))
        self._update_watch()

    def _track(self) -> _Track:
        if track := self._training or self._thread.track:
            return track
        track = self._thread.track = _Track(threading.current_thread())
        self._tracks.append(track)
        return track

    def _all_tracks(self) -> list[_Track]:
        return [self._training] if self._training else list(self._tracks)

    def _guarded(self, action: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        if not self._attached or os.getpid() != self._process:
            return
        try:
            action(*args, **kwargs)
        except Exception as error:
            self._fault(_LOST, error)

    def _close(self, *, interrupted: bool) -> None:
        _hooks.remove(self)
        atexit.unregister(self.close)
        with contextlib.ExitStack() as last_first:
            last_first.callback(super()._close, interrupted=interrupted)
            last_first.callback(setattr, self, "_attached", False)
            last_first.callback(self._guarded, lambda: self._capture.close())
            last_first.callback(self._guarded, self._sink.transfers.send, wait=True)
            for track in self._all_tracks():
                last_first.callback(self._guarded, self._close_step, track, interrupted=interrupted)


def record(
    path: str | os.PathLike[str], model: Models, optimizer: Optimizers = None, **options: Unpack[TorchOptions]
) -> Recording:
    """Records `model` into the trace at `path` until the result is closed, which a `with` block does.

    `model` may be a dict of models, whose keys prefix their names. A step ends with `optimizer.step()`, or with that of
    the last in a list. Without an optimizer, each outermost call of the model is a step.
    """
    return Recording(path, model, OptimizerList(optimizer), _settings.resolve(options)[0])
