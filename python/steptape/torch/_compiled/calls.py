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
from .plan import Context

_MOST_AWAITING_BACKWARD = 8192

Modules = tuple[NamedModule | None, ...]  # As in Context.


@dataclass
class Region:
    """A call of one of Dynamo's graphs. The backend may run it as several of its own."""

    script: DynamoGraph | None
    arguments: Sequence[Any]
    frame: FrameType | None
    has_gradients: bool = field(
        default_factory=lambda: torch.is_grad_enabled() or _compat.is_inside_autograd_function()
    )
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
    """A graph, in one context."""

    plan: _native.GraphPlan
    description: bytes | None = None


class Caller(NamedTuple):
    """What the recording lends."""

    running_module: Callable[[], NamedModule | None]  # The innermost one that hooks have seen, on this thread.
    report_fault: Callable[[Exception], None]


class GraphCalls:
    def __init__(self, names: ModelNames, caller: Caller, *, records_ops: bool) -> None:
        self._names, self._records_ops = names, records_ops
        self._running, self._report = caller
        self._modules: weakref.WeakKeyDictionary[DynamoGraph, dict[tuple[int, ...], Modules]] = (
            weakref.WeakKeyDictionary()
        )
        self._bound: weakref.WeakKeyDictionary[Graph, dict[Context, _Bound]] = weakref.WeakKeyDictionary()
        self._forwards: OrderedDict[int, tuple[Graph, Context]] = (
            OrderedDict()
        )  # By the number of their autograd nodes.
        self._version = names.version

    def run(self, compiled: Compiled, inputs: Sequence[Any], region: Region | None, launch: Callable[[], Any]) -> Any:
        """Calls `launch`, whatever else goes wrong."""
        try:
            call = self._prepare(compiled, inputs, region)
        except Exception as error:
            self._report(error)
            call = None
        return launch() if call is None else _native.run_graph(launch, **call)

    def _prepare(self, compiled: Compiled, inputs: Sequence[Any], region: Region | None) -> dict[str, Any]:
        """The arguments of `run_graph`."""
        visible, has_gradients = None, True
        if compiled.is_backward:
            node = _compat.number_of_running_node()
            forward, context = self._forwards.get(node, (None, Context()))
            script = forward.plan.script if forward else None
            graph = self._graph_of(compiled, FirstCall(script, inputs, forward=forward))
        else:
            region = region or Region(None, (), None)
            has_gradients = region.has_gradients
            node = _compat.next_node_number() - 1 if has_gradients and _compat.is_inside_autograd_function() else -1
            graph = self._graph_of(compiled, FirstCall(region.script, inputs, region.arguments, None, region.earlier))
            region.earlier = graph
            context = Context(self._modules_of(graph.plan.script, region.frame), _native.source_lines())
            if node >= 0:
                visible = region.script.result_count if region.script else 1
                self._forwards[node] = graph, context
                if len(self._forwards) > _MOST_AWAITING_BACKWARD:
                    self._forwards.popitem(last=False)
        bound = self._bind(graph, context, is_forward=not compiled.is_backward)
        is_rerunnable = compiled.is_inductors and _native.is_rerunnable()
        if is_rerunnable and bound.description is None:
            bound.description = graph.description(context)
        may_be_one_op = graph.why_one_op is not None or compiled.uses_cuda_graphs
        needs_values = is_rerunnable or may_be_one_op
        modules = (named.reference() if named else None for named in context.modules)
        return {
            "plan": bound.plan,
            "training": bytes([module is not None and bool(module.training) for module in modules]),
            "sizes": graph.aten.sizes(inputs) if graph.aten else [],
            "node": node,
            "is_backward": compiled.is_backward,
            "has_gradients": has_gradients,
            "may_be_one_op": may_be_one_op,
            "why_one_op": graph.why_one_op,
            "description": (bound.description or b"") if compiled.is_inductors and not graph.why_one_op else None,
            "arguments": [*inputs, *compiled.constants] if needs_values else None,
            "written": [inputs[place] for place in compiled.written] if needs_values else [],
            "visible": visible,
        }

    def _graph_of(self, compiled: Compiled, call: FirstCall) -> Graph:
        if graph := compiled.graphs.get(call.forward):
            return graph
        try:
            with hidden():
                graph = compiled.read(call)
        except Exception as error:
            raise_if_from_handler(error)
            self._report(error)
            graph = Graph("unknown_kernels=all" if compiled.is_inductors else None)
        if graph.why_one_op and self._records_ops:
            warn_once(f"a compiled graph is recorded as one op, for kernels that cannot be read: {graph.why_one_op}")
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

    def _bind(self, graph: Graph, context: Context, *, is_forward: bool) -> _Bound:
        known = self._bound.setdefault(graph, {})
        if (bound := known.get(context)) is None:
            bound = known[context] = _Bound(graph.plan.in_context(context, is_forward=is_forward))
        return bound
