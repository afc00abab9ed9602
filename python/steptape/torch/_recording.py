"""What the user holds while a PyTorch run is recorded."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch

from .. import _options, _settings
from .._messages import say
from .._recorder import BaseRecorder
from .._records import LoggedAs
from .._settings import TorchOptions
from . import _hooks, _levels, _resume, _stepper
from ._names import ModelNames, Models
from ._optimizers import OptimizerList, Optimizers
from ._rerunnable import RerunPolicy
from ._stepper import Stepper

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
        probe_taken = any(isinstance(other, Stepper) and other.level == "ops" for other in _hooks.listeners())
        rerun = RerunPolicy.of(options, names, optimizers.items)
        wanted = options.get("level") if enabled else "modules"
        self.level = _levels.choose(wanted, names, probe_taken=probe_taken, rerunnable=rerun is not None)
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
        self._stepper = Stepper(self, names, optimizers, self.level, options, rerun) if enabled else None
        atexit.register(self._close_at_exit)

    @_hooks.uncompiled
    def log(self, name: str, value: object, *, kind: LoggedAs | None = None) -> None:
        """Logs a number, or a tensor, whose values are then kept. One on an accelerator costs no wait."""
        name = self._tagged(name, kind)
        if isinstance(value, torch.Tensor) and self._stepper and self._stepper.log_from_device(name, value):
            return
        if type(value) is torch.Tensor and value.dtype is torch.float32 and value.is_cpu and not value.dim():
            with contextlib.suppress(RuntimeError):  # The usual case, kept short. What has no number is marked below.
                value = value.item()
        self._log(name, value)  # A callback waits for the optimizer, where it can still do something about it.

    @contextlib.contextmanager
    def tags(self, **tags: object) -> Iterator[None]:
        """Tags the steps that begin inside the block, on its thread or task. One that is ending closes with it."""
        token = _stepper.tags.set({**(_stepper.tags.get() or {}), **tags})
        try:
            yield
        finally:
            _stepper.tags.reset(token)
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

    def flush(self) -> None:
        if self._stepper:
            self._stepper.wait_for_devices()
        super().flush()

    def _close(self, *, interrupted: bool) -> None:
        atexit.unregister(self._close_at_exit)
        stepper, self._stepper = self._stepper, None  # So that it lets go of the model.
        try:
            if stepper:
                stepper.detach(interrupted=interrupted)
        finally:
            super()._close(interrupted=interrupted)


def record(
    path: str | os.PathLike[str], model: Models, optimizer: Optimizers = None, **options: Unpack[TorchOptions]
) -> Recording:
    """Records `model` into the trace at `path` until the result is closed, which a `with` block does.

    `model` may be a dict of models, whose keys prefix their names. A step ends with `optimizer.step()`, or with that of
    the last in a list. Without an optimizer, each outermost call of the model is a step.
    """
    return Recording(path, model, OptimizerList(optimizer), _settings.resolve(options)[0])
