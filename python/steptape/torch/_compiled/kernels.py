"""Splits a fused kernel's work by module, and says what each share reads, writes and fuses."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..._kinds import Effect
from .aten_graph import AtenGraph, Node
from .buffers import BufferMatch
from .dynamo_graph import DynamoGraph
from .wrapper import Content, Site, Wrapper

# They give NaN or Inf for some finite arguments, unless they are part of a function that takes care of that.
_RISKY = frozenset(
    "acos acosh asin atan2 atanh cosh div erfinv exp exp2 expm1 log log10 log1p log2 logit pow reciprocal rsqrt sinh "
    "sqrt tan".split()
)
_GUARDED = frozenset(
    "batch_norm elu gelu group_norm instance_norm layer_norm mean rms_norm sigmoid silu softplus".split()
)
_NEED_POSITIVE = frozenset("div log log10 log2 pow reciprocal rsqrt sqrt".split())
_KEEP_SIGN = frozenset("convert_element_type mean pow reciprocal rsqrt sqrt sum".split())
_PARTS = ("getitem", "overwritten")
_ONLY_COPIES = frozenset({"cat", "clone", "convert_element_type", "copy", "copy_"})


@dataclass
class Share:
    writes: list[Content]
    nodes: list[int]  # The fused ones, in order.
    lead: int | None  # The node at which it is placed.
    reads: list[tuple[int, Content]] = field(default_factory=list)
    follows: list[int] = field(default_factory=list)  # As in GraphOp.
    needs: set[int] = field(default_factory=set)  # The stored nodes that it is computed from.


class Kernels:
    def __init__(
        self,
        wrapper: Wrapper,
        graph: AtenGraph,
        match: BufferMatch,
        script: DynamoGraph | None,
        origins: dict[int, int],
    ) -> None:
        self._graph, self._script, self._origins, self._op_nodes = graph, script, origins, match.op_nodes
        self._scalars = {c for c in wrapper.results if c and c.node is not None and not graph.nodes[c.node].shape}
        self._stored = {number for number, node in enumerate(graph.nodes) if node.op in ("input", "constant")}
        self._stored |= {*match.op_nodes.values()}
        self._computed: set[int] = set()  # Inductor computes a cheap node again in each kernel that needs it.

    def shares_of(self, site: Site) -> list[Share]:
        """Call it for each site in turn. A buffer that only its own kernel reads is scratch space, and is left out."""
        writes = [content for content in site.writes if content.is_used]
        self._stored |= {
            content.node for content in (writes if site.is_kernel else site.writes) if content.node is not None
        }
        if not site.is_kernel:
            return []
        shares: list[Share] = []
        for content in sorted(writes, key=lambda each: len(self._graph.nodes) if each.node is None else each.node):
            nodes, needs = self._fused_in(content.node) if content.node is not None else self._readers_in(site)
            new = [node for node in nodes if node not in self._computed]
            self._computed.update(new)
            share = Share([content], nodes, self._lead_of(new, content.node), needs=needs)
            if shares and self._go_together(shares[-1], share):
                last = shares[-1]
                last.writes, last.nodes = [*last.writes, content], sorted({*last.nodes, *nodes})
                last.needs |= needs
                if content.node is not None:
                    last.lead = self._lead_of([lead for lead in (last.lead, share.lead) if lead is not None], last.lead)
            else:
                shares.append(share)
        self._link(site, shares)
        return shares

    def effects_of(self, share: Share) -> int:
        nodes = [self._graph.nodes[number] for number in share.nodes]
        effects = Effect.PRIMITIVE | Effect.COMPILED
        if share.lead is not None and all(node.label in _ONLY_COPIES for node in nodes):
            effects |= Effect.COPY
        if any({"float": "-inf"} in node.arguments for node in nodes):
            effects |= Effect.FILL
        for number in self._draws_of(share):
            effects |= Effect.RANDOM | (Effect.DROPOUT if "dropout" in self._function_of(number) else 0)
        return effects

    def _draws_of(self, share: Share) -> list[int]:
        return [number for number in share.nodes if self._graph.nodes[number].label.startswith("inductor_rand")]

    def _function_of(self, node: int) -> str:
        """The name of the function that the script called, such as "dropout", or "" if that is not known."""
        return self._script.ops[self._origins[node]].label if self._script and node in self._origins else ""

    def _go_together(self, first: Share, second: Share) -> bool:
        """The loss stands alone, for what reads it as an op's first output. So does a random mask, which is kept."""
        is_one_random = bool(self._draws_of(first)) != bool(self._draws_of(second))
        if is_one_random or not self._scalars.isdisjoint(first.writes + second.writes):
            return False
        return second.writes[0].node is None or self._module_of(first.lead) == self._module_of(second.lead)

    def _module_of(self, node: int | None) -> int:
        return self._script.ops[self._origins[node]].call if self._script and node in self._origins else -1

    def _fused_in(self, held: int) -> tuple[list[int], set[int]]:
        nodes = self._graph.nodes
        if nodes[held].op in ("input", "constant"):  # A copy in another layout.
            return [], {held}
        seen, needs, pending = {held}, set(), [held]
        while pending:
            for other in nodes[pending.pop()].inputs:
                if other in self._stored:
                    needs.add(other)
                elif other not in seen:
                    seen.add(other)
                    pending.append(other)
        return sorted(number for number in seen if not nodes[number].is_view and nodes[number].op not in _PARTS), needs

    def _readers_in(self, site: Site) -> tuple[list[int], set[int]]:
        """For a buffer that is no node, such as a partial sum: the ops that read all of what the kernel does."""
        read = {self._held_by(content) for _, content in site.reads} - {None}
        users: set[int] = set()
        pending = [node for node in read if node is not None]
        while pending:
            for user in self._graph.nodes[pending.pop()].users:
                pending.append(user) if self._graph.nodes[user].is_view else users.add(user)
        nodes = [
            user for user in users if all(self._graph.base(other) in read for other in self._graph.nodes[user].inputs)
        ]
        return sorted(set(nodes) - self._stored or users - {*self._op_nodes.values()})[:1], set()

    def _held_by(self, content: Content) -> int | None:
        return content.node if content.node is not None or content.site is None else self._op_nodes.get(content.site)

    def _lead_of(self, nodes: list[int], otherwise: int | None) -> int | None:
        """Summaries do not say which fused op made a NaN, so a share is placed at the likeliest one."""
        risky = [number for number in nodes if number in self._origins and self._is_risky(number)]
        risky.sort(key=lambda number: (not self._graph.nodes[number].is_gradient, self._is_guarded(number)))
        placed = (number for number in reversed(nodes) if number in self._origins)
        if otherwise is not None and self._graph.nodes[otherwise].op in ("input", "constant"):
            otherwise = next(iter(self._graph.nodes[otherwise].users), otherwise)
        return next(iter(risky), next(placed, otherwise if otherwise is not None else next(iter(nodes), None)))

    def _is_risky(self, number: int) -> bool:
        node = self._graph.nodes[number]
        if self._function_of(number) in _GUARDED:
            return False
        return (node.label in _RISKY and not _is_tame(node)) or (
            node.label == "convert_element_type" and node.dtype == "f16"
        )

    def _is_guarded(self, number: int) -> bool:
        """Whether the argument that could be out of range has been kept above zero, as by an epsilon or a clamp."""
        node = self._graph.nodes[number]
        return node.label in _NEED_POSITIVE and self._is_positive(node.arguments[1 if node.label == "div" else 0])

    def _is_positive(self, argument: Any, depth: int = 6) -> bool:
        if isinstance(argument, int | float):
            return argument > 0
        if not isinstance(argument, dict) or "node" not in argument or not depth:
            return False
        node = self._graph.nodes[self._graph.base(argument["node"])]
        parts = [self._is_positive(each, depth - 1) for each in node.arguments[:2]]
        if node.label in ("add", "clamp", "clamp_min", "maximum"):
            return any(parts)
        return all(parts) if node.label in ("mul", "div") else node.label in _KEEP_SIGN and parts[0]

    def _link(self, site: Site, shares: list[Share]) -> None:
        for place, content in site.reads:
            node = self._held_by(content)
            readers = [share for share in shares if node in share.needs or share.writes[-1].node is None]
            for share in readers or shares:
                share.reads.append((place, content))
        for index, share in enumerate(shares):
            for earlier, other in enumerate(shares[:index]):
                for slot, content in enumerate(other.writes):
                    if content.node in share.needs or share.writes[0].node is None:
                        share.follows += [earlier, slot]


def _is_tame(node: Node) -> bool:
    """A division by a constant, or a square."""
    constant = node.arguments[1] if len(node.arguments) > 1 else None
    if not isinstance(constant, int | float):
        return False
    return constant != 0 if node.label == "div" else node.label == "pow" and constant >= 0 and constant == int(constant)
