"""Works out which node of the ATen graph each of Inductor's buffers holds, which its cache does not store.

A buffer that is returned holds a result. One that goes into a product or another fallback op holds that op's argument.
The compiler's notes settle the rest, and without notes they are guessed, which serves only to place them.
"""

from __future__ import annotations

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Mapping

from .aten_graph import AtenGraph, count_of, nodes_in
from .wrapper import Content, Site, Wrapper

_OTHER_NAMES = {"bias_addmm": "addmm", "randint": "inductor_seeds", "bmm_dtype": "bmm", "mm_dtype": "mm"}
_REDUCTIONS = frozenset({"amax", "amin", "any", "argmax", "argmin", "getitem", "max", "mean", "min", "prod", "sum"})
_NEARBY = 16  # The scheduler moves few ops far from their place in the graph.


class BufferMatch:
    def __init__(self, wrapper: Wrapper, graph: AtenGraph, symbols: dict[str, int], noted: Mapping[str, str]) -> None:
        """It sets `node` in the wrapper's contents. `noted` has the names of nodes, by those of buffers."""
        self.op_nodes: dict[int, int] = {}  # By site, for those that are no kernels.
        self._wrapper, self._graph, self._symbols = wrapper, graph, symbols
        self._counts = [count_of(node.shape, symbols) if node.dtype else None for node in graph.nodes]
        self._sites = {number: site for number, site in enumerate(wrapper.sites) if not site.is_in_subgraph}
        self._reach: dict[Content, int] = {}
        self._find_anchors()
        self._match_inputs()
        for content, node in zip(wrapper.results, graph.result_nodes(), strict=False):
            if content and node is not None:
                self._assign(content, node)
        self._match_overwritten_inputs()
        for number, site in self._sites.items():
            self._match_site(number, site)
        writes = Counter(content.name for site in wrapper.sites for content in site.writes)
        for content in (content for site in self._sites.values() if site.is_kernel for content in site.writes):
            # A buffer keeps its name when it is written again, so its note would fit only one of the writes.
            if content.node is None and content.is_used and writes[content.name] == 1:
                self._take_note(content, graph.by_name.get(noted.get(content.name, "")))
        self._guess_the_rest()

    def _find_anchors(self) -> None:
        """Inputs and fallback ops are in both the graph and the wrapper, and tell one layer from the next."""
        called = {_label_of(site) for site in self._sites.values() if not site.is_kernel}
        self._unmatched: dict[str, list[int]] = defaultdict(list)
        self._anchors: list[int] = []  # For each node, a bit for each anchor that it is or depends on.
        bits = (1 << place for place in itertools.count())
        for number, node in enumerate(self._graph.nodes):
            anchors = 0
            for other in node.inputs:
                anchors |= self._anchors[other]
            is_call = node.label.rstrip("_") in called and not node.is_view
            is_result = (
                node.op in ("getitem", "overwritten") and self._graph.nodes[node.inputs[0]].label.rstrip("_") in called
            )
            if is_call or is_result or (node.op == "input" and node.dtype):
                anchors |= next(bits)
            if is_call:
                self._unmatched[node.label.rstrip("_")].append(number)
            self._anchors.append(anchors)

    def _match_inputs(self) -> None:
        constants = {node.arguments[0]: n for n, node in enumerate(self._graph.nodes) if node.op == "constant"}
        reads = (content for site in self._wrapper.sites for _, content in site.reads)
        for content in itertools.chain(reads, filter(None, self._wrapper.results)):
            if content.is_input:
                is_given = 0 <= content.position < len(self._graph.inputs)
                content.node = self._graph.inputs[content.position] if is_given else constants.get(content.name)
                self._reach[content] = 0 if content.node is None else self._anchors[content.node]

    def _match_overwritten_inputs(self) -> None:
        last = {content.name: content for site in self._wrapper.sites if site.is_kernel for content in site.writes}
        for number, node in enumerate(self._graph.nodes):
            if node.label == "copy_" and (content := last.get(self._graph.nodes[node.inputs[0]].name)):
                content.node = number

    def _count(self, content: Content) -> int | None:
        return None if content.shape is None else count_of(content.shape, self._symbols)

    def _assign(self, content: Content, used_as: int) -> None:
        count = self._count(content)
        fitting = [node for node in self._graph.viewed(used_as) if count is None or self._counts[node] == count]
        if content.node is not None or not fitting:
            return
        content.node = fitting[-1]
        joined = self._graph.nodes[content.node]
        pieces = list(nodes_in(joined.arguments[:1])) if joined.label == "cat" else []
        for part in content.parts:  # The order of equal pieces is not known.
            if len(alike := [piece for piece in pieces if self._counts[piece] == self._count(part)]) == 1:
                self._assign(part, alike[0])

    def _reach_of(self, content: Content) -> int:
        reach = self._reach.get(content, 0)
        for part in content.parts:
            reach |= self._reach_of(part)
        return reach

    def _match_site(self, number: int, site: Site) -> None:
        reach = 0
        for _, content in site.reads:
            reach |= self._reach_of(content)
        self._reach.update(dict.fromkeys(site.writes, reach))
        candidates = [] if site.is_kernel else self._unmatched[_label_of(site)]
        if not candidates:
            return
        misfit, best = min((self._misfit(site, node), node) for node in candidates[:_NEARBY])
        if any(misfit[:-1]):
            misfit, best = min((self._misfit(site, node), node) for node in candidates)
        if misfit[0]:
            return
        candidates.remove(best)
        self.op_nodes[number] = best
        node = self._graph.nodes[best]
        arguments = self._tensor_arguments(best)
        for place, content in site.reads:
            if place < len(arguments):
                self._assign(content, arguments[place])
        results = {self._graph.nodes[user].arguments[1]: user for user in node.users if self._is_part(user)}
        for content in site.writes:
            held = best if content is site.writes[0] else results.get(content.position)
            if held is not None:
                self._reach[content] = self._anchors[held]
            # A convolution's bias is added by a later kernel.
            content.node = held if len(arguments) <= len(site.reads) else None

    def _is_part(self, number: int) -> bool:
        """Of what an op gives: one of its results, or an argument that it has written."""
        node = self._graph.nodes[number]
        return node.op in ("getitem", "overwritten") and not self._graph.nodes[node.inputs[0]].dtype

    def _tensor_arguments(self, number: int) -> list[int]:
        node = self._graph.nodes[number]
        return [n for n in nodes_in([node.arguments, [*node.keywords.values()]]) if self._graph.nodes[n].dtype]

    def _misfit(self, site: Site, number: int) -> tuple[int, int, int, int]:
        """Counts what speaks against the site being that node, the gravest first."""
        arguments = self._tensor_arguments(number)
        conflicts = missing = sizes = unused = 0
        for place, content in site.reads:
            if place >= len(arguments):
                conflicts += 1
                continue
            needed, reached = self._anchors[arguments[place]], self._reach_of(content)
            missing += (needed & ~reached).bit_count()
            unused += (reached & ~needed).bit_count()
            if content.node is not None:
                conflicts += self._graph.base(content.node) != self._graph.base(arguments[place])
            elif (count := self._count(content)) is not None:
                sizes += all(self._counts[node] != count for node in self._graph.viewed(arguments[place]))
        for content in site.writes[:1]:
            conflicts += content.node is not None and self._graph.base(content.node) != number
            sizes += self._count(content) not in (None, self._counts[number])
        return conflicts, missing, sizes, unused

    def _fits(self, content: Content, number: int) -> bool:
        is_alike = content.dtype in ("", self._graph.nodes[number].dtype) and bool(self._graph.nodes[number].dtype)
        return is_alike and self._count(content) in (None, self._counts[number])

    def _take_note(self, content: Content, node: int | None) -> None:
        if node is not None and self._fits(content, node):
            self._assign(content, node)

    def _guess_the_rest(self) -> None:
        sites = self._wrapper.sites
        writers = {c.node: n for n, site in enumerate(sites) for c in site.writes[::-1] if c.node is not None}
        writers |= {node: site for site, node in self.op_nodes.items()}
        constant = self._constants()
        for number, site in self._sites.items():
            unknown = [content for content in site.writes if content.node is None and content.is_used]
            if not site.is_kernel or not unknown:
                continue
            computed = self._computable(number, writers, constant)
            for content in unknown:
                fitting = [n for n in computed if n not in writers and self._fits(content, n)]
                if fitting := [node for node in fitting if not self._graph.nodes[node].is_view]:
                    content.node = max(fitting, key=lambda node: self._need_to_store(node, computed))
                    content.is_guess, writers[content.node] = True, number

    def _constants(self) -> set[int]:
        """The nodes that a kernel computes from nothing, such as a mask or `arange`."""
        found: set[int] = set()
        for number, node in enumerate(self._graph.nodes):
            if not self._anchors[number] and found.issuperset(node.inputs):
                found.add(number)
        return found

    def _computable(self, site: int, writers: Mapping[int, int], constant: set[int]) -> set[int]:
        """The nodes that follow from what a kernel reads, up to those that other sites write."""
        pending = []
        for _, content in self._wrapper.sites[site].reads:
            held = (
                content.node
                if content.node is not None
                else self.op_nodes.get(-1 if content.site is None else content.site)
            )
            pending += [] if held is None else [held]
        given, found = set(pending), set(pending)
        heapq.heapify(pending)
        while pending:
            for user in self._graph.nodes[heapq.heappop(pending)].users:
                is_ready = all(other in found or other in constant for other in self._graph.nodes[user].inputs)
                if is_ready and user not in found and writers.get(user, site) == site:
                    found.add(user)
                    heapq.heappush(pending, user)
        return found - given

    def _need_to_store(self, number: int, computed: set[int]) -> tuple[bool, bool, bool, int]:
        node, users, leaves = self._graph.nodes[number], list(self._graph.nodes[number].users), False
        while users and not leaves:
            user = users.pop()
            leaves = user not in computed
            users += self._graph.nodes[user].users if self._graph.nodes[user].is_view else []
        return leaves, node.label in _REDUCTIONS, len(node.users) > 1, number


def _label_of(site: Site) -> str:
    return _OTHER_NAMES.get(site.name, site.name).rstrip("_")
