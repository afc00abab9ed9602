"""Waits for the script to call a model, and then starts a Recording."""

import atexit
import gc
import itertools
import multiprocessing.queues
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ... import _native, _settings
from ..._messages import say, warn_once
from ..._recorder import Recorder
from ..._signals import raise_if_from_handler
from ...errors import Error, TraceExists
from .. import _compiled, _hooks
from .._distribution import is_distributed
from .._hooks import Closure
from .._names import class_name
from .._optimizers import FoundOptimizers
from .._recording import Recording
from .._stepper import Stepper
from . import discovery
from .exits import ExitWatcher, reports_a_child
from .losses import LossWatcher
from .output import Output

_VARIABLE = "STEPTAPE_RECORD"  # "PID:DIRECTORY" of the command.
_PARENT_RECORDS = "STEPTAPE_PARENT_RECORDS"  # Set for the children of a process that has recorded.
_MOST_MODELS = 16
_PACKAGE = str(Path(_native.__file__).parent) + os.sep


def start_if_asked() -> None:
    if not (asked := os.environ.get(_VARIABLE)):
        return
    process, _, directory = asked.partition(":")
    try:
        options, output = _settings.resolve({}, Path(directory))
    except Error as error:
        say(str(error))
        raise SystemExit(2) from None
    if options.get("enabled", True):
        _Watcher(Output(Path(directory), output, int(process)), options, int(process))


class _Watcher(_hooks.Listener):
    """It listens ahead of its Recording, to show it new models and optimizers before they first act."""

    def __init__(self, output: Output, options: _settings.TorchOptions, command: int) -> None:
        self._output = output
        self._command = command
        self._options = options
        self._recording: Recording | None = None
        self._sees_graphs = False
        self._stood_down = False
        self._begin_process()
        self._exits = ExitWatcher()
        _hooks.wrap(Optimizer, "__init__", self._make_optimizer)
        _hooks.wrap(torch, "compile", self._compile)
        _hooks.wrap(multiprocessing.process.BaseProcess, "start", self._start_process)
        _hooks.wrap(multiprocessing.queues.SimpleQueue, "put", self._send_result)
        for name in ("torch.distributed", "torch.distributed.distributed_c10d", "torch.distributed.device_mesh"):
            if hasattr(sys.modules.get(name), "init_process_group"):
                _hooks.wrap(sys.modules[name], "init_process_group", self._join_process_group)
        LossWatcher(self._log_loss)
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._after_fork)

    def before_call(self, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None:
        stepper = self._stepper
        if stepper and (stepper.in_call() or (stepper.knows(module) and not self._has_news)):
            return
        # A loss or a transform is a module too, but has no parameters.
        if self._may_record() and next(module.parameters(), None) is not None:
            self._adopt(module)

    def before_graph(self, inputs: list[torch.Tensor]) -> None:
        """A model that was compiled in place calls no hook, but its graph takes its parameters."""
        if self._recording is None and self._may_record():
            owner = discovery.owner_of([tensor for tensor in inputs if isinstance(tensor, nn.Parameter)])
            if owner is not None:
                self._adopt(owner)

    def before_update(self, optimizer: Optimizer, closure: Closure | None, caller: FrameType) -> Closure | None:
        self._has_updated = True
        if self._optimizers.number_of(id(optimizer)) is None and not self._stood_down:
            self._note_optimizer(optimizer)
            owner = discovery.owner_of([p for group in optimizer.param_groups for p in group["params"]])
            self._adopt(owner or nn.Module())
        return None

    def _begin_process(self) -> None:
        self._process = os.getpid()
        self._lock = threading.RLock()
        self._made: list[weakref.ref[Optimizer]] = []
        self._optimizers = FoundOptimizers()
        self._recording = None
        self._stepper: Stepper | None = None
        self._is_helper = _PARENT_RECORDS in os.environ
        self._has_news = self._has_dropped = self._has_trained = self._has_updated = False
        self._has_recorded = self._started_alone = False
        self._last_attempt: tuple[bytes, int, int] | None = None  # Its folder, rank and number.
        _hooks.add(self)

    def _after_fork(self) -> None:
        """The child may be a rank. It inherits the optimizers that have been made, but none of the recording."""
        made = [*self._made, *(item.reference for item in self._optimizers.items)]
        if not self._stood_down and self._recording is None:
            self._begin_process()
            self._made, self._has_news = made, bool(made)
        else:
            self._stood_down = True

    def _may_record(self) -> bool:
        """A child of a recorded process that only calls a model, as a reward server does, is left out."""
        return not self._stood_down and (not self._is_helper or self._has_news or is_distributed())

    def _log_loss(self, loss: torch.Tensor) -> None:
        """Once a model has trained in training mode, a pass in `eval()` mode is an analysis, such as a saliency map."""
        self._exits.note_training()
        if self._recording and self._stepper:
            training = any(root.training for root in self._stepper.names.roots())
            self._has_trained |= training
            if training or not self._has_trained:
                self._recording.log("loss", loss)

    def _adopt(self, module: nn.Module) -> None:
        with self._lock:
            if self._stood_down or (self._stepper and self._stepper.knows(module) and not self._has_news):
                return  # Another thread was quicker.
            # A script that records itself is left to it. A loader's worker is no rank.
            if torch.utils.data.get_worker_info() is not None or any(
                isinstance(other, Stepper) and other is not self._stepper for other in _hooks.listeners()
            ):
                self._stood_down = True
                return
            try:
                self._take_in(module)
            except Exception as error:
                raise_if_from_handler(error)
                self._give_up(error)

    def _give_up(self, error: Exception) -> None:
        # A child of the script may use a model too, with no rank of its own. That must not end it.
        if (
            isinstance(error, TraceExists)
            and os.getpid() != self._command
            and self._options.get("if_exists") != "error"
        ):
            warn_once(f"process {os.getpid()} is not recorded: {error}")
            self._is_helper, self._stood_down = True, is_distributed()
            return
        self._stood_down = True
        if not self._has_recorded and isinstance(error, Error):  # Such as a path that another job has.
            say(str(error))
            raise SystemExit(2) from None
        if self._options.get("strict"):
            raise error
        say(f"no more models are looked for, after {type(error).__name__}: {error}")

    def _take_in(self, module: nn.Module) -> None:
        stepper, has_new_optimizers = self._stepper, bool(self._made)
        is_new = stepper is None or not stepper.knows(module)
        full = stepper is not None and len(stepper.names.roots()) >= _MOST_MODELS
        if stepper and (has_new_optimizers or (is_new and not full)) and stepper.close_step_if_ending():
            gc.collect()  # After a fold of a cross-validation, the next model gets the names of the last.
        self._release()
        while self._made:
            if (optimizer := self._made.pop(0)()) is not None:
                self._optimizers.add(optimizer, self._on_dropped)
        if stepper and self._optimizers.items and not stepper.trains():
            self._stop()  # The calls so far tried the model out. Training is a new attempt, which counts from 0.
        if self._stepper is None:
            self._has_news = False
            self._start(discovery.roots_of(module, self._optimizers.items))
        elif self._stepper.knows(module):
            pass
        elif len(self._stepper.names.roots()) >= _MOST_MODELS:
            warn_once(f"the script uses more than {_MOST_MODELS} models, and the rest have no names in the trace")
        else:
            roots = discovery.roots_of(module, self._optimizers.items)
            self._stepper.add_models([root for root in roots if not self._stepper.knows(root)])
        self._has_news = bool(self._made) or self._has_dropped

    def _start(self, roots: list[nn.Module]) -> None:
        path, options = self._output.claim(), self._options
        # The trials of a sweep may train side by side without being ranks. Each takes the next rank that is free.
        takes_any_rank = self._optimizers.items and os.getpid() != self._command and not self._has_rank()
        for spare in itertools.count(1):
            try:
                recording = Recording(path, roots, self._optimizers, options, self._on_dropped)
                break
            except TraceExists:
                if not takes_any_rank or options.get("if_exists") == "error":
                    raise
                options = {**options, "rank": spare}
        self._recording, self._stepper, self._has_recorded = recording, recording._stepper, True
        self._started_alone = not self._has_rank()
        self._options = {**self._options, "if_exists": "append"}
        os.environ[_PARENT_RECORDS] = "1"
        atexit.unregister(recording._close_at_exit)
        atexit.unregister(self._finish)
        atexit.register(self._finish)  # It comes before the handlers that the recorder has just registered.
        multiprocessing.util.Finalize(None, self._finish, exitpriority=0)  # A forked rank runs no atexit.
        rank = torch.distributed.get_rank() if is_distributed() else options.get("rank")
        self._last_attempt = (
            os.fsencode(path),
            _native.launcher_rank()[0] if rank is None else rank,
            recording.attempt,
        )
        say(f"recording {', '.join(map(class_name, roots))}{'' if rank is None else f' of rank {rank}'} to {path}")

    def _has_rank(self) -> bool:
        return is_distributed() or _native.launcher_rank()[1] > 1 or self._options.get("rank") is not None

    def _stop(self) -> None:
        """Ends the attempt. The next call of a model begins another."""
        with self._lock:
            recording, self._recording, self._stepper = self._recording, None, None
            if recording:
                recording.close()

    def _finish(self) -> None:
        if self._process != os.getpid():
            return
        self._process = 0
        error = self._exits.what_ended_the_process()
        if self._recording:
            self._recording.__exit__(None if error is None else type(error), error, None)
        elif self._stood_down or self._is_helper:
            return
        elif isinstance(error, Exception):
            if not (reports_a_child(error) and self._output.has_changed()):
                self._record_exception_alone(error)
        elif os.getpid() == self._command and not self._has_recorded and not self._output.has_changed():
            say(f"nothing was recorded to {self._output.path}: no module with parameters was called")
        if self._last_attempt:
            _native.note_exit_status_later(*self._last_attempt)

    def _record_exception_alone(self, error: Exception) -> None:
        """A script that fails before its first step, or after its children have trained, gets an attempt for that."""
        options = _settings.recorder_options(self._options)
        if is_distributed():
            options |= {"rank": torch.distributed.get_rank(), "world_size": torch.distributed.get_world_size()}
        try:
            Recorder(self._output.claim(), **options).__exit__(type(error), error, None)
        except Error as refusal:
            say(f"the exception is not recorded: {refusal}")

    def _on_dropped(self) -> None:
        """A module or an optimizer has been freed. That may happen anywhere, since the garbage collector calls this."""
        self._has_dropped = self._has_news = True
        if self._process == os.getpid() and self._is_in_script() and self._lock.acquire(blocking=False):
            try:
                self._release()
            finally:
                self._lock.release()

    def _is_in_script(self) -> bool:
        frame = sys._getframe(2).f_back  # Where the script was when the weak reference called back.
        while frame is not None and not frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        return frame is None and not _hooks.in_backward() and not (self._stepper and self._stepper.in_call())

    def _release(self) -> None:
        if self._has_dropped:
            self._has_dropped = False
            if self._stepper:
                self._stepper.release_dropped()
            else:
                self._optimizers.release_dropped(renumber=True)

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        self._made.append(weakref.ref(optimizer))
        self._has_news = True

    def _make_optimizer(self, make: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        """A scaler may skip the first updates, so an optimizer must be known before it steps."""
        make(optimizer, *args, **kwargs)
        self._note_optimizer(optimizer)

    def _compile(self, compile_: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        if self._recording is None and not self._sees_graphs and not self._stood_down:
            self._sees_graphs = True
            _compiled.attach()
        return compile_(*args, **kwargs)

    def _start_process(self, start: Callable[..., None], process: Any, /) -> None:
        """The child may be rank 0, which this process has taken if it has tried a model out. A loader's is a daemon."""
        spawns_ranks = getattr(getattr(process, "_target", None), "__module__", "") == "torch.multiprocessing.spawn"
        may_be_rank = spawns_ranks or not (process.daemon or self._has_updated)
        if may_be_rank and self._stepper and not self._stepper.in_call() and not self._has_rank():
            self._stop()
            os.environ.pop(_PARENT_RECORDS, None)
        start(process)

    def _send_result(self, put: Callable[..., None], /, *args: object) -> None:
        """A pool terminates its workers once their results are in. One that has trained must not read as killed."""
        if self._has_updated and multiprocessing.current_process().daemon and not is_distributed():
            self._has_updated = False
            self._stop()
        put(*args)

    def _join_process_group(self, join: Callable[..., object], /, *args: Any, **kwargs: Any) -> object:
        """Until now this process may have taken itself for the only one."""
        if self._recording and self._started_alone and not (self._stepper and self._stepper.in_call()):
            self._stop()
        return join(*args, **kwargs)
