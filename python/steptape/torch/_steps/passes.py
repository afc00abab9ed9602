"""Gives each forward and backward pass of a model to its step."""

from types import FrameType

import torch
from torch import nn

from ... import _native
from ..._messages import warn_once
from ..._write.step_tracker import EVALUATION, Call
from .. import _compat, _hooks, _loaders
from .._distributed.distribution import Distribution
from .._model.names import ModelNames, NamedModule
from .call_kinds import CallKinds
from .guard import Guard
from .hand_updates import HandUpdates
from .open_steps import OpenSteps
from .updates import Updates

# Inference changes no weight, and reading them all could cost as much as the step. On average it reads this much.
_HELD_BYTES_PER_INFERENCE_STEP = 16 << 20
_SUSPICIOUSLY_MANY_CALLS = 1025
_HOW_STEPS_END = "A step ends when its parameters are updated, or with next_step()"


class Passes:
    def __init__(
        self,
        native: _native.Recorder,
        steps: OpenSteps,
        names: ModelNames,
        distribution: Distribution,
        updates: Updates,
        guard: Guard,
    ) -> None:
        self._native = native
        self._steps = steps
        self._thread = steps.thread
        self._names = names
        self._distribution = distribution
        self._updates = updates
        self._guard = guard
        self._kinds = CallKinds(names)
        self._hand_updates = HandUpdates(steps, names, updates)
        self._held_bytes_due = 0

    def enter_model(self, named: NamedModule, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None:
        self.enter_forward(named.id, module, caller)
        if self._distribution.active:
            self._distribution.before_call(module)
        if (capture := self._thread.capture) and not _hooks.in_backward():
            capture.inputs(args, _compat.keyword_arguments(caller))

    def enter_forward(
        self, model: int, module: nn.Module | None, caller: FrameType | None, call: Call | None = None
    ) -> None:
        """For the outermost call of a model, or for a graph that stands for it. A CUDA graph knows its `call`."""
        steps, thread = self._steps, self._thread
        thread.step = thread.capture = None
        if _hooks.in_backward():  # Checkpointing runs the forward pass again, inside the backward pass.
            thread.capture = step.capture if (step := steps.of_backward()) else None
            return
        track = steps.track()
        with track.lock:
            tracker = track.tracker
            self._hand_updates.look_back(track)
            call = call or self._kinds.of(model, module, caller, tracker)
            move = tracker.call(call)
            step = thread.step = steps.follow(track, move, in_model_call=True)
            is_new_pass = move.graph not in step.graphs or not step.has_read_held
            if move.graph not in step.graphs and step.capture and step.handle:
                steps.heap.pass_begins(move.graph)
            step.graphs.add(move.graph)
            step.running_calls += 1
            thread.graph, thread.is_thinned = move.graph, move.thins and step.handle is not None
            if move.graph and tracker.updated and is_new_pass:
                steps.read_held(step)
            if step.tentative is not None or thread.is_thinned:
                steps.thinning.before_call(step, move.graph, is_thinned=thread.is_thinned)
            if call.may_train and not call.graph:
                self._hand_updates.watch(step)
        if tracker.training_calls == _SUSPICIOUSLY_MANY_CALLS and not move.graph and step.handle:
            warn_once(f"a step has not ended after {tracker.training_calls} calls with gradients. {_HOW_STEPS_END}")
        capture = thread.capture = steps.capture_of(step)
        if _loaders.passes and move.graph in ("", EVALUATION):
            progress = _loaders.take_progress()
            if progress and capture and step.handle and not move.graph:
                self._native.note_loader(*progress)
        if capture:
            capture.join(move.graph)
            capture.listen(True)
        elif step.hand_watch and step.hand_watch.capture:
            step.hand_watch.capture.join()
        else:
            steps.capture.leave_steps()

    def leave_model(self, output: object) -> None:
        if self._distribution.active and self._thread.capture and not _hooks.in_backward():
            self._guard.run(self._distribution.around_backward_of, output, self._before_backward, self._after_backward)
        self.leave_forward()

    def leave_forward(self) -> None:
        steps, thread = self._steps, self._thread
        step, capture = thread.step, thread.capture
        thread.step = thread.capture = None
        if step is None:
            return
        track = steps.track()
        with track.lock:
            step.running_calls -= 1
            if thread.graph:
                between = track.tracker.updated
                steps.thinning.after_call(step, thread.graph, is_thinned=thread.is_thinned, is_between_steps=between)
                return
        # With gradients, a backward pass and an update by hand may follow.
        if capture and not track.tracker.trains and not torch.is_grad_enabled() and not step.hand_watch:
            capture.listen(False)
            step.wants_held = False
            self._held_bytes_due -= _HELD_BYTES_PER_INFERENCE_STEP
            if self._held_bytes_due <= 0 and step.handle:
                self._held_bytes_due = self._names.held_bytes()
                capture.held_tensors()

    def before_write(self) -> None:
        """The probe calls it for the first write that may be an update by hand, and for the first after an update."""
        track = self._steps.track_of_backward()
        if track is None or (step := track.step) is None:
            return
        with track.lock:
            if track.tracker.updated:
                self._steps.read_held(step, early=True)
            else:
                self._hand_updates.before_write(track, step)

    def join_backward(self) -> None:
        step = self._steps.of_backward()
        if step and (capture := self._steps.capture_of(step)):
            self._steps.thinning.settle(step, keeps_loose_ops=True)
            capture.join()
            capture.listen(True)

    def records_gradients(self) -> bool:
        if step := self._steps.of_backward():
            self._steps.thinning.settle(step, keeps_loose_ops=True)
        return self._steps.capture_of(step) is not None

    @_compat.uncompiled
    def _before_backward(self) -> None:
        self._guard.run(self._updates.record_carried_gradients)

    @_compat.uncompiled
    def _after_backward(self) -> None:
        self._guard.run(self._updates.record_reduced_gradients)
