"""Hooks into torch.compile: where Dynamo hands a graph to its backend, and where the backend's graphs run.

The hooks are set when Steptape is imported, because a graph's modules and lines are known only while it is compiled.
They change no graph, guard or cache key, and without a recording they only pass their calls on.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

from torch import fx

from ... import _native
from ..._imports import after_import
from ..._kinds import ScopeKind
from ..._messages import warn_once
from ..._signals import raise_if_from_handler
from .. import _compat, _hooks
from .calls import Compiled, GraphCalls, Region
from .dynamo_graph import DynamoGraph
from .graphs import EagerAtenGraph, ScriptGraph
from .inductor_graph import read_inductor_graph
from .modules import ModuleFinder
from .notes import FreshNotes

_MOST_FRAMES_TO_CALLER = 8


class _Thread(threading.local):
    region: Region | None = None
    is_in_graph = False
    hides_hooks = False


_thread = _Thread()
_recorded: GraphCalls | None = None
_fresh_notes: dict[int, FreshNotes] = {}  # These two go by the id of Inductor's graph.
_inductor_graphs: dict[int, Compiled] = {}


@functools.cache
def install() -> None:
    """Importing Dynamo takes seconds, so this waits for the script to do that."""
    hooks: dict[_compat.CompilerPart, Callable[..., object]] = {
        _compat.BACKEND_CALL: _call_backend,
        _compat.GUARD_BUILDER: _build_guards,
        _compat.COMPILATION: _around_compilation,
        _compat.INDUCTOR_GRAPH_INIT: _make_inductor_graph,
        _compat.INDUCTOR_GRAPH_CALL: _call_inductor_graph,
        _compat.AOT_EAGER_COMPILER: _make_aten_graph,
    }
    for place, hook in hooks.items():
        after_import(place.module, functools.partial(_wrap, place, hook))


def attach(calls: GraphCalls) -> Callable[[], None]:
    """Sends the calls of compiled graphs to `calls`, and returns a function that stops sending them.

    That function holds `calls` weakly, because `calls` refers to its recording. A reference cycle would keep a closed
    recording alive, and the probe would then record no ops in a forked child.
    """
    global _recorded
    _recorded, reference = calls, weakref.ref(calls)

    def detach() -> None:
        global _recorded
        if _recorded is reference():
            _recorded = None

    return detach


def is_in_graph() -> bool:
    """Whether this thread is running a graph that the probe follows."""
    return _thread.is_in_graph


def _wrap(place: _compat.CompilerPart, hook: Callable[..., object]) -> None:
    if (owner := place.owner()) is not None:
        _hooks.wrap(owner, place.name, hook)


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    """For what reads the compiler's private state. If that has changed, Steptape sees less, and the run goes on."""
    try:
        yield
    except Exception as error:
        raise_if_from_handler(error)
        if _hooks.listeners():
            warn_once(f"compiled code may be recorded with less detail, after {type(error).__name__}: {error}")


@contextlib.contextmanager
def _around_compilation(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        with _optional():
            trigger = _compat.trigger_of_callbacks(arguments)
            if trigger != _compat.CUDA_GRAPH_TRIGGER:
                _native.enter_scope(ScopeKind.OPAQUE, "", "", "")
                stack.callback(_native.leave_scope, ScopeKind.OPAQUE)
            if trigger == _compat.TRACING_TRIGGER:
                stack.callback(setattr, _thread, "hides_hooks", _thread.hides_hooks)
                _thread.hides_hooks |= stack.enter_context(_hooks.out_of_dynamos_sight())
        stack.enter_context(original(*arguments, **keywords))
        yield


def _build_guards(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
    """The hooks are back by the time that the compiled code runs."""
    if _thread.hides_hooks:
        with _optional():
            _compat.drop_guards_on_global_hooks(arguments)
    original(*arguments, **keywords)


def _call_backend(
    original: Callable[..., Any], output: Any, module: fx.GraphModule, *more: Any, **keywords: Any
) -> Any:
    traced = script = None
    with _optional():
        if traced := _compat.traced_frame_of(output):
            finder = ModuleFinder(traced.locals, traced.globals)
            script = DynamoGraph(module, finder)
            finder.end_tracing()
    function = original(output, module, *more, **keywords)
    with _optional():
        if traced:
            function = _compat.ready_to_call(function)
            runs_as_it_is = function is module or getattr(function, "__self__", None) is module
            own = Compiled(functools.partial(ScriptGraph, module)) if script and runs_as_it_is else None
            return _region(function, script, own, traced.code)
    return function


def _region(function: Callable[..., Any], script: DynamoGraph | None, own: Compiled | None, code: CodeType) -> Any:
    def run(*arguments: Any, **keywords: Any) -> Any:
        if not _hooks.listeners():
            return function(*arguments, **keywords)
        outer = _thread.region
        try:
            _thread.region = Region(script, arguments, _caller(code))
            _hooks.before_graph(arguments)
            return _run(own, arguments, lambda: function(*arguments, **keywords))
        finally:
            _thread.region = outer
            _hooks.after_graph()

    return run


def _caller(code: CodeType) -> FrameType | None:
    """Dynamo runs a rewritten copy of the function that it traced."""
    frame: FrameType | None = sys._getframe(1)
    for _ in range(_MOST_FRAMES_TO_CALLER):
        if frame is None or (frame.f_code.co_name == code.co_name and frame.f_code.co_filename == code.co_filename):
            return frame
        frame = frame.f_back
    return None


@_compat.never_traced
def _run(compiled: Compiled | None, inputs: Sequence[Any], launch: Callable[[], Any]) -> Any:
    recorded = _recorded
    if compiled is None or recorded is None or not _hooks.listeners() or _native.is_hidden():
        return launch()
    was_in_graph = _thread.is_in_graph
    try:
        _thread.is_in_graph = True
        return recorded.run(compiled, inputs, _thread.region, launch)
    finally:
        _thread.is_in_graph = was_in_graph


def _make_inductor_graph(original: Callable[..., Any], graph: Any, *arguments: Any, **keywords: Any) -> None:
    original(graph, *arguments, **keywords)
    with _optional():  # Without notes, the graph is read as if it came from a cache.
        _fresh_notes[id(graph)] = FreshNotes(*_compat.lowered_graph(arguments))
        weakref.finalize(graph, _fresh_notes.pop, id(graph), None)


@_compat.never_traced
def _call_inductor_graph(original: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
    if not _hooks.listeners():
        return original(graph, inputs)
    compiled = _inductor_graphs.get(id(graph)) or _meet(graph)
    if _thread.region or compiled is None or compiled.is_backward:
        return _run(compiled, inputs, lambda: original(graph, inputs))
    try:  # Dynamo compiled it before Steptape was imported.
        _hooks.before_graph(inputs)
        return _run(compiled, inputs, lambda: original(graph, inputs))
    finally:
        _hooks.after_graph()


def _meet(graph: Any) -> Compiled | None:
    key, reference = id(graph), weakref.ref(graph)
    with _optional():
        _inductor_graphs[key] = Compiled(
            lambda call: read_inductor_graph(reference(), call, _fresh_notes.get(key)),
            is_inductors=True,
            constants=[*_compat.constants_of(graph).values()],
            **_compat.facts_of_inductor_graph(graph),
        )
        weakref.finalize(graph, _inductor_graphs.pop, key, None)
    return _inductor_graphs.get(key)


def _make_aten_graph(original: Callable[..., Any], module: fx.GraphModule, *more: Any, **keywords: Any) -> Any:
    function = original(module, *more, **keywords)
    if not _compat.is_plain_boxed_function(function):
        return function
    is_backward = any(node.name.startswith("tangents") for node in module.graph.find_nodes(op="placeholder"))
    compiled = Compiled(functools.partial(EagerAtenGraph, module), is_backward)

    @functools.wraps(function)
    def run(inputs: list[Any]) -> Any:
        return _run(compiled, inputs, lambda: function(inputs))

    return run
