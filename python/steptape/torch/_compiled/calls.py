"""Tells the probe of each call of a compiled graph, for the recording that uses the probe."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from ... import _native
from ..._messages import warn_once
from ..._signals import raise_if_from_handler
from .. import _compat
from .._hidden import hidden
from .._model.names import ModelNames, NamedModule
from .dynamo_graph import DynamoGraph
from .graphs import FirstCall, Graph
from .modules import id_of_module

_MOST_AWAITING_BACKWARD = 8192

Modules = tuple[NamedModule | None, ...]  # One for each call in a graph, and last the one that runs the graph.


@dataclass
class Region:
    """A call of one of Dynamo's graphs. The backend may run it as several of its own."""

    script: DynamoGraph | None
    arguments: Sequence[Any]
    frame: FrameType | None
    has_gradients: bool
    earlier: Graph | None = None


@dataclass(eq=False)
class Compiled:
    """One of a backend's graphs."""

    read: Callable[[FirstCall], Graph]
    is_backward: bool = False
    is_inductors: bool = False
    uses_cuda_graphs: bool = False
    constants: Sequence[torch.Tensor] = ()
    written: Sequence[int] = ()  # Which of its inputs.
    graphs: dict[Graph | None, Graph] = field(default_factory=dict)  # By its forward graph.


@dataclass
class _Bound:
    """A graph, for the modules that run it."""

    plan: _native.GraphPlan
    description: bytes | None = None


class Caller(NamedTuple):
    """What the recording lends."""

    running_module: Callable[[], NamedModule | None]  # The innermost one that hooks have seen, on this thread.
    report_fault: Callable[[Exception], None]


class _Forward(NamedTuple):
    graph: Graph
    modules: Modules


class OpenCall:
    def __init__(self, native: _native.OpenGraph, visible: int | None, written: Sequence[Any] | None) -> None:
        """`written` is None if the probe has no use for the results."""
        self._native, self._visible, self._written = native, visible, written

    def end(self, results: Any, *, raised: bool) -> None:
        values = results if self._written is not None and isinstance(results, list | tuple) else ()
        self._native.end(raised, values, len(values) if self._visible is None else self._visible, self._written or ())


class GraphCalls:
    def __init__(self, names: ModelNames, caller: Caller, *, records_ops: bool) -> None:
        self._names, self._records_ops = names, records_ops
        self._running, self._report = caller
        self._modules: weakref.WeakKeyDictionary[DynamoGraph, dict[tuple[int, ...], Modules]] = (
            weakref.WeakKeyDictionary()
        )
        self._bound: weakref.WeakKeyDictionary[Graph, dict[Modules, _Bound]] = weakref.WeakKeyDictionary()
        self._forwards: OrderedDict[int, _Forward] = OrderedDict()  # By the number of their autograd nodes.
        self._version = names.version

    def begin(self, compiled: Compiled, inputs: Sequence[Any], region: Region | None) -> OpenCall | None:
        try:
            return self._begin(compiled, inputs, region)
        except Exception as error:
            self._report(error)
            return None

    def _begin(self, compiled: Compiled, inputs: Sequence[Any], region: Region | None) -> OpenCall:
        if compiled.is_backward:
            node = _compat.number_of_running_node()
            forward, modules = self._forwards.get(node, (None, (None,)))
            graph = self._graph_of(
                compiled, FirstCall(forward.plan.script if forward else None, inputs, forward=forward)
            )
            has_gradients = True
        else:
            region = region or Region(None, (), None, torch.is_grad_enabled() or _compat.is_inside_autograd_function())
            has_gradients = region.has_gradients
            is_differentiated = has_gradients and _compat.is_inside_autograd_function()
            node = _compat.next_node_number() - 1 if is_differentiated else -1
            graph = self._graph_of(compiled, FirstCall(region.script, inputs, region.arguments, None, region.earlier))
            region.earlier, modules = graph, self._modules_of(graph.plan.script, region.frame)
            if is_differentiated:
                self._forwards[node] = _Forward(graph, modules)
                if len(self._forwards) > _MOST_AWAITING_BACKWARD:
                    self._forwards.popitem(last=False)
        if not graph.plan.script:
            modules = modules[-1:]
        bound = self._bind(graph, modules, is_forward=not compiled.is_backward)
        is_rerunnable = compiled.is_inductors and _native.is_rerunnable()
        if is_rerunnable and bound.description is None:
            bound.description = graph.description(modules)
        may_be_one_op = graph.why_one_op is not None or compiled.uses_cuda_graphs
        needs_values = is_rerunnable or may_be_one_op
        native = _native.OpenGraph(
            bound.plan,
            bytes([bool(named and (module := named.reference()) is not None and module.training) for named in modules]),
            graph.aten.sizes(inputs) if graph.aten else [],
            node,
            compiled.is_backward,
            has_gradients,
            may_be_one_op,
            graph.why_one_op,
            (bound.description or b"") if compiled.is_inductors and not graph.why_one_op else None,
            [*inputs, *compiled.constants] if needs_values else (),
        )
        saves = node >= 0 and not compiled.is_backward
        visible = (region.script.result_count if region and region.script else 1) if saves else None
        return OpenCall(native, visible, [inputs[place] for place in compiled.written] if needs_values else None)

    def _graph_of(self, compiled: Compiled, call: FirstCall) -> Graph:
        if graph := compiled.graphs.get(call.forward):
            return graph
        if call.script and not call.script.caller:
            call.script.caller = _native.source_lines()
        try:
            with hidden():
                graph = compiled.read(call)
        except Exception as error:
            raise_if_from_handler(error)
            self._report(error)
            graph = Graph("unknown_kernels=all" if compiled.is_inductors else None)
        if graph.why_one_op and self._records_ops:
            warn_once(
                f"a compiled graph is recorded as one op, since Steptape cannot read all its kernels: {graph.why_one_op}"
            )
        compiled.graphs[call.forward], graph.part = graph, call.part
        return graph

    def _modules_of(self, script: DynamoGraph | None, frame: FrameType | None) -> Modules:
        running = self._running()
        if script is None:
            return (running,)
        if self._version != self._names.version:
            self._version = self._names.version
            self._modules.clear()
            self._bound.clear()
        roots = script.finder.roots_in(frame)
        known = self._modules.setdefault(script, {})
        key = (*map(id, roots), id(running))
        modules = known.get(key)
        if modules is None or any(named and named.reference() is None for named in modules[:1]):
            modules = known[key] = self._find_modules(script, roots, running)
        return modules

    def _find_modules(self, script: DynamoGraph, roots: list[nn.Module | None], running: NamedModule | None) -> Modules:
        """A module that has the name of the one around it is wrapped by that, which is recorded in its place."""
        modules: list[NamedModule | None] = []
        for call in script.calls:
            named = self._names.with_id(id_of_module(call.locator, roots))
            outer = call.parent
            while outer >= 0 and modules[outer] is None:
                outer = script.calls[outer].parent
            around = modules[outer] if outer >= 0 else running
            modules.append(None if named and around and around.name == named.name else named)
        return (*modules, running)

    def _bind(self, graph: Graph, modules: Modules, *, is_forward: bool) -> _Bound:
        known = self._bound.setdefault(graph, {})
        if (bound := known.get(modules)) is None:
            bound = known[modules] = _Bound(graph.plan.for_modules(modules, is_forward=is_forward))
        return bound
