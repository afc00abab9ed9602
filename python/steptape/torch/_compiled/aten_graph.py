"""The graph of ATen ops that a backend compiled, read from its text. Of Inductor's graphs, only the text is cached."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from .. import _compat

_Argument = TypeVar("_Argument")

# Such as "f32[s0, 16][16, 1]cpu" or "Sym(s0)".
_TENSOR_TYPE = re.compile(r"(\w+)\[(.*?)\]")
_COMPLEX = re.compile(r"[-+\d.e ]*\dj")
_QUOTED_CODE = re.compile(r"\s*#.*?File: .*?, code: (.*)")
_VIEWS = frozenset(
    "alias as_strided detach diagonal expand permute reshape select slice split split_with_sizes squeeze t transpose "
    "unbind unfold unsqueeze view _unsafe_view".split()
)
_FRESH = frozenset({"clone", "empty", "empty_like", "empty_strided", "full", "new_empty", "zeros"})
_SIZE_FUNCTIONS = {"Max": max, "Min": min, "max": max, "min": min, "math": math, "__builtins__": {}}


@dataclass(eq=False)
class Node:
    """`arguments` and `keywords` are JSON. In those, a dict with one key stands for a node, a dtype or the like."""

    name: str
    op: str  # "aten.add.Tensor", "input", "constant", "getitem", "overwritten", or "python.Mult" for sizes.
    arguments: list[Any] = field(default_factory=list)
    keywords: dict[str, Any] = field(default_factory=dict)
    code: str = ""  # The line that it was traced from, which in a cached graph may have changed since.
    dtype: str = ""  # Such as "f32". It is empty if the node is no single tensor.
    shape: tuple[str, ...] = ()
    is_number: bool = False
    inputs: list[int] = field(default_factory=list)  # The nodes that it reads, without numbers.
    users: list[int] = field(default_factory=list)
    is_view: bool = False
    is_gradient: bool = False  # In a backward graph: it is computed from a gradient, and not from saved tensors alone.

    @property
    def label(self) -> str:
        """Such as "add"."""
        return self.op.split(".")[1] if "." in self.op else self.op


class AtenGraph:
    def __init__(self, text: str) -> None:
        # The first line may be "class <lambda>", and subgraphs follow as nested classes.
        lines = ["class Graph:", *text.strip("\n").split("\n")[1:]]
        function = next(node for node in ast.walk(ast.parse("\n".join(lines))) if isinstance(node, ast.FunctionDef))
        self.nodes: list[Node] = []
        self.by_name: dict[str, int] = {}
        self.results: list[Any] = []
        self._writers: dict[int, int] = {}  # For a node that is no view, the last op that has written to its memory.
        self._overwritten: dict[tuple[int, int], int] = {}
        self._symbols: dict[str, tuple[int, int | None]] = {}  # Where each is found among the inputs.
        for argument in function.args.args[1:]:
            self._add(Node(argument.arg, "input"), argument.annotation)
        code, line = "", function.lineno
        for statement in function.body:
            for comment in lines[line : statement.lineno - 1]:
                if comment.lstrip().startswith("#"):
                    code = quoted[1].strip() if (quoted := _QUOTED_CODE.match(comment)) else ""
            line = statement.lineno
            self._read(statement, code)
        self.inputs = [number for number, node in enumerate(self.nodes) if node.op == "input"]
        for position, number in enumerate(self.inputs):
            node = self.nodes[number]
            for axis, size in enumerate(node.shape):
                if size.isidentifier():
                    self._symbols.setdefault(size, (position, None if node.is_number else axis))

    def symbols(self) -> list[str]:
        return list(self._symbols)

    def sizes(self, inputs: Sequence[Any]) -> list[int]:
        """The values that the symbols have in one call."""
        return [
            int(inputs[position]) if axis is None else inputs[position].shape[axis]
            for position, axis in self._symbols.values()
        ]

    def result_nodes(self) -> list[int | None]:
        return [result.get("node") if isinstance(result, dict) else None for result in self.results]

    def viewed(self, number: int) -> Iterator[int]:
        """The node, and then each that it is a view of."""
        yield number
        while self.nodes[number].is_view:
            yield (number := self.nodes[number].inputs[0])

    def base(self, number: int) -> int:
        *_, last = self.viewed(number)
        return last

    def _read(self, statement: ast.stmt, code: str) -> None:
        if isinstance(statement, ast.Return) and statement.value:
            value = self._value(statement.value)
            self.results = value if isinstance(value, list) else [value]
        elif isinstance(statement, ast.Assign | ast.AnnAssign) and not isinstance(statement.value, ast.Constant | None):
            target = statement.target if isinstance(statement, ast.AnnAssign) else statement.targets[0]
            node = self._node_of(ast.unparse(target), statement.value)
            node.code = code
            self._add(node, getattr(statement, "annotation", None))
            self._note_writes(len(self.nodes) - 1)

    def _note_writes(self, writer: int) -> None:
        """After an op in place, the text goes on with the old name. Here each value has a node of its own."""
        node = self.nodes[writer]
        if node.op.startswith("higher_order.triton_kernel"):  # It does not say which arguments it writes.
            targets = [other for other in node.inputs if self.nodes[self.base(other)].label in _FRESH]
        else:
            targets = list(nodes_in(written_arguments(node.op, node.arguments, node.keywords)))
        self._writers |= {self.base(target): writer for target in targets}
        if targets and node.dtype and node.op.startswith(("aten.", "prims.")):
            self._overwritten[targets[0], writer] = writer
        elif not node.dtype:
            for slot, target in enumerate(targets):
                self._after_write(target, writer, slot)

    def _after_write(self, number: int, writer: int, slot: int | None) -> int:
        if (number, writer) not in self._overwritten:
            old = self.nodes[number]
            arguments = [{"node": writer}, slot, {"node": number}]
            self._add(
                Node(
                    f"{old.name}'{writer}", "overwritten", arguments, {}, self.nodes[writer].code, old.dtype, old.shape
                ),
                None,
            )
            self._overwritten[number, writer] = len(self.nodes) - 1
        return self._overwritten[number, writer]

    def _current(self, name: str) -> int:
        number = self.by_name[name]
        while self._writers and (writer := self._writers.get(self.base(number), -1)) > number:
            number = self._after_write(number, writer, None)
        return number

    def _node_of(self, name: str, value: ast.expr) -> Node:
        match value:
            case ast.Call(ast.Name("next")):  # How a graph that takes a list reads its inputs.
                return Node(name, "input")
            case ast.Call(function, arguments, keywords):
                path = ast.unparse(function)
                op = path.removeprefix("torch.ops.") if path.startswith("torch.ops.") else f"python.{path}"
                return Node(name, op, self._values(arguments), {str(k.arg): self._value(k.value) for k in keywords})
            case ast.Subscript(whole, index):
                return Node(name, "getitem", self._values([whole, index]))
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return Node(name, f"python.{type(operator).__name__}", self._values([left, right]))
            case ast.UnaryOp(unary, operand):
                return Node(name, f"python.{type(unary).__name__}", self._values([operand]))
        return Node(name, "constant", [ast.unparse(value).removeprefix("self.")])

    def _values(self, values: Sequence[ast.expr]) -> list[Any]:
        return [self._value(value) for value in values]

    def _value(self, value: ast.expr) -> Any:
        match value:
            case ast.Name(name) if name in self.by_name:
                return {"node": self._current(name)}
            case ast.Dict(_, items):  # The arguments of a Triton kernel.
                return self._values(items)
            case ast.List(items) | ast.Tuple(items):
                return self._values(items)
            case ast.Constant(constant) if isinstance(constant, int | float | str | None):
                return constant
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Attribute(ast.Name("torch"), name):
                return {"torch": name}
            case ast.Call(ast.Name("device"), _, keywords):
                return {"device": ":".join(str(ast.literal_eval(keyword.value)) for keyword in keywords)}
            case ast.Call(ast.Name("complex"), parts) if all(type(part) is float for part in self._values(parts)):
                return {"complex": str(complex(*self._values(parts)))}
        text = ast.unparse(value)
        if _COMPLEX.fullmatch(text):
            return {"complex": text.replace(" ", "")}
        return {"float": text} if text in ("inf", "-inf", "nan") else {"unknown": text[:80]}

    def _add(self, node: Node, annotation: ast.expr | None) -> None:
        kind = str(annotation.value) if isinstance(annotation, ast.Constant) else ""
        if kind.startswith("Sym("):
            node.is_number, node.shape = True, (kind[4:-1],)
        elif tensor := _TENSOR_TYPE.match(kind):
            node.dtype, node.shape = tensor[1], split_sizes(tensor[2])
        read = nodes_in([node.arguments, list(node.keywords.values())])
        node.inputs = [] if node.is_number else [n for n in dict.fromkeys(read) if not self.nodes[n].is_number]
        for other in node.inputs:
            self.nodes[other].users.append(len(self.nodes))
        is_part_of_view = node.op == "getitem" and node.inputs and self.nodes[node.inputs[0]].is_view
        node.is_view = bool(
            node.inputs and (is_part_of_view or (node.label in _VIEWS and not node.op.endswith("dtype")))
        )
        node.is_gradient = node.name.startswith("tangents") or any(self.nodes[n].is_gradient for n in node.inputs)
        self.by_name[node.name] = len(self.nodes)
        self.nodes.append(node)


def nodes_in(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        for item in value:
            yield from nodes_in(item)
    elif isinstance(value, dict) and "node" in value:
        yield value["node"]


def written_arguments(op: str, arguments: Sequence[_Argument], keywords: Mapping[str, _Argument]) -> list[_Argument]:
    """Those that an op such as "aten.copy_.default" writes in place, by its schema."""
    parameters = _compat.parameters_of_op(op)
    given = dict(zip((parameter.name for parameter in parameters), arguments, strict=False)) | dict(keywords)
    return [given[parameter.name] for parameter in parameters if parameter.is_write and parameter.name in given]


def split_sizes(text: str) -> tuple[str, ...]:
    """At the commas outside parentheses."""
    sizes, depth, start = [], 0, 0
    for position, character in enumerate(text + ","):
        depth += (character == "(") - (character == ")")
        if character == "," and not depth:
            sizes.append(text[start:position].strip())
            start = position + 1
    return tuple(filter(None, sizes))


def count_of(shape: Sequence[str], symbols: dict[str, int]) -> int | None:
    """The number of elements, or None if a size depends on data. The sizes are the compiler's own expressions."""
    try:
        return math.prod(int(size) if size.isdigit() else int(eval(size, _SIZE_FUNCTIONS, symbols)) for size in shape)
    except (NameError, SyntaxError, TypeError, ArithmeticError):
        return None


def short_dtype(name: str) -> str:
    """As a graph's text has it: "f32" for "torch.float32"."""
    return _compat.short_dtype_names.get(getattr(torch, name.removeprefix("torch."), None), "")
