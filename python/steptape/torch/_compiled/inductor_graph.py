"""Reads one of Inductor's graphs into a plan, and marks its wrapper."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from .. import _compat
from . import markers, notes
from .aten_graph import AtenGraph
from .buffers import BufferMatch
from .graphs import FirstCall, Graph, TracedGraph
from .kernels import Kernels, Share
from .plan import Context, Origin, PlannedOp, PlannedSite
from .wrapper import Content, Site, Wrapper

_COMMENT = re.compile(r"^\s*#.*$", re.MULTILINE)


def read_inductor_graph(compiled: Any, call: FirstCall, fresh: notes.FreshNotes | None) -> Graph:
    source, text = _compat.texts_of_inductor_graph(compiled)
    scopes = _compat.wrapper_globals(compiled)
    if not scopes:
        return Graph("unknown_kernels=all")
    wrapper = Wrapper(source, scopes[0])
    if wrapper.unknown:
        return Graph(f"unknown_kernels={len(wrapper.unknown)}, first={wrapper.unknown[0]}")
    noted = notes.load([source, _COMMENT.sub("", text), str(call.part)], call.script, fresh)
    code = markers.mark_wrapper(scopes, wrapper.functions, {site.statement: site.tensors for site in wrapper.sites})
    return InductorGraph(wrapper, code, AtenGraph(text), call, noted, [*_compat.constants_of(compiled)])


class InductorGraph(TracedGraph):
    def __init__(
        self,
        wrapper: Wrapper,
        code: int,
        aten: AtenGraph,
        call: FirstCall,
        noted: notes.Notes,
        constants: Sequence[str],
    ) -> None:
        """`constants` has the names of the tensors that the graph holds. A rerun gets them after its inputs."""
        super().__init__(aten, call, noted.origins)
        symbols = dict(zip(aten.symbols(), aten.sizes(call.inputs), strict=True))
        match = BufferMatch(wrapper, aten, symbols, noted.buffers)
        kernels = Kernels(wrapper, aten, match, call.script, self.origins)
        self._constants, self._small_constants = list(constants), noted.constants
        self._launches: list[dict[str, Any]] = []  # One for each planned op.
        self._guesses: list[int | None] = []
        self._writers: dict[int | None, tuple[Content, int]] = {}  # By node: its buffer, and the op that writes that.
        sites: list[PlannedSite] = []
        for number, site in enumerate(wrapper.sites):
            ops = [self._share(site, share, kernels.effects_of(share)) for share in kernels.shares_of(site)]
            if not site.is_kernel:
                ops = [self._fallback(site, match.op_nodes.get(number))]
            sites.append(PlannedSite(ops, site.is_kernel, site.has_out, site.runs_subgraph))
        for number, node in self._module_results(with_views=False):
            if node in self._writers:
                content = self._writers[node][0]
                sites[content.site or 0].results.append(self._result(number, node, content.position))
        self._finish(code, sites, self._writers.get(self._first_result(), (None, -1))[1])

    def description(self, context: Context) -> bytes:
        """docs/format.md has its fields."""
        places: dict[tuple[str, ...], int] = {}
        given = {node: position for position, node in enumerate(self.aten.inputs)}
        nodes = []
        for number, node in enumerate(self.aten.nodes):
            place = places.setdefault(self.plan.describe(self._origin(number), context)[:3], len(places))
            op, arguments = node.op, node.arguments
            if op == "input":
                arguments = [given[number]]
            elif op == "constant" and arguments[0] in self._constants:
                op, arguments = "input", [len(given) + self._constants.index(arguments[0])]
            elif op == "constant":
                arguments = [self._small_constants.get(node.name)]
            nodes.append([op, arguments, node.keywords, node.dtype, place])
        fields: dict[str, Any] = {
            "nodes": nodes,
            "results": self.aten.results,
            "places": [*places],
            "ops": self._launches,
        }
        fields |= {"guesses": self._guesses, "is_backward": any(node.is_gradient for node in self.aten.nodes)}
        return json.dumps(fields, separators=(",", ":")).encode()

    def _add_launch(self, held: list[Content], writes: list[int | None], nodes: list[int], kernel: str) -> None:
        certain = [content for content in held if content.node is not None and not content.is_guess]
        self._writers |= {content.node: (content, len(self._launches)) for content in certain}
        self._guesses += [content.node for content in held if content.is_guess]
        self._launches.append({"writes": writes, "nodes": nodes, "kernel": kernel})

    def _share(self, site: Site, share: Share, effects: int) -> PlannedOp:
        self._add_launch(share.writes, [content.node for content in share.writes], share.nodes, site.name)
        labels = [self.aten.nodes[node].label for node in share.nodes]
        is_users = any(label.startswith("triton_kernel") for label in labels)  # It is meant to fill what is empty.
        return PlannedOp(
            self._origin(share.lead),
            [self._origin(node) for node in share.nodes] or [Origin(None, "copy")],
            arguments=f"kernel={site.name}",
            effects=effects,
            is_partly_written=not is_users and any(label.startswith("empty") for label in labels),
            reads=[place for place, content in share.reads if not content.is_input],
            given=[place for place, content in share.reads if content.is_input],
            writes=[content.position for content in share.writes],
            follows=share.follows,
            is_in_subgraph=site.is_in_subgraph,
        )

    def _fallback(self, site: Site, node: int | None) -> PlannedOp:
        slots = {content.position: content.node for content in site.writes}  # The parts of a tuple come last.
        writes = [slots.get(slot) for slot in range(max(slots, default=-1) + 1)]
        self._add_launch(site.writes[:1], writes, [] if node is None else [node], "")
        near = next((content.node for _, content in site.reads if content.node is not None), None)
        origin = self._origin(node) if node is not None else self._origin(near)._replace(has_line=False)
        return PlannedOp(origin, [origin] * site.runs_subgraph, writes=[0], is_in_subgraph=site.is_in_subgraph)
