"""Records a script that `steptape record` runs: it waits for a model to be called, and then starts a Recording."""

import atexit
import functools
import gc
import multiprocessing.util
import os
import threading
import time
import weakref
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._signals import raise_if_from_handler
from ..errors import Error, TraceExists
from . import _compiled, _discovery, _hooks, _settings
from ._distribution import is_distributed
from ._hooks import Closure
from ._losses import LossWatcher
from ._messages import say, warn_once
from ._names import class_name
from ._optimizers import FoundOptimizers
from ._recording import Recording
from ._stepper import Stepper

_VARIABLE = "STEPTAPE_RECORD"  # "PID:DIRECTORY" of the command.
_DEFAULT_OUTPUT = "steptape-trace"
_MOST_MODELS = 16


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
        watcher = _Watcher(Path(directory, output or _DEFAULT_OUTPUT), options, int(process))
        if process == str(os.getpid()):
            atexit.register(watcher.say_if_nothing_was_recorded)


class _Watcher(_hooks.Listener):
    """It listens ahead of its Recording, to show it new models and optimizers before they first act."""

    def __init__(self, path: Path, options: _settings.TorchOptions, command: int) -> None:
        self._path = path
        self._command = command
        self._options = options
        self._began = time.time()
        self._lock = threading.RLock()
        self._made: list[weakref.ref[Optimizer]] = []
        self._optimizers = FoundOptimizers()
        self._recording: Recording | None = None
        self._stepper: Stepper | None = None
        self._sees_graphs = False
        self._stood_down = False
        self._has_trained = False
        self._watch_optimizers_being_made()
        self._watch_compiling()
        LossWatcher(self._log_loss)
        _hooks.add(self)
        os.register_at_fork(after_in_child=self._after_fork)

    def before_call(self, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None:
        stepper = self._stepper
        if self._stood_down or (stepper and (stepper.in_call() or (stepper.knows(module) and not self._made))):
            return
        # A loss or a transform is a module too, but has no parameters.
        if next(module.parameters(), None) is not None and (started := self._adopt(module, stepper)):
            started.before_call(module, args, caller)

    def before_graph(self, inputs: list[torch.Tensor]) -> None:
        """A model that was compiled in place calls no hook, but its graph takes its parameters."""
        if self._recording is None and not self._stood_down:
            owner = _discovery.owner_of([tensor for tensor in inputs if isinstance(tensor, nn.Parameter)])
            if owner is not None and (started := self._adopt(owner, None)):
                started.before_graph(inputs)

    def before_update(self, optimizer: Optimizer, closure: Closure | None, caller: FrameType) -> Closure | None:
        if self._stood_down or self._optimizers.number_of(id(optimizer)) is not None:
            return None
        self._made.append(weakref.ref(optimizer))
        owner = _discovery.owner_of([p for group in optimizer.param_groups for p in group["params"]])
        started = self._adopt(owner or nn.Module(), self._stepper)
        return started.before_update(optimizer, closure, caller) if started else None

    def say_if_nothing_was_recorded(self) -> None:
        written = self._path.is_dir() and any(f.stat().st_mtime >= self._began - 1 for f in self._path.iterdir())
        if not written and not self._stood_down:
            say(f"nothing was recorded to {self._path}: no module with parameters was called")

    def _log_loss(self, loss: torch.Tensor) -> None:
        """Once a model has trained in training mode, a pass in `eval()` mode is an analysis, such as a saliency map."""
        if self._recording and self._stepper:
            training = any(root.training for root in self._stepper.names.roots())
            self._has_trained |= training
            if training or not self._has_trained:
                self._recording.log("loss", loss)

    def _adopt(self, module: nn.Module, before: Stepper | None) -> Stepper | None:
        """Returns the stepper unless it is `before`. A new one has not heard of the present call."""
        with self._lock:
            # A script that records itself is left to it. A loader's worker is no rank.
            if torch.utils.data.get_worker_info() is not None or any(
                isinstance(other, Stepper) and other is not self._stepper for other in _hooks.listeners()
            ):
                self._stood_down = True
                return None
            try:
                self._take_in(module)
            except Exception as error:
                raise_if_from_handler(error)
                self._stood_down = True
                if isinstance(error, TraceExists) and self._is_helper():
                    say(f"process {os.getpid()} is not recorded: {error}")
                    return None
                if self._recording is None and isinstance(error, Error):  # Such as a path that cannot be written.
                    say(str(error))
                    raise SystemExit(2) from None
                if self._options.get("strict"):
                    raise
                say(f"no more models are looked for, after {type(error).__name__}: {error}")
            return None if self._stepper is before else self._stepper

    def _is_helper(self) -> bool:
        """A child of the script may use a model too, with no rank of its own. That must not end it."""
        return os.getpid() != self._command and self._options.get("if_exists") != "error"

    def _take_in(self, module: nn.Module) -> None:
        stepper = self._stepper
        full = stepper is not None and len(stepper.names.roots()) >= _MOST_MODELS
        if stepper and (self._made or not full) and stepper.close_step_if_ending():
            with stepper.names.held_weakly(), self._optimizers.held_weakly():  # As after a fold of a cross-validation.
                gc.collect()
        while self._made:
            if (optimizer := self._made.pop(0)()) is not None:
                self._optimizers.add(optimizer)
        if self._recording and stepper and self._optimizers.items and not stepper.trains():
            # The calls so far only tried the model out. Training is a new attempt, so that its steps count from 0.
            self._recording.close()
            self._options["if_exists"] = "append"
            stepper = None
        if stepper is None:
            self._start(_discovery.roots_of(module, self._optimizers.items))
        elif len(stepper.names.roots()) >= _MOST_MODELS:
            warn_once(f"the script uses more than {_MOST_MODELS} models, and the rest have no names in the trace")
        elif not stepper.knows(module):
            stepper.add_models([r for r in _discovery.roots_of(module, self._optimizers.items) if not stepper.knows(r)])

    def _start(self, roots: list[nn.Module]) -> None:
        self._recording = Recording(self._path, roots, self._optimizers, self._options)
        self._stepper = self._recording._stepper
        os.environ.pop(_VARIABLE, None)  # What this process starts from now on is a helper, and no rank.
        multiprocessing.util.Finalize(
            None, self._recording._close_at_exit, exitpriority=0
        )  # A forked rank runs no atexit.
        rank = f" of rank {torch.distributed.get_rank()}" if is_distributed() else ""
        say(f"recording {', '.join(map(class_name, roots))}{rank} to {self._path}")

    def _watch_optimizers_being_made(self) -> None:
        """A scaler may skip the first updates, so an optimizer must be known before it steps."""
        original = Optimizer.__init__

        @functools.wraps(original)
        def init(optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self._made.append(weakref.ref(optimizer))

        Optimizer.__init__ = init  # type: ignore[assignment,method-assign]

    def _watch_compiling(self) -> None:
        original = torch.compile

        @functools.wraps(original)
        def compile_(*args: Any, **kwargs: Any) -> Any:
            if self._recording is None and not self._sees_graphs and not self._stood_down:
                self._sees_graphs = True
                _compiled.attach()
            return original(*args, **kwargs)

        torch.compile = compile_

    def _after_fork(self) -> None:
        """A child that is forked before anything is recorded may be a rank."""
        self._lock = threading.RLock()
        if self._recording is None and not self._stood_down:
            _hooks.add(self)
