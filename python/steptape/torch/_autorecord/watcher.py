"""Waits for the script to call a model, and then starts a Recording."""

import gc
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ... import _native
from ..._messages import say, warn_once
from ..._signals import raise_if_from_handler
from ..._write import settings as _settings
from ...errors import Error, TraceExists
from .. import _compat, _hooks, _losses
from .._distributed.distribution import is_distributed
from .._hooks import Closure
from .._model.optimizers import FoundOptimizers
from .._steps.follower import RunFollower
from . import discovery
from .attempts import Attempts
from .exits import ExitWatcher
from .output import Output
from .processes import ProcessWatcher

_VARIABLE = "STEPTAPE_RECORD"  # "PID:DIRECTORY" of the command.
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
        exits = ExitWatcher()
        attempts = Attempts(Output(Path(directory), output, int(process)), options, exits)
        ProcessWatcher(attempts)
        _ModelWatcher(attempts, exits)


class _ModelWatcher(_hooks.Listener):
    """It listens ahead of its Recording, to show it new models and optimizers before they first act."""

    finds_losses = True
    _has_new_optimizer: bool

    def __init__(self, attempts: Attempts, exits: ExitWatcher) -> None:
        self._attempts = attempts
        self._exits = exits
        self._begin_process([])
        _hooks.wrap(Optimizer, "__init__", self._make_optimizer)
        _losses.watch()
        os.register_at_fork(after_in_child=self._after_fork)

    def before_call(self, module: nn.Module, args: tuple[object, ...]) -> None:
        follower = self._attempts.follower
        if follower and (follower.in_call() or (follower.knows(module) and not self._has_news)):
            return
        # A loss or a transform is a module too, but has no parameters.
        if self._may_record() and not _compat.is_tracing() and next(module.parameters(), None) is not None:
            self._adopt(module)

    def before_graph(self, inputs: Sequence[object]) -> None:
        """A model that was compiled in place calls no hook, but its graph takes its parameters."""
        if self._attempts.recording is None and self._may_record():
            owner = discovery.owner_of([tensor for tensor in inputs if isinstance(tensor, nn.Parameter)])
            if owner is not None:
                self._adopt(owner)

    def before_update(self, optimizer: Optimizer, closure: Closure | None, caller: FrameType) -> Closure | None:
        if self._optimizers.number_of(id(optimizer)) is None and not self._attempts.stood_down:
            self._note_optimizer(optimizer)
            owner = discovery.owner_of([p for group in optimizer.param_groups for p in group["params"]])
            self._adopt(owner or nn.Module())
        self._attempts.has_updated = True
        self._exits.note_update()
        return None

    def backward_ended(self, loss: torch.Tensor) -> None:
        self._exits.note_training()
        if self._attempts.recording and self._has_new_optimizer:
            self._has_new_optimizer = False
            self._attempts.recording.log("optimizer.new", 1.0)

    def _begin_process(self, made: list[weakref.ref[Optimizer]]) -> None:
        self._made = made  # The optimizers that no recording has been shown yet.
        self._optimizers = FoundOptimizers()
        self._has_news = bool(made)
        self._has_dropped = self._has_new_optimizer = False
        _hooks.add(self)

    def _after_fork(self) -> None:
        """The child may be a rank. It inherits the optimizers that have been made, but none of the recording."""
        if not self._attempts.stood_down and self._attempts.recording is None:
            self._attempts.begin_process()
            self._begin_process([*self._made, *(item.reference for item in self._optimizers.items)])
        else:
            self._attempts.stood_down = True

    def _may_record(self) -> bool:
        """A child of a recorded process that only calls a model, as a reward server does, is left out."""
        return not self._attempts.stood_down and (not self._attempts.is_helper or self._has_news or is_distributed())

    def _adopt(self, module: nn.Module) -> None:
        with self._attempts.lock:
            follower = self._attempts.follower
            if self._attempts.stood_down or (follower and follower.knows(module) and not self._has_news):
                return  # Another thread was quicker.
            # A script that records itself is left to it. A loader's worker is no rank.
            if torch.utils.data.get_worker_info() is not None or any(
                isinstance(other, RunFollower) and other is not follower for other in _hooks.listeners()
            ):
                self._attempts.stood_down = True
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
            and not self._attempts.is_command()
            and self._attempts.options.get("if_exists") != "error"
        ):
            warn_once(f"process {os.getpid()} is not recorded: {error}")
            self._attempts.is_helper, self._attempts.stood_down = True, is_distributed()
            return
        self._attempts.stood_down = True
        if not self._attempts.has_recorded and isinstance(error, Error):  # Such as a path that another job has.
            say(str(error))
            raise SystemExit(2) from None
        if self._attempts.options.get("strict"):
            raise error
        say(f"no more models are looked for, after {type(error).__name__}: {error}")

    def _take_in(self, module: nn.Module) -> None:
        follower, has_new_optimizers = self._attempts.follower, bool(self._made)
        is_new = follower is None or not follower.knows(module)
        full = follower is not None and len(follower.names.roots()) >= _MOST_MODELS
        if follower and (has_new_optimizers or (is_new and not full)) and follower.is_between_steps():
            if has_new_optimizers or torch.is_grad_enabled():  # Otherwise it may be an evaluation, as of EMA weights.
                follower.close_step_if_ending()
            gc.collect()  # After a fold of a cross-validation, the next model gets the names of the last.
        self._release()
        while self._made:
            if (optimizer := self._made.pop(0)()) is not None:
                self._optimizers.add(optimizer, self._on_dropped)
        if follower and self._optimizers.items and not follower.has_optimizers():
            # The calls so far tried the model out. Training is a new attempt, which counts from 0.
            self._attempts.stop()
        if self._attempts.follower is None:
            self._has_news = False
            self._attempts.start(discovery.roots_of(module, self._optimizers.items), self._optimizers, self._on_dropped)
        elif self._attempts.follower.knows(module):
            pass
        elif len(self._attempts.follower.names.roots()) >= _MOST_MODELS:
            warn_once(f"the script uses more than {_MOST_MODELS} models, and the rest have no names in the trace")
        else:
            roots = discovery.roots_of(module, self._optimizers.items)
            self._attempts.follower.add_models([root for root in roots if not self._attempts.follower.knows(root)])
        if has_new_optimizers and self._attempts.follower:
            self._attempts.follower.follow_optimizers()
        self._has_news = bool(self._made) or self._has_dropped

    def _on_dropped(self) -> None:
        """A module or an optimizer has been freed. That may happen anywhere, since the garbage collector calls this."""
        self._has_dropped = self._has_news = True
        if self._attempts.is_live() and self._is_in_script() and self._attempts.lock.acquire(blocking=False):
            try:
                self._release()
            finally:
                self._attempts.lock.release()

    def _is_in_script(self) -> bool:
        frame = sys._getframe(2).f_back  # Where the script was when the weak reference called back.
        while frame is not None and not frame.f_code.co_filename.startswith(_PACKAGE):
            frame = frame.f_back
        return frame is None and not _hooks.in_backward() and not self._attempts.in_call()

    def _release(self) -> None:
        if self._has_dropped:
            self._has_dropped = False
            if self._attempts.follower:
                self._attempts.follower.release_dropped()
            else:
                self._optimizers.release_dropped(renumber=True)

    def _note_optimizer(self, optimizer: Optimizer) -> None:
        self._made.append(weakref.ref(optimizer))
        self._has_new_optimizer = self._attempts.has_updated
        self._has_news = True

    def _make_optimizer(self, make: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        """A scaler may skip the first updates, so an optimizer must be known before it steps."""
        make(optimizer, *args, **kwargs)
        self._note_optimizer(optimizer)
