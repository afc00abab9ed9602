"""Tells recordings about module calls, through one pair of global hooks.

Hooks on the modules themselves would change the run: they take TransformerEncoderLayer off its fused path, and they are
pickled and deep-copied with the model. Backward hooks on modules change gradients, so there are none.
"""

import os
import sys
import threading
import warnings
from types import FrameType
from typing import Protocol

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

_TORCH_DIRECTORY = os.path.dirname(torch.__file__) + os.sep
_COMPILE_WARNING = r"Using `torch\.compile\(module\)` when there are global hooks"


class Listener(Protocol):
    def before_call(self, module: nn.Module, args: tuple[object, ...], caller: FrameType) -> None: ...
    def after_call(self, module: nn.Module, args: tuple[object, ...], output: object, caller: FrameType) -> None: ...


_lock = threading.Lock()
_listeners: tuple[Listener, ...] = ()
_handles: list[RemovableHandle] = []


def add(listener: Listener) -> None:
    global _listeners
    with _lock:
        if not _listeners:
            warnings.filterwarnings("ignore", message=_COMPILE_WARNING)  # That extra call is how its output is seen.
            _handles.append(nn.modules.module.register_module_forward_pre_hook(_before))
            _handles.append(nn.modules.module.register_module_forward_hook(_after, always_call=True))
        _listeners = (*_listeners, listener)


def remove(listener: Listener) -> None:
    global _listeners
    with _lock:
        _listeners = tuple(other for other in _listeners if other is not listener)
        while _handles and not _listeners:
            _handles.pop().remove()


def keyword_arguments(caller: FrameType) -> object:
    """Torch does not pass them to a global pre-hook, so they are read from the frame that called it."""
    return caller.f_locals.get("kwargs")


def source_line(caller: FrameType) -> str:
    """The nearest line outside PyTorch."""
    frame = caller
    while frame.f_code.co_filename.startswith(_TORCH_DIRECTORY) and frame.f_back is not None:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


# Under torch.compile both hooks trace to nothing, so a compiled region stays one graph. Tracers get no real values.
def _before(module: nn.Module, args: tuple[object, ...]) -> None:
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return
    for listener in _listeners:
        listener.before_call(module, args, sys._getframe(1))


def _after(module: nn.Module, args: tuple[object, ...], output: object) -> None:
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return
    for listener in _listeners:
        listener.after_call(module, args, output, sys._getframe(1))
