"""Finds, for each node of an ATen graph, the op of the script that it comes from.

The compiler says so while it compiles. A graph from a cache that was filled without Steptape only quotes each node's
line, which all layers share. What tells the layers apart is their parameters. A node belongs to the first op on its
line that depends on all the inputs that it does. In a backward graph, those are the inputs whose gradients it goes
into.
"""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping

from .aten_graph import AtenGraph, Node
from .dynamo_graph import DynamoGraph

# The ATen ops with which a function ends, where that is not the op of its name.
_LAST_OPS = {
    **dict.fromkeys(("linear", "matmul", "einsum", "bmm", "baddbmm"), ("mm", "addmm", "bmm")),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"), ("convolution",)),
    **dict.fromkeys(("to", "float", "half", "bfloat16", "type", "type_as"), ("convert_element_type",)),
    **dict.fromkeys(("truediv", "itruediv", "softmax"), ("div",)),
    "iadd": ("add",),
    "imul": ("mul",),
    "isub": ("sub",),
    "square": ("pow",),
    "masked_fill": ("where",),
}
# The ATen ops that show that a function has begun.
_FIRST_OPS = {
    **dict.fromkeys(("layer_norm", "group_norm", "batch_norm"), ("var_mean",)),
    "softmax": ("amax", "prepare_softmax_online"),
}
_ARITHMETIC = frozenset({"add", "sub", "mul", "truediv", "iadd", "isub", "imul", "neg", "to", "float"})
_VIEWS = frozenset({"transpose", "permute", "getitem", "split", "chunk", "expand", "t", "unbind", "narrow"})
_PREPARES = frozenset({"convert_element_type", "clone", "constant_pad_nd"})
# All that a matrix product or a convolution is made of, in either direction.
_PRODUCTS = frozenset({"mm", "addmm", "bmm", "convolution", "convolution_backward"})
_AROUND_PRODUCTS = frozenset({"sum", "convert_element_type", "constant_pad_nd"})
_MOST_CANDIDATES = 8


class Origins:
    def __init__(self, graph: AtenGraph, script: DynamoGraph, known: Mapping[int, int]) -> None:
        """`known` has the origins of the inputs, and those that the compiler has told of."""
        self.of = dict(known)
        self.unsure: set[int] = set()  # The nodes whose quoted line is not in the script. No line is shown for them.
        self._graph, self._nodes, self._ops = graph, graph.nodes, script.ops
        self._bits = {op: 1 << place for place, op in enumerate(script.inputs)}
        self._depends: list[int] = []  # For each op, a bit for each input that it depends on.
        self._on_line: dict[str, list[int]] = defaultdict(list)  # Those that compute. "" has all of them.
        self._any_on_line: dict[str, list[int]] = defaultdict(list)
        for number, op in enumerate(self._ops):
            self._depends.append(_union([self._bits.get(number, 0), *(self._depends[other] for other in op.inputs)]))
            for code in {op.code, ""} if op.label and not op.passes_on and op.label not in _VIEWS else ():
                self._on_line[code].append(number)
            if op.label:
                self._any_on_line[op.code].append(number)
        self._needs: list[int] = []
        self._gradients = {number for number, node in enumerate(graph.nodes) if node.is_gradient}
        self._random: set[int] = set()  # The nodes that come from random numbers alone.

    def complete(self, earliest: int, gradients_of: Mapping[int, int]) -> None:
        """`earliest` is the op at which the graph begins, if DDP has split Dynamo's graph.

        `gradients_of` has a backward graph's results, each with the input of Dynamo's graph whose gradient it is.
        """
        self._needs = self._find_needs(gradients_of)
        for number, node in enumerate(self._nodes):
            if number in self.of or node.is_number or node.op == "input" or node.is_view:
                continue
            sources = [base for other in node.inputs if (base := self._graph.base(other)) in self.of]
            if node.op in ("getitem", "overwritten") and sources:
                self.of[number] = self.of[sources[0]]
                self.unsure |= {number} if sources[0] in self.unsure else set()
            elif sources or number in self._gradients:
                self._place(number, sources, earliest, in_backward=bool(gradients_of))
        self._place_the_rest()

    def _find_needs(self, gradients_of: Mapping[int, int]) -> list[int]:
        """For each node, the inputs that its op must depend on."""
        needs: list[int] = []
        for number, node in enumerate(self._nodes):
            own = self._depends[self.of[number]] if node.op == "input" and number in self.of else 0
            needs.append(_union([own, *(needs[other] for other in node.inputs)]))
            if node.label.startswith("inductor_rand") or (not needs[-1] and not self._random.isdisjoint(node.inputs)):
                self._random.add(number)
        for number in sorted(self._gradients, reverse=True):
            own = self._bits.get(gradients_of.get(number, -1), 0)
            needs[number] = _union([own, *(needs[user] for user in self._nodes[number].users)])
        return needs

    def _place(self, number: int, sources: list[int], earliest: int, *, in_backward: bool) -> None:
        node, needs = self._nodes[number], self._needs[number]
        forward = [source for source in sources if source not in self._gradients]
        computed = [source for source in forward if self._ops[self.of[source]].label]
        source = max(computed, key=self.of.__getitem__, default=None)
        latest = earliest if source is None else self.of[source]
        if node.code and not self._any_on_line.get(node.code):
            self.unsure.add(number)
        ops = self._on_line.get(node.code) or self._any_on_line.get(node.code) or self._on_line[""]
        if owners := self._users_of_parameter(forward, ops, needs):
            owners = [op for op in owners if op >= latest] or owners[-1:]
            if number not in self._gradients:  # A line may use its batch several times, as in f(x) * x.sqrt().
                alike = [op for op in owners if source is None and self._is_part(node, op)]
                owners = alike or [op for op in owners if not self._cannot_be_part(number, op)] or owners
            self.of[number] = owners[0]
            return
        later = ops[bisect.bisect_left(ops, latest) :]
        candidates = [*itertools.islice(self._covering(later, needs), _MOST_CANDIDATES)]
        if candidates and self._cannot_be_part(
            number, candidates[0]
        ):  # So it is the line's next op, which may be a view.
            on_line = self._any_on_line.get(node.code) or later
            after = self._covering(on_line[bisect.bisect_right(on_line, candidates[0]) :], needs)
            others = [op for op in itertools.islice(after, _MOST_CANDIDATES) if not self._cannot_be_part(number, op)]
            candidates = [op for op in others[:1] if op - candidates[0] <= _MOST_CANDIDATES] or candidates
        candidates = candidates or [*self._covering(ops, needs)][-1:] or later[:1] or ops[-1:]
        if not candidates:
            return
        if candidates[0] == latest and source is not None and number not in self._gradients:
            following = [op for op in candidates[1:] if latest in self._sources_of(op)]
            if in_backward:  # A derivative also computes with its own op's result.
                following = [op for op in following if self._depends[op] == self._depends[latest]]
            if following and self._has_ended(source, node, following):
                candidates = following
        named = (
            op for op in candidates if self._depends[op] == self._depends[candidates[0]] and self._is_part(node, op)
        )
        self.of[number] = candidates[0] if candidates[0] == latest else next(named, candidates[0])

    def _cannot_be_part(self, number: int, op: int) -> bool:
        label = self._nodes[number].label
        if _PRODUCTS.isdisjoint(_LAST_OPS.get(self._ops[op].label, ())) or label in _PRODUCTS | _AROUND_PRODUCTS:
            return False
        return number in self._gradients or label not in ("add", "mul", "clone", "full")

    def _covering(self, ops: list[int], needs: int) -> Iterator[int]:
        return (op for op in ops if not needs & ~self._depends[op])

    def _users_of_parameter(self, sources: list[int], ops: list[int], needs: int) -> list[int]:
        """Of the ops on a line, those that take an input of the graph which the node reads."""
        for source in sources:
            while self._nodes[source].label in _PREPARES and self._nodes[source].inputs:
                source = self._graph.base(self._nodes[source].inputs[0])
            if source in self.of and not self._ops[self.of[source]].label:
                users = sorted(op for op in self._users_of(self.of[source]) if _is_in(op, ops))
                if users := [*self._covering(users, needs)]:
                    return users
        return []

    def _users_of(self, op: int) -> Iterator[int]:
        for user in self._ops[op].users:
            yield from self._users_of(user) if self._rearranges(user) else (user,)

    def _sources_of(self, op: int) -> Iterator[int]:
        for other in self._ops[op].inputs:
            yield from self._sources_of(other) if self._rearranges(other) else (other,)

    def _rearranges(self, op: int) -> bool:
        return self._ops[op].passes_on or self._ops[op].label in _VIEWS

    def _is_part(self, node: Node, op: int) -> bool:
        label = self._ops[op].label
        if "dropout" in label:
            return not self._random.isdisjoint(node.inputs)
        return node.label in (label, *_LAST_OPS.get(label, ()), *_FIRST_OPS.get(label, ()))

    def _has_ended(self, source: int, node: Node, following: list[int]) -> bool:
        """Whether the op that made `source` has. Several on one line, or the layers of a Sequential, quote the same."""
        op, last = self.of[source], self._nodes[source]
        label = self._ops[op].label
        has_bias_added = last.label == "add" and any(
            self._nodes[self._graph.base(other)].label in _LAST_OPS.get(label, ()) for other in last.inputs
        )
        if last.label in _LAST_OPS.get(label, (label,)) or has_bias_added:
            return True
        if "dropout" in label:  # It multiplies by its mask, and then by a number.
            return self._random.isdisjoint(last.inputs) and self._random.isdisjoint(node.inputs)
        has_every_parameter = self._needs[source] == self._depends[op] or label.endswith("_norm")
        if last.label in ("add", "addmm") and has_every_parameter and self._adds_parameter(last):
            return True
        begins = any(self._is_part(node, other) and self._ops[other].label not in _ARITHMETIC for other in following)
        return begins and not self._is_part(node, op) and self._nodes[source].shape == self._ops[op].shape

    def _adds_parameter(self, node: Node) -> bool:
        return any(self._nodes[self._graph.base(other)].op == "input" for other in node.inputs)

    def _place_the_rest(self) -> None:
        """Views, masks and constants go with what uses them, and a result that is a view with what it shows."""
        for number in range(len(self._nodes) - 1, -1, -1):
            node = self._nodes[number]
            users = [self.of[user] for user in node.users if user in self.of]
            if number in self.of or node.op == "input":
                continue
            if not users and (base := self._graph.base(number)) in self.of:
                self.of[number] = self.of[base]
            elif users:
                ops = self._on_line.get(node.code, [])
                before = bisect.bisect_right(ops, min(users)) if node.code and not node.is_view else 0
                self.of[number] = ops[before - 1] if before else min(users)
                self.unsure |= set() if before or self._ops[min(users)].code == node.code else {number}


def _union(masks: list[int]) -> int:
    result = 0
    for mask in masks:
        result |= mask
    return result


def _is_in(op: int, ops: list[int]) -> bool:
    place = bisect.bisect_left(ops, op)
    return ops[place : place + 1] == [op]
