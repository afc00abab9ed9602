"""Begins and ends the attempts of one process."""

import atexit
import itertools
import multiprocessing.util
import os
import threading
from collections.abc import Callable

import torch
from torch import nn

from ... import _native
from ..._messages import say
from ..._read.trace import Trace
from ..._write import settings as _settings
from ..._write.endings import SIGTERM, AttemptId, note_exit_status
from ..._write.recorder import Recorder
from ...errors import Error, TraceExists
from .._distributed.distribution import is_distributed
from .._model.names import class_name
from .._model.optimizers import FoundOptimizers
from .._recording import Recording
from .._steps.follower import RunFollower
from .exits import ExitWatcher, reports_a_child
from .output import Output

PARENT_RECORDS = "STEPTAPE_PARENT_RECORDS"  # Set for the children of a process that has recorded.


class Attempts:
    """A process may make several, one after the other, as when it tries a model out before it trains."""

    def __init__(self, output: Output, options: _settings.TorchOptions, exits: ExitWatcher) -> None:
        self.options = options
        self.stood_down = False  # This process records nothing more.
        self._output = output
        self._exits = exits
        self.begin_process()
        atexit.register(self._finish)

    def begin_process(self) -> None:
        self.lock = threading.RLock()
        self.recording: Recording | None = None
        self.follower: RunFollower | None = None
        self.is_helper = PARENT_RECORDS in os.environ
        self.has_updated = self.started_alone = False
        self._process = os.getpid()
        self._last: AttemptId | None = None

    @property
    def has_recorded(self) -> bool:
        return self._last is not None

    def is_live(self) -> bool:
        """False once the process has begun to exit, and in a forked child that is not recorded."""
        return self._process == os.getpid()

    def is_command(self) -> bool:
        return os.getpid() == self._output.command

    def has_rank(self) -> bool:
        return is_distributed() or _native.launcher_rank()[1] > 1 or self.options.get("rank") is not None

    def in_call(self) -> bool:
        return self.follower is not None and self.follower.in_call()

    def start(self, roots: list[nn.Module], optimizers: FoundOptimizers, on_dropped: Callable[[], None]) -> None:
        path, options = self._output.claim(), self.options
        # The trials of a sweep may train side by side without being ranks. Each takes the next rank that is free.
        takes_any_rank = optimizers.items and not self.is_command() and not self.has_rank()
        for spare in itertools.count(1):
            try:
                recording = Recording(path, roots, optimizers, options, on_dropped, finds_losses=True)
                break
            except TraceExists:
                if not takes_any_rank or options.get("if_exists") == "error":
                    raise
                options = {**options, "rank": spare}
        self.recording, self.follower, self._last = recording, recording._follower, recording._attempt_id
        self.started_alone = not self.has_rank()
        self.options = {**self.options, "if_exists": "append"}
        os.environ[PARENT_RECORDS] = "1"
        atexit.unregister(recording._close_at_exit)
        atexit.unregister(self._finish)
        atexit.register(self._finish)  # It comes before the handlers that the recorder has just registered.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)  # A forked rank runs no atexit.
        rank = torch.distributed.get_rank() if is_distributed() else options.get("rank")
        models = ", ".join(self.follower.names.titles() if self.follower else map(class_name, roots))
        say(f"recording {models}{'' if rank is None else f' of rank {rank}'} to {path}")

    def stop(self) -> None:
        """Ends the attempt. The next call of a model begins another."""
        with self.lock:
            recording, self.recording, self.follower = self.recording, None, None
            if recording:
                recording.close()

    def _finish(self) -> None:
        if not self.is_live():
            return
        self._process = 0
        error = self._exits.what_ended_the_process()
        if self.recording:
            self.recording.__exit__(None if error is None else type(error), error, None)
        elif self.stood_down or self.is_helper:
            return
        elif isinstance(error, Exception):
            if not (reports_a_child(error) and self._output.has_changed()):
                self._record_exception_alone(error)
        elif self.is_command() and not self.has_recorded and not self._output.has_changed():
            say(f"nothing was recorded to {self._output.path}: no module with parameters was called")
        # A script that stops for a SIGTERM says by its status whether all went well.
        was_terminated = self.has_recorded and isinstance(error, SIGTERM)
        note_exit_status(self._last or self._attempt_of_earlier_script(), replaces_ending=was_terminated)

    def _attempt_of_earlier_script(self) -> AttemptId | None:
        """A script that calls no model may follow the training in one command. If it fails, the job has failed."""
        if (folder := self._output.find()) is None or self._output.has_changed():
            return None
        if (folder / _native.UNRECORDED_COMMAND).exists():  # The trace is an earlier job's.
            return None
        try:
            trace = Trace(folder)
        except Error:
            return None
        last = trace.attempts[-1]
        return AttemptId(os.fsencode(folder), trace._native.rank, last.number) if last.state == "finished" else None

    def _record_exception_alone(self, error: Exception) -> None:
        """A script that fails before its first step, or after its children have trained, gets an attempt for that."""
        options = _settings.recorder_options(self.options)
        if is_distributed():
            options |= {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
        try:
            Recorder(self._output.claim(), **options).__exit__(type(error), error, None)
        except Error as refusal:
            say(f"the exception is not recorded: {refusal}")
