"""Tells recordings about module calls, through one pair of global hooks, and about gradient scalers.

Hooks on the modules themselves would change the run: they take TransformerEncoderLayer off its fused path, and they are
pickled and deep-copied with the model. Backward hooks on modules change gradients, so there are none.
"""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Container
from types import FrameType
from typing import Any, Protocol

import torch
from torch import nn
from torch._C import _is_tracing
from torch.compiler import is_compiling

_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep
_COMPILE_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


class Listener(Protocol):
    def before_call(self, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None: ...
    def after_call(self, module: nn.Module, args: tuple[object, ...], output: object, caller: FrameType) -> None: ...
    def scaler_updates(self, optimizer_ids: Container[int]) -> None: ...


_lock = threading.Lock()
_listeners: tuple[Listener, ...] = ()
_undo: list[Callable[[], None]] = []


def add(listener: Listener) -> None:
    global _listeners
    with _lock:
        if not _listeners:
            warnings.filterwarnings("ignore", message=_COMPILE_WARNING)  # That extra call is how its output is seen.
            _undo.append(nn.modules.module.register_module_forward_pre_hook(_before).remove)
            _undo.append(nn.modules.module.register_module_forward_hook(_after, always_call=True).remove)
            _undo.append(_watch_scalers())
        _listeners = (*_listeners, listener)


def remove(listener: Listener) -> None:
    global _listeners
    with _lock:
        _listeners = tuple(other for other in _listeners if other is not listener)
        while _undo and not _listeners:
            _undo.pop()()


def keyword_arguments(caller: FrameType) -> object:
    """Torch does not pass them to a global pre-hook, so they are read from the frame that called it."""
    return caller.f_locals.get("kwargs")


def is_inside(frame: FrameType | None, outer: FrameType | None) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None


def source_line(caller: FrameType) -> str:
    """The nearest line outside PyTorch."""
    frame = caller
    while (file := frame.f_code.co_filename).startswith(_TORCH_DIRECTORY) and (outer := frame.f_back):
        frame = outer
    return f"{file}:{frame.f_lineno}"


def _watch_scalers() -> Callable[[], None]:
    """A scaler that skips an update never calls the optimizer, and has no hook. Returns what undoes the wrapping."""
    scaler_class: Any = torch.amp.GradScaler
    original = scaler_class.update

    @functools.wraps(original)
    def update(scaler: object, *args: object, **kwargs: object) -> object:
        for listener in _listeners:
            listener.scaler_updates(getattr(scaler, "_per_optimizer_states", ()))
        return original(scaler, *args, **kwargs)

    def undo() -> None:
        if scaler_class.update is update:
            scaler_class.update = original

    scaler_class.update = update
    return undo


def _forget_listeners() -> None:
    """A forked child, such as a DataLoader's worker, records nothing, and the lock may be held for good."""
    global _listeners, _lock
    _listeners, _lock = (), threading.Lock()


os.register_at_fork(after_in_child=_forget_listeners)


# Under torch.compile both hooks trace to nothing, so a compiled region stays one graph. Tracers get no real values.
def _before(module: nn.Module, args: tuple[object, ...]) -> None:
    if is_compiling() or _is_tracing():
        return
    for listener in _listeners:
        listener.before_call(module, args, sys._getframe(1))


def _after(module: nn.Module, args: tuple[object, ...], output: object) -> None:
    if is_compiling() or _is_tracing():
        return
    for listener in _listeners:
        listener.after_call(module, args, output, sys._getframe(1))
