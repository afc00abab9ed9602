"""Follows a PyTorch run for one recording. It hands each call of a hook to the part that acts on it."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType

import torch
from torch import nn
from torch.optim import Optimizer

from ..._write.recorder import BaseRecorder
from ..._write.settings import TorchOptions
from .. import _compat, _hooks
from .._capture.fallback import FallbackCapture
from .._capture.levels import Choice
from .._capture.probe_capture import ProbeCapture
from .._capture.protocol import Capture
from .._capture.rerunnable import RerunPolicy
from .._capture.sink import Sink
from .._compiled.calls import Caller
from .._distributed.distribution import Distribution
from .._hooks import Closure
from .._model.members import Members
from .._model.names import ModelNames, NamedModule
from .._model.optimizers import OptimizerList
from .cuda_graphs import CudaGraphs
from .engine_steps import EngineSteps
from .guard import Guard
from .heap import HeapCare
from .memory_watch import MemoryWatch
from .numbers import Numbers
from .open_steps import OpenSteps
from .passes import Passes
from .thinning import Thinning
from .updates import Updates

_EVALUATION_CALLS = 4


class RunFollower(_hooks.Listener):
    """Its methods keep their faults from the run, unless the recorder is strict."""

    def __init__(
        self,
        recorder: BaseRecorder,
        sink: Sink,
        names: ModelNames,
        optimizers: OptimizerList,
        choice: Choice,
        options: TorchOptions,
        rerun: RerunPolicy | None,
        *,
        first_number: Callable[[], int | None],
        finds_losses: bool,
    ) -> None:
        self.level, self.uses_probe = choice
        self.names = names
        self._optimizers = optimizers
        self._recorder = recorder
        self._sink = sink
        distribution = self._distribution = Distribution(names)
        self._members = Members(names, optimizers.items, distribution)
        self.numbers = Numbers(recorder, names, optimizers.items)
        self.finds_losses = finds_losses
        guard = self._guard = Guard(recorder)
        temporaries = bool(options.get("optimizer_temporaries"))
        capture: Capture = (
            ProbeCapture(
                sink,
                self._members,
                distribution,
                rerun,
                Caller(self._running_module, guard.report),
                records_ops=self.level == "ops",
                optimizer_temporaries=temporaries,
            )
            if self.uses_probe
            else self._fallback()
        )
        steps = self._steps = OpenSteps(
            recorder,
            capture,
            distribution,
            self.numbers,
            Thinning(sink, names),
            HeapCare(records_ops=self.level == "ops"),
            MemoryWatch(sink.native, names),
            trains=bool(optimizers.items),
            full_calls=options.get("evaluation_calls", _EVALUATION_CALLS),
            first_number=first_number,
        )
        self._thread = steps.thread
        self._callers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()  # The threads that have called a model.
        waits = bool(options.get("trigger") and options.get("trigger_sync", True))
        self._updates = Updates(recorder, steps, optimizers, distribution, guard, waits_for_triggers=waits)
        self._passes = Passes(sink.native, steps, names, distribution, self._updates, guard)
        self._graphs = CudaGraphs(steps, self._passes, self._updates, sink, guard)
        self._engines = EngineSteps(self._members.holdings.engines, steps, self._updates, recorder, guard)
        guard.run(self._start)
        _hooks.add(self)

    def give_up_probe(self) -> None:
        """The probe follows one recording at a time. One at level "modules" can go on without it."""
        self.close_step_if_ending()
        self._guard.run(self._steps.capture.close)
        self._steps.capture, self.uses_probe = self._fallback(), False
        self._guard.run(self._steps.capture.follow_members)

    def close_step(self) -> None:
        self._guard.run(self._steps.close, self._steps.track())

    def close_step_if_ending(self) -> None:
        if self._steps.track().tracker.ending:
            self.close_step()

    def is_between_steps(self) -> bool:
        tracker = self._steps.track().tracker
        return tracker.ending or not tracker.is_open

    def end_step(self, **numbers: object) -> None:
        """A trainer says that the step is done, and gives its own figures for it."""
        self._guard.run(self._updates.note_trainer_step)
        if step := self._steps.track().step:
            step.numbers |= numbers

    def before_logging_tensor(self) -> None:
        if (step := self._steps.track().step) and step.tentative is not None and not step.running_calls:
            self._guard.run(self._steps.thinning.settle, step, keeps_loose_ops=False)

    def set_paused(self, paused: bool) -> None:
        self._guard.run(self._steps.set_paused, paused)

    def detach(self, *, interrupted: bool) -> None:
        _hooks.remove(self)
        with contextlib.ExitStack() as last_first:
            last_first.callback(self._guard.detach)
            last_first.callback(self._engines.detach)
            last_first.callback(self._guard.run, self._steps.capture.close)
            last_first.callback(self._guard.run, self._steps.forget_graph_ops)
            for track in self._steps.all_tracks():
                last_first.callback(self._guard.run, self._steps.close, track, interrupted=interrupted)

    def has_optimizers(self) -> bool:
        return self._steps.training is not None

    def knows(self, module: nn.Module) -> bool:
        return self.names.find(module) is not None

    def in_call(self) -> bool:
        return bool(self._thread.calls)

    def add_models(self, models: list[nn.Module]) -> None:
        """Records these too from now on."""
        earlier = {name for name, _, _ in (*self.names.parameters(), *self.names.buffers())}
        self.names.add(models)
        if (step := self._steps.track().step) and step.capture:
            self._guard.run(step.capture.follow_members)
            self._guard.run(step.capture.add_to_state, earlier)

    def follow_optimizers(self) -> None:
        """There are new ones."""
        self._guard.run(self._engines.refresh)

    def release_dropped(self) -> None:
        """Lets go of dropped models and optimizers. A step that is ending gets their weights first."""
        self._guard.run(self._release_dropped)

    # The next two run for every module, on cold caches, so they make as few calls as they can.

    def before_call(self, module: nn.Module, args: tuple[object, ...]) -> None:
        if not (named := self.names.find(module)):
            return
        thread = self._thread
        calls = thread.calls
        if calls and calls[0] is not named:
            calls.append(named)
            if capture := thread.capture:
                capture.enter(named)
        elif not _compat.is_tracing():  # A tracer gets no real values.
            self._before_outer_call(named, module, args, _hooks.module_call_frame())

    def after_call(self, module: nn.Module, args: tuple[object, ...], output: object) -> None:
        thread = self._thread
        calls = thread.calls
        if not calls or (id(module) != calls[-1].id and self.names.find(module) is None):
            return
        named = calls.pop()
        if capture := thread.capture:
            raised = output is None and sys.exc_info()[0] is not None
            wrapped = calls and calls[-1].name == named.name  # Its wrapper has the same name, and is recorded instead.
            try:
                capture.leave(named, args, output, None if raised or wrapped else module.training, not calls)
            except Exception as error:
                self._guard.report(error)
        if not calls:
            thread.outermost = None
            self._guard.run(self._passes.leave_model, output)

    def before_graph(self, inputs: Sequence[object]) -> None:
        """Where the model's call was compiled away, a graph that takes its parameters stands for it."""
        thread = self._thread
        if not thread.calls and not self._updates.is_running(sys._getframe()) and self.names.has_any_parameter(inputs):
            thread.in_graph = True
            self._guard.run(self._passes.enter_forward, 0, None, sys._getframe())
            self._updates.deliver_earlier_triggers()

    def after_graph(self) -> None:
        if self._thread.in_graph:
            self._thread.in_graph = False
            self._guard.run(self._passes.leave_forward)

    def follows_other_threads(self) -> bool:
        return any(thread.is_alive() and thread is not threading.current_thread() for thread in [*self._callers])

    def backward_begins(self) -> None:
        self._guard.run(self._passes.join_backward)

    def backward_ended(self, loss: torch.Tensor) -> None:
        if self.finds_losses:
            self._guard.run(self.numbers.add_loss, loss, self._engines.loss_scale())

    def before_write(self) -> None:
        if self.uses_probe:
            self._guard.run(self._passes.before_write)

    def before_update(self, optimizer: Optimizer, closure: Closure | None, caller: FrameType) -> Closure | None:
        return self._updates.before(optimizer, closure, caller)

    def after_update(self, optimizer: Optimizer, caller: FrameType) -> None:
        self._updates.after(optimizer, caller)

    def scaler_updates(self, scaler: object) -> None:
        self._guard.run(self._updates.note_scaler, scaler)

    def capture_begins(self, graph: torch.cuda.CUDAGraph) -> None:
        self._guard.run(self._graphs.begin_capture, graph)

    def capture_ends(self, graph: torch.cuda.CUDAGraph) -> None:
        self._guard.run(self._graphs.end_capture, graph)

    def replay(self, graph: torch.cuda.CUDAGraph, launch: Callable[[], object]) -> None:
        self._graphs.replay(graph, launch)

    def warming_up(self) -> contextlib.AbstractContextManager[None]:
        return self._graphs.warming_up()

    def _before_outer_call(
        self, named: NamedModule, module: nn.Module, args: tuple[object, ...], caller: FrameType
    ) -> None:
        """For the outermost module, which may also be calling itself."""
        thread = self._thread
        # Torch calls no hook when Ctrl-C ends a call, and a notebook goes on afterwards.
        if thread.calls and not _hooks.is_inside(caller, thread.outermost):
            thread.calls.clear()
            self._guard.run(self._passes.leave_forward)
        thread.calls.append(named)
        if is_outermost := len(thread.calls) == 1:
            thread.outermost = caller
            if not thread.has_called and not _hooks.in_backward():
                thread.has_called = True
                self._callers.add(threading.current_thread())
            self._guard.run(self._passes.enter_model, named, module, args, caller)
        if capture := thread.capture:
            capture.enter(named)
        if is_outermost and self._recorder._callback:
            self._updates.deliver_earlier_triggers()

    def _running_module(self) -> NamedModule | None:
        return self._thread.calls[-1] if self._thread.calls else None

    def _fallback(self) -> FallbackCapture:
        return FallbackCapture(self._sink, self._members, self._distribution, self._records_gradients, self._guard.run)

    def _records_gradients(self) -> bool:
        return self._passes.records_gradients()

    def _start(self) -> None:
        self._engines.refresh()
        self._steps.capture.initial_state()
        self._steps.capture.leave_steps()
        self._steps.update_watch()

    def _release_dropped(self) -> None:
        for track in self._steps.all_tracks():
            with track.lock:
                if track.tracker.ending:
                    self._steps.close(track)
        open_steps = [step for track in self._steps.all_tracks() if (step := track.step)]
        self.names.release_dropped()
        self._optimizers.release_dropped(renumber=not open_steps)
        self._steps.capture.follow_members()
        for step in open_steps:
            if step.capture:
                step.capture.follow_members()
