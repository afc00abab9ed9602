"""What Steptape works out about a compiled graph. Inductor's kind has a file of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from .. import _compat
from .._model.parts import local_of
from . import markers, notes
from .aten_graph import AtenGraph
from .dynamo_graph import DynamoGraph
from .origins import Origins
from .plan import Context, Origin, Plan, PlannedOp, PlannedResult, PlannedSite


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

    def description(self, context: Context) -> bytes | None:
        """What a rerun executes, unless the graph's ops go into the recipe one by one."""
        return None


class ScriptGraph(Graph):
    """For the backend "eager", which runs Dynamo's graph as it is."""

    def __init__(self, module: fx.GraphModule, first: FirstCall) -> None:
        super().__init__()
        script = first.script
        assert script
        code, names = markers.mark_assignments(module)
        ops = [script.by_name.get(name) for name in names]
        subgraphs = [each for each in module.modules() if isinstance(each, fx.GraphModule)]  # As inside a checkpoint.
        for subgraph in subgraphs:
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


class TracedGraph(Graph):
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
        if script := self._call.script:
            used = {self.origins.get(node) for node in self.aten.inputs}
            self.plan.is_part = any(op not in used and script.ops[op].is_parameter for op in script.inputs)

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


class EagerAtenGraph(TracedGraph):
    """For the backend "aot_eager"."""

    def __init__(self, module: fx.GraphModule, call: FirstCall) -> None:
        text = _compat.text_of_graph(module)
        super().__init__(AtenGraph(text), call, notes.FreshNotes(module, {}).resolve(call.script).origins)
        code, names = markers.mark_assignments(module)
        nodes = [self.aten.by_name.get(name) for name in names]
        sites = [PlannedSite([PlannedOp(self._origin(node))]) for node in nodes]
        site_of = {node: number for number, node in enumerate(nodes)}
        for number, node in self._module_results(with_views=True):
            sites[site_of[node]].results.append(self._result(number, node, 0))
        first = self._first_result()
        if first is not None and self.aten.nodes[first].op == "getitem":
            first = self.aten.nodes[first].inputs[0]
        self._finish(code, sites, -1 if first is None else site_of.get(first, -1))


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
