"""Decides where the steps of a PyTorch run begin and end."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import nn
from torch._C import _current_graph_task_id as _graph_task_id  # -1 outside a backward pass.

from ..errors import InvalidArgument
from ..recorder import BaseRecorder, OpenStep, RecorderOptions
from . import _hooks
from ._capture import ModuleCapture, Where
from ._dataflow import Dataflow
from ._names import ModelNames, Models, NamedModule
from ._tensors import warn_once

if TYPE_CHECKING:
    from typing_extensions import Unpack

_LOST = "part of a step is not recorded"
_SUSPICIOUSLY_MANY_CALLS = 1025
_HOW_STEPS_END = "A step ends with step() of the optimizer that was passed to record(), or with next_step()"

Optimizers = torch.optim.Optimizer | Iterable[torch.optim.Optimizer] | None


@dataclass
class _Step:
    handle: OpenStep
    flow: Dataflow
    model_calls: int = 0
    ending: bool = False  # It closes at the next forward call, so that what is logged until then belongs to it.


@dataclass
class _Track:
    """A line of steps: the one of training, or without an optimizer one for each thread."""

    step: _Step | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: list[NamedModule] = []  # The modules that are running, outermost first.
        self.outermost: FrameType | None = None  # The frame that runs the first of them.
        self.step: _Step | None = None  # The one that the outermost belongs to, if it is recorded.


class Recording(BaseRecorder):
    """A PyTorch run that is being recorded. `record` makes one."""

    def __init__(
        self, path: str | os.PathLike[str], model: Models, optimizer: Optimizers, options: RecorderOptions
    ) -> None:
        optimizers = _as_optimizers(optimizer)
        names = ModelNames(model, optimizers)
        options = {**options, "environment": {**_environment(), **options.get("environment", {})}}
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            options.setdefault("rank", torch.distributed.get_rank())
            options.setdefault("world_size", torch.distributed.get_world_size())
        super().__init__(path, options, torch_threads=True)

        self._names = names
        self._capture = ModuleCapture(self._native, names, self._on_gradient)
        self._optimizers = optimizers
        self._training = _Track() if optimizers else None
        self._tracks: dict[int, _Track] = {}
        self._thread = _ThreadState()
        self._process = os.getpid()
        self._optimizer_hooks = []
        self._attached = options.get("enabled", True)
        if not self._attached:
            return
        self._guarded(self._capture.held_tensors)
        for each in optimizers:
            self._optimizer_hooks.append(each.register_step_pre_hook(self._before_optimizer))
        if optimizers:
            self._optimizer_hooks.append(optimizers[-1].register_step_post_hook(self._after_optimizer))
        _hooks.add(self)
        atexit.register(self.close)

    def next_step(self) -> None:
        """Closes the current step now. The next forward call begins another."""
        self._guarded(self._close_step, self._track())

    def pause(self) -> None:
        """Closes a step that is ending, and then ignores the run until `resume`. Its steps are still counted."""
        if (step := self._track().step) and step.ending:
            self.next_step()
        super().pause()

    def scaler_updates(self, optimizer_ids: Container[int]) -> None:
        if any(id(optimizer) in optimizer_ids for optimizer in self._optimizers):
            self._after_optimizer()

    # The next three run for every module and parameter, on cold caches, so they make as few calls as they can.

    def before_call(self, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None:
        if named := self._names.find(module):
            calls = self._thread.calls
            # Torch calls no hook when Ctrl-C ends a call, and a notebook goes on afterwards.
            if calls and calls[0] is named and not _hooks.is_inside(caller, self._thread.outermost):
                calls.clear()
            calls.append(named)
            if len(calls) == 1:
                self._thread.outermost = caller
                self._guarded(self._enter_model, module, args, caller)

    def after_call(self, module: nn.Module, args: tuple[object, ...], output: object, caller: FrameType) -> None:
        calls, step = self._thread.calls, self._thread.step
        if not calls or (module is not calls[-1].module and self._names.find(module) is None):
            return
        named = calls.pop()
        if not calls:
            self._thread.outermost = None
        if step is None:
            return
        in_backward = _graph_task_id() != -1
        raised = output is None and sys.exc_info()[0] is not None
        wrapped = calls and calls[-1].name == named.name  # Its wrapper has the same name, and is recorded instead.
        if self._native.active and not (raised or wrapped):
            try:
                phase = "recompute" if in_backward else "forward"
                self._capture.outputs(named, args, output, _hooks.source_line(caller), phase, step.flow)
            except Exception as error:
                self._fault(_LOST, error)
        if not calls and self._training is None and not in_backward:
            step.ending = True

    def _on_gradient(self, name: str, where: Where, parameter: torch.Tensor) -> None:
        step = self._training and self._training.step
        if not step or step.ending:
            self._guarded(self._ensure_training_step)
        if self._open_steps and self._native.active:
            try:
                self._capture.gradient(name, where, parameter)
            except Exception as error:
                self._fault(_LOST, error)

    def _enter_model(self, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None:
        track = self._track()
        self._thread.step = None
        if _graph_task_id() != -1:  # Checkpointing runs the forward pass again, inside the backward pass.
            self._thread.step = track.step
            return
        with track.lock:
            if track.step is not None and track.step.ending:
                self._close_step(track)
            evaluating = self._training is not None and not module.training and not torch.is_grad_enabled()
            if track.step is None and evaluating:
                return
            step = self._thread.step = track.step or self._open_step(track)
            step.model_calls += 1
        if step.model_calls == _SUSPICIOUSLY_MANY_CALLS:
            warn_once(
                f"step {step.handle.number} has not ended after {step.model_calls} calls of the model. "
                + _HOW_STEPS_END
            )
        if self._native.active:
            self._capture.inputs(args, _hooks.keyword_arguments(caller), step.flow)

    def _before_optimizer(self, *_: object) -> None:
        self._guarded(self._prepare_update)

    def _prepare_update(self) -> None:
        self._ensure_training_step()
        if self._native.active:
            self._capture.gradients_set_by_hand()

    def _ensure_training_step(self) -> None:
        """Where the forward pass cannot be seen, as inside a compiled function, a step begins with its gradients."""
        if (track := self._training) is None:
            return
        with track.lock:
            if track.step is not None and track.step.ending and not track.step.model_calls:
                self._close_step(track)
            if track.step is None:
                self._open_step(track)

    def _after_optimizer(self, *_: object) -> None:
        if step := self._track().step:
            step.ending = True

    def _open_step(self, track: _Track) -> _Step:
        flow = self._capture.begin_step()
        track.step = _Step(self._begin_step(), flow)
        return track.step

    def _close_step(self, track: _Track, *, interrupted: bool = False) -> None:
        with track.lock:
            step, track.step = track.step, None
            if step is None:
                return
            try:
                if self._native.active:
                    self._capture.held_tensors()
            finally:
                step.handle.end(interrupted=interrupted and not step.ending)

    def _track(self) -> _Track:
        return self._training or self._tracks.setdefault(threading.get_ident(), _Track())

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
        for hook in self._optimizer_hooks:
            hook.remove()
        self._capture.remove_hooks()
        try:
            for track in [self._training] if self._training else list(self._tracks.values()):
                self._guarded(self._close_step, track, interrupted=interrupted)
        finally:
            self._attached = False
            super()._close(interrupted=interrupted)


def record(
    path: str | os.PathLike[str],
    model: Models,
    optimizer: Optimizers = None,
    *,
    level: Literal["modules"] = "modules",
    **options: Unpack[RecorderOptions],
) -> Recording:
    """Records `model` into the trace at `path` until the result is closed, which a `with` block does.

    `model` may be a dict of models, whose keys prefix their names. A step ends with `optimizer.step()`, or with that of
    the last in a list. Without an optimizer, each outermost call of the model is a step.
    """
    if level != "modules":
        raise InvalidArgument(f"level is {level!r}, and this version of Steptape records only 'modules'")
    return Recording(path, model, optimizer, options)


def _as_optimizers(given: Optimizers) -> list[torch.optim.Optimizer]:
    items = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(item, torch.optim.Optimizer) for item in items):
        raise InvalidArgument(
            f"the optimizer is a {type(given).__name__}, and must be a torch.optim.Optimizer or a list of them"
        )
    return items


def _environment() -> dict[str, object]:
    return {
        "torch": torch.__version__,
        "torch.level": "modules",
        "torch.threads": torch.get_num_threads(),
        "torch.cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "torch.deterministic": torch.are_deterministic_algorithms_enabled(),
        "torch.default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
    }
