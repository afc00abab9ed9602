"""Tells recordings about module calls, optimizers, gradient scalers and CUDA graphs, through global hooks.

Hooks on the modules themselves would change the run: they take TransformerEncoderLayer off its fused path, and they are
pickled and deep-copied with the model. Backward hooks on modules change gradients, so there are none.
"""

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from .. import _native
from .._source import installed_folders, text_of_line
from . import _compat, _loaders
from ._compat import backward_pass_id, uncompiled

# No op has its line in these files. The last is what torch.fx generates.
FRAMEWORK = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    "<eval_with_key>",
)
_native.set_library_prefixes(FRAMEWORK, [*installed_folders(), "<frozen "], text_of_line)

Closure = Callable[[], object]


class Listener:
    """Hears of every call on every thread, and by default does nothing."""

    finds_losses = False  # Whether it has a use for `backward_ended`.

    def before_call(self, module: nn.Module, args: tuple[object, ...]) -> None:
        """It is also called under torch.jit.trace. Asking about that, or for `module_call_frame`, is slow."""

    def after_call(self, module: nn.Module, args: tuple[object, ...], output: object) -> None: ...
    def before_graph(self, inputs: Sequence[object]) -> None: ...
    def after_graph(self) -> None: ...
    def follows_other_threads(self) -> bool:
        """Whether a thread other than this one may call its models now."""
        return False

    def backward_begins(self) -> None: ...
    def backward_ended(self, loss: torch.Tensor) -> None:
        """For a pass that began with one number, once `_losses.watch` has been called."""

    def before_write(self) -> None:
        """An op is about to write to a parameter that the probe watches."""

    def before_update(self, optimizer: Optimizer, closure: Closure | None, caller: FrameType) -> Closure | None:
        """Returns the closure to use instead."""
        return None

    def after_update(self, optimizer: Optimizer, caller: FrameType) -> None: ...
    def scaler_updates(self, scaler: Any) -> None: ...
    def capture_begins(self, graph: torch.cuda.CUDAGraph) -> None: ...
    def capture_ends(self, graph: torch.cuda.CUDAGraph) -> None: ...
    def replay(self, graph: torch.cuda.CUDAGraph, launch: Callable[[], object]) -> None:
        """It must call `launch`, once."""
        launch()

    def warming_up(self) -> contextlib.AbstractContextManager[None]:
        """It goes around `torch.cuda.make_graphed_callables`."""
        return contextlib.nullcontext()


_lock = threading.Lock()
_listeners: tuple[Listener, ...] = ()
_undo: list[Callable[[], None]] = []
_module_hooks: list[tuple[dict[int, object], int, object]] = []  # Each with its table and its key there.


def add(listener: Listener) -> None:
    global _listeners
    with _lock:
        if not _undo:
            _hook_modules()
            _undo.append(_unhook_modules)
            _undo.append(wrap(torch.export, "export", _export))
            _undo.append(register_optimizer_step_pre_hook(_before_update).remove)
            _undo.append(register_optimizer_step_post_hook(_after_update).remove)
            if _compat.has_any_global_hook:
                _undo.append(wrap(nn.modules.module, _compat.ANY_GLOBAL_HOOK, _has_hooks_of_others))
            _undo.append(wrap(torch.cuda.CUDAGraph, "capture_begin", _begin_capture))
            _undo.append(wrap(torch.cuda.CUDAGraph, "capture_end", _end_capture))
            _undo.append(wrap(torch.cuda.CUDAGraph, "replay", _replay))
            _undo.append(wrap(torch.cuda, "make_graphed_callables", _make_graphed_callables))
            _undo.append(wrap(torch.utils.data.DataLoader, "__iter__", _loaders.begin_pass))
            _hook_scalers()
        _listeners = (*_listeners, listener)


def remove(listener: Listener) -> None:
    global _listeners
    with _lock:
        _listeners = tuple(other for other in _listeners if other is not listener)
        while _undo and not _listeners:
            _undo.pop()()


def listeners() -> tuple[Listener, ...]:
    return _listeners


def _with_newcomers() -> Iterator[Listener]:
    """A listener may start a recording, which must hear of the same call, and only once."""
    earlier = _listeners
    yield from earlier
    yield from (listener for listener in _listeners if listener not in earlier)


def before_graph(inputs: Sequence[object]) -> None:
    for listener in _with_newcomers():
        listener.before_graph(inputs)


def after_graph() -> None:
    for listener in _listeners:
        listener.after_graph()


@uncompiled
def backward_begins() -> None:
    for listener in _listeners:
        listener.backward_begins()


@uncompiled
def before_write() -> None:
    for listener in _listeners:
        listener.before_write()


def in_backward() -> bool:
    return backward_pass_id() != -1


def is_inside(frame: FrameType | None, outer: FrameType | None) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None


def _hook_modules() -> None:
    """The hooks get the same keys each time, because compiled modules are guarded on them.

    With new keys each recording would compile a model again, until Dynamo reached its limit and ran it eagerly.
    """
    if not _module_hooks:
        before = nn.modules.module.register_module_forward_pre_hook(_before).id
        after = nn.modules.module.register_module_forward_hook(_after, always_call=True).id
        _module_hooks.extend(
            (t, key, t[key]) for t in _compat.global_hook_tables() for key in (before, after) if key in t
        )
    for table, key, value in _module_hooks:
        table[key] = value


def _unhook_modules() -> None:
    for table, key, _ in _module_hooks:
        table.pop(key, None)


@contextlib.contextmanager
def out_of_dynamos_sight() -> Iterator[bool]:
    """With a global hook, Dynamo traces modules another way, which reorders a graph's inputs and so misses caches.

    It gives whether the hooks are hidden. If the script has global hooks of its own, Dynamo goes that way in any case.
    The hooks are those of the whole process, so they also stay if another thread needs them.
    """
    with _lock:
        hides = bool(_undo) and not _has_hooks_of_others(None) and not _compat.guards_on_empty_hook_tables()
        hides = hides and all(key in table for table, key, _ in _module_hooks)
        hides = hides and not any(listener.follows_other_threads() for listener in _listeners)
        if hides:
            _unhook_modules()
    try:
        yield hides
    finally:
        with _lock:
            if hides and _undo:
                _hook_modules()


def wrap(owner: object, name: str, wrapper: Callable[..., object]) -> Callable[[], None]:
    """`wrapper` gets the original before its arguments. Returns what undoes the wrapping."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args: object, **kwargs: object) -> object:
        return wrapper(original, *args, **kwargs)

    def undo() -> None:
        if getattr(owner, name) is wrapped:
            setattr(owner, name, original)

    setattr(owner, name, _compat.never_traced(wrapped, with_callees=False))
    return undo


class _ScalerThread(threading.local):
    updating = False


_scaler_thread = _ScalerThread()


def _hook_scalers() -> None:
    """Subclasses such as ShardedGradScaler have an `update` of their own, and may be defined at any time."""

    def hook(kind: type[object]) -> None:
        if "update" in vars(kind):
            _undo.append(wrap(kind, "update", _update_scaler))
        for subclass in kind.__subclasses__():
            hook(subclass)

    base: Any = torch.amp.GradScaler
    hook(base)
    base.__init_subclass__ = classmethod(hook)
    _undo.append(lambda: delattr(base, "__init_subclass__"))


def _update_scaler(update: Callable[..., object], scaler: object, /, *args: object, **kwargs: object) -> object:
    """A scaler that skips an update never calls the optimizer, and has no hook."""
    if _scaler_thread.updating:  # A subclass is calling its base.
        return update(scaler, *args, **kwargs)
    _scaler_updates(scaler)
    _scaler_thread.updating = True
    try:
        return update(scaler, *args, **kwargs)
    finally:
        _scaler_thread.updating = False


def _begin_capture(begin: Callable[..., object], graph: Any, /, *args: object, **kwargs: object) -> None:
    begin(graph, *args, **kwargs)
    for listener in _listeners:
        listener.capture_begins(graph)


def _end_capture(end: Callable[..., object], graph: Any, /) -> None:
    try:
        for listener in _listeners:
            listener.capture_ends(graph)
    finally:
        end(graph)


def _replay(replay: Callable[..., object], graph: Any, /) -> None:
    launch: Callable[[], object] = functools.partial(replay, graph)
    for listener in _listeners:
        launch = functools.partial(listener.replay, graph, launch)
    launch()


def _make_graphed_callables(make: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    with contextlib.ExitStack() as stack:
        for listener in _listeners:
            stack.enter_context(listener.warming_up())
        return make(*args, **kwargs)


def _has_hooks_of_others(_: object) -> bool:
    """torch.compile warns of global hooks. The script should get that warning only for its own."""
    own = {key for _, key, _ in _module_hooks}
    return any(table.keys() - own for table in _compat.global_hook_tables())


def _export(export: Callable[..., object], /, *args: object, **kwargs: object) -> object:
    """A strict export fails if there is any global module hook."""
    _unhook_modules()
    try:
        return export(*args, **kwargs)
    finally:
        with _lock:
            if _undo:
                _hook_modules()


def _forget_listeners() -> None:
    """A forked child, such as a DataLoader's worker, records nothing, and the lock may be held for good."""
    global _listeners, _lock
    _listeners, _lock = (), threading.Lock()


os.register_at_fork(after_in_child=_forget_listeners)


def module_call_frame() -> FrameType:
    """The frame in which torch runs a module's hooks and its forward. Call it directly from `before_call`."""
    return sys._getframe(3)


# Where Dynamo does see these two, they trace to nothing, so a compiled region stays one graph.
@_compat.never_traced
def _before(module: nn.Module, args: tuple[object, ...]) -> None:
    if is_compiling():
        return
    earlier = _listeners  # As in _with_newcomers, which would be too slow here.
    for listener in earlier:
        listener.before_call(module, args)
    if _listeners is not earlier:
        for listener in _listeners:
            if listener not in earlier:
                listener.before_call(module, args)


@_compat.never_traced
def _after(module: nn.Module, args: tuple[object, ...], output: object) -> None:
    if is_compiling():
        return
    for listener in _listeners:
        listener.after_call(module, args, output)


# A compiled optimizer must still end its step, so these two are kept from the compiler instead.
@uncompiled
def _before_update(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    closure = given = args[1] if len(args) > 1 else kwargs.get("closure")
    for listener in _with_newcomers():
        closure = (
            listener.before_update(optimizer, closure if callable(closure) else None, _compat.optimizer_step_frame())
            or closure
        )
    if closure is given:
        return None
    return ((args[0], closure, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": closure})


@uncompiled
def _after_update(optimizer: Optimizer, args: object, kwargs: object) -> None:
    for listener in _listeners:
        listener.after_update(optimizer, _compat.optimizer_step_frame())


@uncompiled
def _scaler_updates(scaler: object) -> None:
    for listener in _listeners:
        listener.scaler_updates(scaler)
