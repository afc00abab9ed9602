"""The three kinds of compiled graph: Inductor's, one of ATen ops that Python runs, and Dynamo's own."""

from __future__ import annotations

import ast
import functools
import json
import re
from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import _compat
from .._model.names import NamedModule
from .._model.parts import local_of
from . import markers, notes
from .aten_graph import AtenGraph
from .buffers import BufferMatch
from .dynamo_graph import DynamoGraph
from .kernels import Kernels, Share
from .origins import Origins
from .plan import Origin, Plan, PlannedOp, PlannedResult, PlannedSite
from .wrapper import Content, Site, Wrapper

_COMMENT = re.compile(r"^\s*#.*$", re.MULTILINE)
_CODE = "_steptape_code"


class FirstCall(NamedTuple):
    """What is known about a graph when it is first run."""

    script: DynamoGraph | None  # None if it was compiled before Steptape was imported.
    inputs: Sequence[Any]
    script_inputs: Sequence[Any] = ()
    forward: Graph | None = None  # For a backward graph.
    earlier: Graph | None = None  # The part that DDP has split off before it.

    @property
    def part(self) -> int:
        """Which of those parts it is. Several may have the same code."""
        return self.forward.part if self.forward else self.earlier.part + 1 if self.earlier else 0


class Graph:
    """As it stands, it is one op."""

    def __init__(self, why_one_op: str | None = None) -> None:
        self.why_one_op = why_one_op
        self.part = 0
        self.plan = Plan(0, None, [])
        self.aten: AtenGraph | None = None
        self.origins: dict[int, int] = {}
        self.op_of_origin: dict[int, int] = {}

    def description(self, modules: Sequence[NamedModule | None]) -> bytes | None:
        """What a rerun executes, unless the graph's ops go into the recipe one by one."""
        return None


class ScriptGraph(Graph):
    """For the backend "eager", which runs Dynamo's graph as it is."""

    def __init__(self, module: fx.GraphModule, script: DynamoGraph) -> None:
        super().__init__()
        code, names = _mark_assignments(module)
        ops = [script.by_name.get(name) for name in names]
        for subgraph in (
            each for each in module.modules() if isinstance(each, fx.GraphModule)
        ):  # Such as the inside of a checkpoint.
            numbers = script.in_subgraph.get(id(subgraph), {})
            for node in (node for node in subgraph.graph.nodes if node.op.startswith("call")) if numbers else ():
                markers.mark_interpreted(node, code + len(ops))
                ops.append(numbers.get(node.name))
        sites = [PlannedSite([PlannedOp(Origin(op))] if op is not None and script.ops[op].label else []) for op in ops]
        site_of = {op: number for number, op in enumerate(ops)}
        for number, call in reversed([*enumerate(script.calls)]):
            if call.result is not None and call.result in site_of:
                sites[site_of[call.result]].results.append(PlannedResult(number, 0))
        self.plan = Plan(code, script, sites)


class _TracedGraph(Graph):
    aten: AtenGraph

    def __init__(self, aten: AtenGraph, call: FirstCall, noted: Mapping[str, int]) -> None:
        super().__init__()
        self.aten, self._call = aten, call._replace(inputs=(), script_inputs=())
        self._unsure: set[int] = set()
        if script := call.script:
            known = {aten.by_name[name]: op for name, op in noted.items() if name in aten.by_name}
            origins = Origins(aten, script, known | self._origins_of_inputs(call, script))
            primals = call.forward.aten.inputs if call.forward and call.forward.aten else []
            pairs = zip(
                aten.result_nodes(), [call.forward.origins.get(node) for node in primals if call.forward], strict=False
            )
            gradients = {node: op for node, op in pairs if node is not None and op is not None}
            origins.complete(max(call.earlier.origins.values(), default=0) if call.earlier else 0, gradients)
            self.origins, self._unsure = origins.of, origins.unsure

    def _origins_of_inputs(self, call: FirstCall, script: DynamoGraph) -> dict[int, int]:
        aten = self.aten
        if not call.forward or not (forward := call.forward.aten):
            given = {_identity(value): op for value, op in zip(call.script_inputs, script.inputs, strict=False)}
            pairs = zip(aten.inputs, map(_identity, call.inputs), strict=False)
            return {node: given[identity] for node, identity in pairs if identity and identity in given}
        # The forward graph's last tensors are the saved ones.
        saved = [n for n in aten.inputs if aten.nodes[n].dtype and not aten.nodes[n].name.startswith("tangents")]
        results = [n for n in forward.result_nodes() if n is not None and forward.nodes[n].dtype]
        in_order = dict(zip(saved[::-1], results[::-1], strict=False))
        same = {node: forward.by_name.get(aten.nodes[node].name, in_order.get(node)) for node in saved}
        found = {
            node: call.forward.origins.get(forward.base(other)) for node, other in same.items() if other is not None
        }
        return {node: op for node, op in found.items() if op is not None}

    def _origin(self, node: int | None) -> Origin:
        if node is None:
            return Origin(None)
        op, script = self.origins.get(node), self._call.script
        return Origin(
            op if script and op is not None and script.ops[op].label else None,
            self.aten.nodes[node].label,
            node not in self._unsure,
        )

    def _finish(self, code: int, sites: list[PlannedSite], first_result: int) -> None:
        ops = [op for site in sites for op in site.ops]
        for number, op in enumerate(ops):
            self.op_of_origin |= {each.op: number for each in op.fused if each.op is not None}
        self.op_of_origin |= {op.origin.op: number for number, op in enumerate(ops) if op.origin.op is not None}
        for op in ops if self._call.forward else ():
            op.forward = self._call.forward.op_of_origin.get(op.origin.op, -1)  # type: ignore[arg-type,union-attr]
        self.plan = Plan(code, self._call.script, sites, first_result)

    def _first_result(self) -> int | None:
        """The loss, if the graph returns one."""
        visible = self._call.script.result_count if self._call.script else 1
        floats = [n for n in self.aten.result_nodes()[:visible] if n is not None and "f" in self.aten.nodes[n].dtype]
        return self.aten.base(min(floats, key=lambda node: bool(self.aten.nodes[node].shape))) if floats else None

    def _module_results(self, *, with_views: bool) -> list[tuple[int, int]]:
        """Each module call, inner ones first, with the node that has the elements of what it returns."""
        script, nodes = self._call.script, self.aten.nodes
        if not script or self._call.forward:
            return []
        last = {
            op: number
            for number, op in sorted(self.origins.items())
            if nodes[number].dtype == script.ops[op].dtype
            and (nodes[number].shape == script.ops[op].shape if with_views else not nodes[number].is_view)
        }
        found = []
        for number, call in reversed([*enumerate(script.calls)]):
            op = call.result
            while op is not None and op not in last and script.ops[op].passes_on and script.ops[op].inputs:
                op = script.ops[op].inputs[0]
            if op in last and last[op] not in self._unsure and script.ops[op].label:
                found.append((number, last[op]))
        return sorted(found, key=lambda pair: pair[1])

    def _result(self, call: int, node: int, tensor: int) -> PlannedResult:
        script = self._call.script
        assert script
        shape = script.ops[script.calls[call].result or 0].shape or ()
        symbols = self.aten.symbols()
        sizes = [int(size) if size.isdigit() else -2 - symbols.index(size) if size in symbols else -1 for size in shape]
        return PlannedResult(call, tensor, None if shape == self.aten.nodes[node].shape else sizes)


class EagerAtenGraph(_TracedGraph):
    """For the backend "aot_eager"."""

    def __init__(self, module: fx.GraphModule, call: FirstCall) -> None:
        text = _compat.text_of_graph(module)
        super().__init__(AtenGraph(text), call, notes.FreshNotes(module, {}).resolve(call.script).origins)
        code, names = _mark_assignments(module)
        nodes = [self.aten.by_name.get(name) for name in names]
        sites = [PlannedSite([PlannedOp(self._origin(node))]) for node in nodes]
        site_of = {node: number for number, node in enumerate(nodes)}
        for number, node in self._module_results(with_views=True):
            sites[site_of[node]].results.append(self._result(number, node, 0))
        first = self._first_result()
        if first is not None and self.aten.nodes[first].op == "getitem":
            first = self.aten.nodes[first].inputs[0]
        self._finish(code, sites, -1 if first is None else site_of.get(first, -1))


class InductorGraph(_TracedGraph):
    def __init__(
        self, wrapper: Wrapper, code: int, text: str, call: FirstCall, noted: notes.Notes, constants: Sequence[str]
    ) -> None:
        """`constants` has the names of the tensors that the graph holds. A rerun gets them after its inputs."""
        aten = AtenGraph(text)
        super().__init__(aten, call, noted.origins)
        symbols = dict(zip(aten.symbols(), aten.sizes(call.inputs), strict=True))
        match = BufferMatch(wrapper, aten, symbols, noted.buffers)
        kernels = Kernels(wrapper, aten, match, call.script, self.origins)
        self._constants, self._small_constants = list(constants), noted.constants
        self._ops: list[dict[str, Any]] = []
        self._guesses: list[int | None] = []
        sites: list[PlannedSite] = []
        writers: dict[int | None, tuple[Content, int]] = {}  # By node: its buffer, and the op that writes that.
        for number, site in enumerate(wrapper.sites):
            shares = kernels.shares_of(site)
            ops = [self._share(site, share, kernels.effects_of(share)) for share in shares]
            if not site.is_kernel:
                ops = [self._fallback(site, match.op_nodes.get(number))]
            sites.append(PlannedSite(ops, site.is_kernel, site.has_out))
            for index, writes in enumerate([share.writes for share in shares] or [site.writes[:1]]):
                writers |= {c.node: (c, len(self._ops) - len(ops) + index) for c in writes if ops and _is_certain(c)}
        for number, node in self._module_results(with_views=False):
            if node in writers:
                content = writers[node][0]
                sites[content.site or 0].results.append(self._result(number, node, content.position))
        self._finish(code, sites, writers.get(self._first_result(), (None, -1))[1])

    def _share(self, site: Site, share: Share, effects: int) -> PlannedOp:
        self._ops.append(
            {"writes": [content.node for content in share.writes], "nodes": share.nodes, "kernel": site.name}
        )
        self._guesses += [content.node for content in share.writes if content.is_guess]
        return PlannedOp(
            self._origin(share.lead),
            [self._origin(node) for node in share.nodes] or [Origin(None, "copy")],
            arguments=f"kernel={site.name}",
            effects=effects,
            is_partly_written=any(self.aten.nodes[node].label.startswith("empty") for node in share.nodes),
            reads=[place for place, content in share.reads if not content.is_input],
            given=[place for place, content in share.reads if content.is_input],
            writes=[content.position for content in share.writes],
            follows=share.follows,
        )

    def _fallback(self, site: Site, node: int | None) -> PlannedOp:
        slots = {content.position: content.node for content in site.writes}  # The parts of a tuple come last.
        writes = [slots.get(slot) for slot in range(max(slots, default=-1) + 1)]
        self._ops.append({"writes": writes, "nodes": [] if node is None else [node], "kernel": ""})
        near = next((content.node for _, content in site.reads if content.node is not None), None)
        return PlannedOp(
            self._origin(node) if node is not None else self._origin(near)._replace(has_line=False), writes=[0]
        )

    def description(self, modules: Sequence[NamedModule | None]) -> bytes:
        """docs/format.md has its fields."""
        places: dict[tuple[str, ...], int] = {}
        nodes = []
        for number, node in enumerate(self.aten.nodes):
            place = places.setdefault(self.plan.describe(self._origin(number), modules)[:3], len(places))
            op, arguments = node.op, node.arguments
            if op == "input":
                arguments = [self.aten.inputs.index(number)]
            elif op == "constant" and arguments[0] in self._constants:
                op, arguments = "input", [len(self.aten.inputs) + self._constants.index(arguments[0])]
            elif op == "constant":
                arguments = [self._small_constants.get(node.name)]
            nodes.append([op, arguments, node.keywords, node.dtype, place])
        fields: dict[str, Any] = {"nodes": nodes, "results": self.aten.results, "places": [*places], "ops": self._ops}
        fields |= {"guesses": self._guesses, "is_backward": any(node.is_gradient for node in self.aten.nodes)}
        return json.dumps(fields, separators=(",", ":")).encode()


def read_inductor_graph(compiled: Any, call: FirstCall, fresh: notes.FreshNotes | None) -> Graph:
    source, text = _compat.texts_of_inductor_graph(compiled)
    scopes = _compat.wrapper_globals(compiled)
    if not scopes:
        return Graph("unknown_kernels=all")
    wrapper = Wrapper(source, scopes[0])
    if wrapper.unknown:
        return Graph(f"unknown_kernels={len(wrapper.unknown)}, first={wrapper.unknown[0]}")
    noted = notes.load([source, _COMMENT.sub("", text), str(call.part)], call.script, fresh)
    code = next((scope[_CODE] for scope in scopes if _CODE in scope), None) or markers.new_code()
    graph = InductorGraph(wrapper, code, text, call, noted, [*_compat.constants_of(compiled)])
    marks = {site.statement: (code + number, site.tensors) for number, site in enumerate(wrapper.sites)}
    for scope in (scope for scope in scopes if _CODE not in scope):
        functions = {name: _function_in(scope, name) for name in wrapper.functions}
        codes = {name: markers.marked_code(functions[name], tree, marks) for name, tree in wrapper.functions.items()}
        for name, function in functions.items():
            markers.install(function, codes[name])
        scope[_CODE] = code
    return graph


def _function_in(scope: Mapping[str, Any], path: str) -> FunctionType:
    first, *rest = path.split(".")
    function: FunctionType = functools.reduce(getattr, rest, scope[first])
    return function


def _mark_assignments(module: fx.GraphModule) -> tuple[int, list[str]]:
    """Makes a site of each of the graph's nodes. Returns their code and their names."""
    definition = next(part for part in ast.parse(module.code).body if isinstance(part, ast.FunctionDef))
    assigned = {
        statement: target.id
        for statement in definition.body
        if isinstance(statement, ast.Assign) and not isinstance(statement.value, ast.Constant)
        if isinstance(target := statement.targets[0], ast.Name)
    }
    function: Any = type(module).forward
    if _CODE not in function.__globals__:
        code = markers.new_code()
        marks: markers.Marks = {
            s: (code + n, [ast.Name(name, ast.Load())]) for n, (s, name) in enumerate(assigned.items())
        }
        markers.install(function, markers.marked_code(function, definition, marks))
        function.__globals__[_CODE] = code
    return function.__globals__[_CODE], [*assigned.values()]


def _is_certain(content: Content) -> bool:
    return content.node is not None and not content.is_guess


def _identity(value: Any) -> int:
    """The same for a tensor and for what AOTAutograd makes of it. 0 for anything else."""
    if not isinstance(value, torch.Tensor):
        return 0
    tensor = local_of(value).tensor
    return (
        tensor.data_ptr()
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
        else 0
    )
