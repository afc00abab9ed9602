"""What the script called in one graph, with today's modules and lines.

Dynamo traces the script in every process, even when the compiled code comes from a cache. So this is never stale.
"""

from __future__ import annotations

import hashlib
import operator
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

from ... import _native
from .. import _compat, _hooks
from .modules import Locator, ModuleFinder

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in .*(?:\n(?!\s*File ")(.*))?', re.MULTILINE)
_RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "contiguous", "squeeze", "unsqueeze", "clone"})
_CASTS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16"})
_NO_WRITES = (operator.and_, operator.or_, operator.not_, operator.is_, "requires_grad_")

NodeKey = tuple[tuple[str, ...], tuple[str, ...]]


class Line(NamedTuple):
    file: str
    number: int


@dataclass
class DynamoOp:
    label: str  # Such as "linear". It is empty for an input of the graph.
    inputs: list[int]
    call: int = -1  # Its innermost module call.
    line: Line | None = None  # The innermost one outside PyTorch.
    user_line: Line | None = None
    code: str = ""  # The text of its innermost line, as the compiler's later graphs quote it.
    shape: tuple[str, ...] | None = None  # None if it gives no tensor.
    dtype: str = ""  # Such as "f32".
    passes_on: bool = False  # It returns the elements of its first input, in their order.
    no_grad: bool = False
    is_parameter: bool = False
    users: list[int] = field(default_factory=list)


@dataclass
class ModuleCall:
    locator: Locator
    parent: int
    result: int | None = None  # The op whose value it returns, if it returns one tensor.
    last_op: int = 0


def key_of(meta: Mapping[str, Any]) -> NodeKey:
    """The nodes that the compiler derives from one of Dynamo's have its key."""
    functions = meta.get("fwd_source_fn_stack") or meta.get("source_fn_stack") or ()
    modules = meta.get("fwd_nn_module_stack") or meta.get("nn_module_stack") or ()
    return tuple(name for name, _ in functions[-1:]), tuple(modules)


class DynamoGraph:
    """Its ops are in the order of the script. Those inside a checkpoint or the like are listed in place."""

    def __init__(self, module: fx.GraphModule, finder: ModuleFinder) -> None:
        self.finder = finder
        self.ops: list[DynamoOp] = []
        self.calls: list[ModuleCall] = []
        self.by_key: dict[NodeKey, int] = {}
        self.in_subgraph: dict[int, dict[str, int]] = {}  # Like `by_name`, by the id of the subgraph.
        self._call_numbers: dict[tuple[str, ...], int] = {}
        self._no_grad = False
        self.by_name, returned = self._add_graph(module, None)
        self.inputs = [self.by_name[node.name] for node in module.graph.find_nodes(op="placeholder")]
        self.result_count = len(returned)
        self._find_results({op for op in returned if op is not None})

    def signature(self) -> str:
        """Graphs that have the same one number their ops alike."""
        return hashlib.sha256(repr([(op.label, op.inputs) for op in self.ops]).encode()).hexdigest()

    def _add_graph(self, module: fx.GraphModule, given: list[int] | None) -> tuple[dict[str, int], list[int | None]]:
        numbers: dict[str, int] = {}
        changed: dict[str, int] = {}
        parts: dict[fx.Node, list[int | None]] = {}  # What each op that runs a graph of its own has returned.
        placeholders = module.graph.find_nodes(op="placeholder")
        if given is not None and len(given) >= len(placeholders):
            numbers.update((node.name, op) for node, op in zip(placeholders[::-1], given[::-1], strict=False))
        for node in module.graph.nodes:
            inputs = [changed.get(n.name, numbers[n.name]) for n in node.all_input_nodes if n.name in numbers]
            if node.op == "output":
                return numbers, [numbers.get(result.name) for result in _nodes_in(node.args)]
            if node.name in numbers or _subgraph(module, node):
                continue
            if node.target is operator.getitem and node.args[0] in parts and isinstance(node.args[1], int):
                known = parts[node.args[0]][node.args[1] : node.args[1] + 1]
                if known and known[0] is not None:
                    numbers[node.name] = known[0]
                    continue
            operands = [numbers[other.name] for other in _nodes_in(node.args) if other.name in numbers]
            for other in node.all_input_nodes:
                if subgraph := _subgraph(module, other):
                    self.in_subgraph[id(subgraph)], results = self._add_graph(subgraph, operands)
                    parts.setdefault(node, results)
            inputs += [op for op in parts.get(node, ()) if op is not None]
            numbers[node.name] = self._add_op(node, inputs)
            if _writes_in_place(node):  # Later ops read what this one has written.
                changed[node.all_input_nodes[0].name] = numbers[node.name]
        return numbers, []

    def _add_op(self, node: fx.Node, inputs: list[int]) -> int:
        number, value = len(self.ops), node.meta.get("example_value")
        shape = tuple(map(str, value.shape)) if isinstance(value, torch.Tensor) and not value.is_nested else None
        op = DynamoOp("", inputs, shape=shape, dtype=_compat.short_dtype_names.get(getattr(value, "dtype", None), ""))
        self.ops.append(op)
        for other in inputs:
            self.ops[other].users.append(number)
        if node.op in ("placeholder", "get_attr"):
            op.is_parameter = isinstance(value, torch.nn.Parameter)
            return number
        if node.target is _compat.set_grad_enabled:
            self._no_grad = not node.args[0]
        op.label = str(getattr(node.target, "__name__", node.target)).partition(".")[0].strip("_") or "op"
        op.no_grad, op.passes_on = self._no_grad, _passes_on(op.label, node)
        op.call = self._call_of(node.meta.get("nn_module_stack") or {}, number)
        frames = _FRAME.findall(node.meta.get("stack_trace") or "")
        op.code = frames[-1][2].strip() if frames else ""
        lines = [Line(file, int(line)) for file, line, _ in frames[::-1] if not file.startswith(_hooks.FRAMEWORK)]
        op.line = next(iter(lines), None)
        op.user_line = next((line for line in lines if _native.is_users_file(line.file)), None)
        self.by_key.setdefault(key_of(node.meta), number)
        return number

    def _call_of(self, stack: Mapping[str, tuple[str, type]], op: int) -> int:
        call, keys = -1, tuple(stack)
        for depth, (key, (path, _)) in enumerate(stack.items(), 1):
            if keys[:depth] not in self._call_numbers:
                self._call_numbers[keys[:depth]] = len(self.calls)
                self.calls.append(ModuleCall(self.finder.locate(key, path), call))
            call = self._call_numbers[keys[:depth]]
            self.calls[call].last_op = op
        return call

    def _find_results(self, returned: set[int]) -> None:
        """A call's result is the tensor that it makes and other code uses. A cache may also leave the graph."""
        used: list[set[int]] = [set() for _ in self.calls]
        leaving: list[set[int]] = [set() for _ in self.calls]
        around = [set(self._calls_around(op.call)) for op in self.ops]
        for number, op in enumerate(self.ops):
            for call in around[number] if op.shape is not None else ():
                if any(call not in around[user] for user in op.users):
                    used[call].add(number)
                elif number in returned:
                    leaving[call].add(number)
        for module_call, inside, outside in zip(self.calls, used, leaving, strict=True):
            candidates = inside or outside
            module_call.result = min(candidates) if len(candidates) == 1 else None

    def _calls_around(self, call: int) -> list[int]:
        return [] if call < 0 else [call, *self._calls_around(self.calls[call].parent)]


def _nodes_in(arguments: Any) -> list[fx.Node]:
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    return nodes


def _subgraph(module: fx.GraphModule, node: fx.Node) -> fx.GraphModule | None:
    held = getattr(module, str(node.target), None) if node.op == "get_attr" else None
    return held if isinstance(held, fx.GraphModule) else None


def _writes_in_place(node: fx.Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target))
    is_in_place = node.target is operator.setitem or (name.endswith("_") and not name.endswith("__"))
    return node.op.startswith("call") and is_in_place and node.target not in _NO_WRITES and bool(node.all_input_nodes)


def _passes_on(label: str, node: fx.Node) -> bool:
    if label == "dropout":
        settings = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
        return bool(settings.get("p") == 0) or settings.get("training") is False
    if label in _CASTS and node.all_input_nodes:
        before, after = (each.meta.get("example_value") for each in (node.all_input_nodes[0], node))
        return all(getattr(before, fact, 0) == getattr(after, fact, 1) for fact in ("dtype", "device"))
    return label in _RESHAPES
