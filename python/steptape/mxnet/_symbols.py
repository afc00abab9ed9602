"""Reads MXNet's graphs. This needs no MXNet."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import Any

from ..errors import InvalidArgument

Entry = tuple[int, int]  # A node's index, and one of its outputs.


@dataclass(frozen=True)
class Node:
    op: str  # "null" for a variable.
    name: str
    inputs: list[Entry] = field(default_factory=list)
    attrs: dict[str, str] = field(default_factory=dict)
    control_deps: list[int] = field(default_factory=list)

    @property
    def is_variable(self) -> bool:
        return self.op == "null"


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]  # Each after those that it reads.
    heads: list[Entry]  # The graph's outputs.

    @property
    def arg_nodes(self) -> list[int]:
        """The indices of the variables."""
        return [index for index, node in enumerate(self.nodes) if node.is_variable]

    @property
    def ops(self) -> list[Node]:
        return [node for node in self.nodes if not node.is_variable]


def read_symbol(text: str | bytes) -> Graph:
    """Reads what `Symbol.tojson` gives and `Symbol.save` writes, from MXNet 0.8 on. Nested subgraphs are left out."""
    try:
        symbol = json.loads(text)
        nodes = [_node(fields, index) for index, fields in enumerate(symbol["nodes"])]
        return Graph(nodes, [_entry(head, len(nodes)) for head in symbol["heads"]])
    except KeyError as error:
        raise InvalidArgument(f"this is no MXNet symbol: it lacks {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidArgument(f"this is no MXNet symbol: {error}") from None


def _node(fields: Any, index: int) -> Node:
    # Old files part an op's parameters from the user's attributes.
    attrs = {key: str(value) for part in ("param", "attr", "attrs") for key, value in fields.get(part, {}).items()}
    inputs = [_entry(entry, index) for entry in fields["inputs"]]
    control_deps = [_entry([other, 0], index)[0] for other in fields.get("control_deps", ())]
    return Node(str(fields["op"]), str(fields["name"]), inputs, attrs, control_deps)


def _entry(fields: Any, nodes_before: int) -> Entry:
    node, slot, *_version = fields
    if type(node) is not int or type(slot) is not int or not 0 <= node < nodes_before or slot < 0:
        raise ValueError(f"{fields} is no output of the {nodes_before} nodes before it")
    return node, slot


def read_listing(text: str) -> Graph:
    """Reads `Executor.debug_str`, the only place that shows the backward graph.

    It refers to nodes by name, so a name that repeats is taken to mean the latest node that has it.
    """
    nodes: list[Node] = []
    heads: list[tuple[str, int]] = []
    latest: dict[str, int] = {}
    for line in text.splitlines():
        if found := re.fullmatch(r"Op:(.*?), Name=(.*)|Variable:(.*)", line):
            if nodes:
                latest[nodes[-1].name] = len(nodes) - 1
            nodes.append(Node("null", found[3]) if found[1] is None else Node(found[1], found[2]))
        elif found := re.fullmatch(r"\toutput\[\d+\]=(.*)\((\d+)\)", line):
            heads.append((found[1], int(found[2])))
        elif found := re.fullmatch(r"\targ\[\d+\]=(.*)\((\d+)\)(?: version=\d+)?", line):
            nodes[-1].inputs.append((latest[found[1]], int(found[2])))
        elif found := re.fullmatch(r"\tcdep\[\d+\]=(.*)", line):
            nodes[-1].control_deps.append(latest[found[1]])
        elif found := re.fullmatch(r"\t(\w+)=(.*)", line):
            nodes[-1].attrs[found[1]] = found[2]
    return Graph(nodes, _heads_of(nodes, heads))


def _heads_of(nodes: list[Node], heads: list[tuple[str, int]]) -> list[Entry]:
    """Each shared weight's gradient is called "sum_grad". Nothing reads those, and they come in the heads' order."""
    read = {entry for node in nodes for entry in node.inputs}
    named: dict[str, list[int]] = {}
    for index, node in enumerate(nodes):
        named.setdefault(node.name, []).append(index)
    entries = []
    for name, slot in heads:
        entry = next(((index, slot) for index in named[name] if (index, slot) not in read), (named[name][-1], slot))
        read.add(entry)
        entries.append(entry)
    return entries
