"""What the user holds while a PyTorch run is recorded."""

from __future__ import annotations

import atexit
import contextlib
import math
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
from ._steps.follower import RunFollower
from ._steps.open_steps import tags as _tags
from ._trainers.position import step_of_trainer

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
        *,
        finds_losses: bool = False,
    ) -> None:
        names, enabled = ModelNames(model, optimizers.items, on_dropped), options.get("enabled", True)
        holder = next(
            (other for other in _hooks.listeners() if isinstance(other, RunFollower) and other.uses_probe), None
        )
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
        is_numbered = "start_step" in options or not enabled
        if not is_numbered and (number := step_of_trainer(optimizers.items)):
            recorder_options["start_step"] = number
        elif not is_numbered and options.get("if_exists") != "error":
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

        def first_number() -> int | None:
            """A trainer that the recording was made ahead of may have resumed since."""
            number = 0 if is_numbered else step_of_trainer(optimizers.items)
            return number if number > recorder_options.get("start_step", 0) else None

        self._follower: RunFollower | None = None
        if enabled:
            self._follower = RunFollower(
                self,
                self._sink,
                names,
                optimizers,
                choice,
                options,
                rerun,
                first_number=first_number,
                finds_losses=finds_losses,
            )
        atexit.register(self._close_at_exit)

    @_compat.uncompiled
    def log(self, name: str, value: object, *, kind: LoggedAs | None = None) -> None:
        """Logs a number, or a tensor, whose values are then kept. One on an accelerator costs no wait."""
        if type(value) is torch.Tensor and value.dtype is torch.float32 and self._is_on_host(value) and not value.dim():
            with contextlib.suppress(RuntimeError):  # The usual case, kept short. What has no number is marked below.
                value = value.item()
        if self._follower and type(name) is str and name.startswith(("loss", "lr", "grad_norm")):
            self._follower.numbers.logged_by_user.add(name)
        # A callback waits for the optimizer, where it can still do something about it.
        self._log(self._tagged(name, kind), value)

    def _end_step(self, **numbers: float) -> None:
        """For a trainer's callback: the step is done, and these are the trainer's own figures for it."""
        if self._follower:
            self._follower.end_step(**numbers)

    def _is_on_host(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu and self._sink.summarizers["cpu"] == Summarizer.HOST

    def _log_tensor(self, name: str, value: object) -> None:
        if self._follower and not isinstance(value, int) and math.prod(getattr(value, "shape", (2,))) > 1:
            self._follower.before_logging_tensor()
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
            if self._follower:
                self._follower.close_step_if_ending()

    def next_step(self) -> None:
        """Closes the current step now. The next forward call begins another."""
        if self._follower:
            self._follower.close_step()
        self._deliver_triggers()

    def pause(self) -> None:
        """Closes a step that is ending, and then ignores the run until `resume`. Its steps are still counted."""
        if self._follower:
            self._follower.close_step_if_ending()
            self._follower.set_paused(True)
        super().pause()

    def resume(self) -> None:
        super().resume()
        if self._follower:
            self._follower.set_paused(False)

    def _close(self, *, interrupted: bool) -> None:
        atexit.unregister(self._close_at_exit)
        follower, self._follower = self._follower, None  # So that it lets go of the model.
        with contextlib.ExitStack() as last_first:
            last_first.callback(self._sink.portable.close)
            last_first.callback(super()._close, interrupted=interrupted)
            if follower:
                follower.detach(interrupted=interrupted)


def record(
    path: str | os.PathLike[str], model: Models, optimizer: Optimizers = None, **options: Unpack[TorchOptions]
) -> Recording:
    """Records `model` into the trace at `path` until the result is closed, which a `with` block does.

    `model` may be a dict of models, whose keys prefix their names. A step ends with `optimizer.step()`, or with that of
    the last in a list. Without an optimizer it ends with an update by hand, and in inference with each call.
    """
    return Recording(path, model, OptimizerList(optimizer), _settings.resolve(options)[0])
