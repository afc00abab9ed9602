"""What the user holds while a PyTorch run is recorded."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from .._kinds import Kind, Summarizer
from .._messages import say
from .._records import LoggedAs
from .._write import options as _options
from .._write import settings as _settings
from .._write.recorder import BaseRecorder
from .._write.settings import TorchOptions
from . import _compat, _hooks, _resume
from ._capture import levels as _levels
from ._capture.rerunnable import RerunPolicy
from ._capture.sink import Sink
from ._model.names import ModelNames, Models
from ._model.optimizers import OptimizerList, Optimizers
from ._steps.open_steps import tags as _tags
from ._steps.stepper import Stepper

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Recording(BaseRecorder):
    """A PyTorch run that is being recorded. `record` makes one."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Models,
        optimizers: OptimizerList,
        options: TorchOptions,
        on_dropped: Callable[[], None] | None = None,
    ) -> None:
        names, enabled = ModelNames(model, optimizers.items, on_dropped), options.get("enabled", True)
        holder = next((other for other in _hooks.listeners() if isinstance(other, Stepper) and other.uses_probe), None)
        rerun = RerunPolicy.of(options, names, optimizers.items)
        choice = _levels.Choice("modules", uses_probe=False)
        if enabled:
            _compat.warn_of_missing_parts()
            holder_level = holder.level if holder else None
            choice = _levels.choose(
                options.get("level"), names, probe_holder=holder_level, rerunnable=rerun is not None
            )
        self.level = choice.level
        recorder_options = _levels.recorder_options(options, self.level, names, optimizers)
        resume = None
        if enabled and "start_step" not in options and options.get("if_exists") != "error":
            resume = _resume.find(path, _options.rank_of(recorder_options), names, optimizers.items)
        if resume:
            recorder_options["start_step"] = resume.start_step
        super().__init__(
            path,
            recorder_options,
            torch_threads=True,
            snapshot_bytes=rerun.snapshot_bytes if rerun else 0,
            resumes_attempt=resume.attempt if resume else None,
        )
        if resume and not recorder_options.get("rank"):
            say(
                f"the model is as step {resume.start_step - 1} left it, so this run goes on at step {resume.start_step}"
            )
        if holder and choice.uses_probe:
            holder.give_up_probe()
        self._sink = Sink(self._native, force_device_path=bool(options.get("force_device_path")))
        self._stepper = Stepper(self, self._sink, names, optimizers, choice, options, rerun) if enabled else None
        atexit.register(self._close_at_exit)

    @_compat.uncompiled
    def log(self, name: str, value: object, *, kind: LoggedAs | None = None) -> None:
        """Logs a number, or a tensor, whose values are then kept. One on an accelerator costs no wait."""
        if type(value) is torch.Tensor and value.dtype is torch.float32 and self._is_on_host(value) and not value.dim():
            with contextlib.suppress(RuntimeError):  # The usual case, kept short. What has no number is marked below.
                value = value.item()
        # A callback waits for the optimizer, where it can still do something about it.
        self._log(self._tagged(name, kind), value)

    def _is_on_host(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and self._sink.summarizers["cpu"] == Summarizer.HOST

    def _log_tensor(self, name: str, value: object) -> None:
        if isinstance(value, torch.Tensor) and self._sink.summarizer_of(value) != Summarizer.HOST:
            self._sink.record(name, [value], Kind.LOGGED)
        else:
            super()._log_tensor(name, value)

    @contextlib.contextmanager
    def tags(self, **tags: object) -> Iterator[None]:
        """Tags the steps that begin inside the block, on its thread or task. One that is ending closes with it."""
        token = _tags.set({**(_tags.get() or {}), **tags})
        try:
            yield
        finally:
            _tags.reset(token)
            if self._stepper:
                self._stepper.close_step_if_ending()

    def next_step(self) -> None:
        """Closes the current step now. The next forward call begins another."""
        if self._stepper:
            self._stepper.close_step()
        self._deliver_triggers()

    def pause(self) -> None:
        """Closes a step that is ending, and then ignores the run until `resume`. Its steps are still counted."""
        if self._stepper:
            self._stepper.close_step_if_ending()
            self._stepper.set_paused(True)
        super().pause()

    def resume(self) -> None:
        super().resume()
        if self._stepper:
            self._stepper.set_paused(False)

    def _close(self, *, interrupted: bool) -> None:
        atexit.unregister(self._close_at_exit)
        stepper, self._stepper = self._stepper, None  # So that it lets go of the model.
        with contextlib.ExitStack() as last_first:
            last_first.callback(self._sink.portable.close)
            last_first.callback(super()._close, interrupted=interrupted)
            if stepper:
                stepper.detach(interrupted=interrupted)


def record(
    path: str | os.PathLike[str], model: Models, optimizer: Optimizers = None, **options: Unpack[TorchOptions]
) -> Recording:
    """Records `model` into the trace at `path` until the result is closed, which a `with` block does.

    `model` may be a dict of models, whose keys prefix their names. A step ends with `optimizer.step()`, or with that of
    the last in a list. Without an optimizer, each outermost call of the model is a step.
    """
    return Recording(path, model, OptimizerList(optimizer), _settings.resolve(options)[0])
