"""Reads the Python code that Inductor writes around its kernels: what it launches, and which buffers each reads."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from .. import _compat
from .aten_graph import short_dtype, written_arguments

_OP_PREFIXES = ("extern_kernels.", "aten.", "torch.ops.", "_quantized.", "inductor_ops.", "torch._")
_PARTITION = re.compile(r"self\.partitions\[(\d+)\]")
_ALLOCATES = re.compile(r"empty_strided\w*|alloc_from_pool")
_HARMLESS = re.compile(r"assert_|copy_\w*misaligned|reinterpret_tensor|torch\.|(bool|float|int|len|print)$")
_SUBGRAPH_OPS = (("while_loop", "while_loop"), ("subgraph", "invoke_subgraph"), ("graph", "cond"))
_WORKSPACE = re.compile(r"workspace|semaphores")


@dataclass(eq=False)
class Content:
    """What a buffer holds from one write to the next."""

    name: str
    shape: tuple[str, ...] | None = None
    dtype: str = ""
    site: int | None = None  # What wrote it. None for an input, a constant or a join of parts.
    position: int = 0  # Among its site's tensors, its op's results or the graph's inputs.
    is_input: bool = False
    is_used: bool = False  # By a later site, or by the caller.
    parts: list[Content] = field(default_factory=list)  # Kernels write the parts of a `cat` in place.
    node: int | None = None  # The node of the ATen graph whose value it is.
    is_guess: bool = False


@dataclass
class Site:
    """A statement that launches a fused kernel, or calls an op through the dispatcher."""

    statement: ast.stmt
    name: str
    is_kernel: bool
    tensors: list[ast.expr] = field(default_factory=list)  # A kernel's arguments, or an op's result.
    reads: list[tuple[int, Content]] = field(default_factory=list)  # Each with its place among the tensors it is given.
    writes: list[Content] = field(default_factory=list)
    has_out: bool = False
    runs_subgraph: bool = False  # As for torch.cond. The subgraph's nodes are not in the graph.
    is_in_subgraph: bool = False


class _Use(NamedTuple):
    tensor: ast.expr
    is_read: bool
    is_written: bool


@dataclass(eq=False)
class _Buffer:
    shape: tuple[str, ...] | None = None
    dtype: str = ""
    content: Content | None = None
    reuses: int = 0  # Since it was written. After one, a kernel may still work on it in place.
    whole: _Buffer | None = None
    is_callers: bool = False


class Wrapper:
    def __init__(self, source: str, scope: Mapping[str, Any]) -> None:
        """`scope` has the globals of the module that `source` was loaded as."""
        self.sites: list[Site] = []
        self.results: list[Content | None] = []
        self.unknown: list[str] = []  # The kernels that are not understood, once for each call.
        self.functions: dict[str, ast.FunctionDef] = {}  # Those that the graph runs, by their qualified names.
        self._scope, self._lines = scope, source.split("\n")
        self._defined: dict[str, ast.FunctionDef] = {}
        self._kernels: dict[str, ast.Call] = {}
        self._buffers: dict[str, _Buffer] = {}
        self._lists: dict[str, list[ast.expr]] = {}
        self._subgraphs = 0  # How many it is inside.
        for statement in ast.parse(source).body:
            match statement:
                case ast.FunctionDef(name):
                    self._defined[name] = statement
                case ast.ClassDef("Runner"):
                    self._defined |= {f"Runner.{f.name}": f for f in statement.body if isinstance(f, ast.FunctionDef)}
                case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile"))) as definition):
                    self._kernels[name] = definition
        self._main = next((name for name in ("Runner.call", "call") if name in self._defined), "")
        if self._main:
            self._read_function(self._main)
        else:
            self.unknown.append("cpp_wrapper")

    def _read_function(self, name: str) -> None:
        if name not in self.functions:
            self.functions[name] = self._defined[name]
            self._read_block(self.functions[name].body, name)

    def _read_block(self, block: list[ast.stmt], function: str) -> None:
        for statement in block:
            match statement:
                case ast.Assign([ast.Tuple(names)], ast.Name("args")) if function == self._main:
                    for position, name in enumerate(map(ast.unparse, names)):
                        content = Content(name, position=position, is_input=True)
                        self._buffers[name] = _Buffer(content=content, is_callers=True)
                case ast.Assign([target], value):
                    self._read_assignment(statement, target, value)
                case ast.Expr(ast.Call() as call):
                    self._read_call(statement, call, None)
                case ast.Return(ast.Tuple(results)) if function == self._main:
                    self.results = [self._use(result) for result in results]
                case ast.Return(ast.Tuple(results)):
                    for result in results:
                        self._use(result)
                case _:
                    for part in ("body", "orelse"):
                        self._read_block(getattr(statement, part, []), function)

    def _read_assignment(self, statement: ast.stmt, target: ast.expr, value: ast.expr) -> None:
        name, source = ast.unparse(target), self._buffer_of(value)
        note = self._lines[statement.lineno - 1].partition("#")[2].strip()
        match value:
            case ast.Call(ast.Name(maker), arguments) if _ALLOCATES.fullmatch(maker):
                shape = next(argument for argument in arguments if isinstance(argument, ast.Tuple))
                dtype = next((text for text in map(ast.unparse, arguments) if text.startswith("torch.")), "")
                self._buffers[name] = _Buffer(_shape_of(shape), short_dtype(dtype))
            case ast.Call(ast.Name("reinterpret_tensor"), [_, shape, *_]) if source and note == "alias":
                self._buffers[name] = _Buffer(_shape_of(shape), source.dtype, whole=source)
            case ast.Name() | ast.Call(ast.Name("reinterpret_tensor")) if source:
                if note == "reuse":
                    source.reuses, source.is_callers = source.reuses + 1, False
                    source.shape = _shape_of(value.args[1]) if isinstance(value, ast.Call) else source.shape
                self._buffers[name] = source
            case ast.Subscript(_, ast.Constant(int(slot))) if source and source.content:
                content = Content(name, site=source.content.site, position=slot)
                if content.site is not None:
                    self.sites[content.site].writes.append(content)
                self._buffers[name] = _Buffer(content=content)
            case ast.List(items):  # The arguments of a partition or a subgraph.
                self._lists[name] = items
                for item in items:
                    self._use(item)
            case ast.Call():
                self._read_call(statement, value, target)

    def _read_call(self, statement: ast.stmt, call: ast.Call, target: ast.expr | None) -> None:
        path = ast.unparse(call.func)
        site = Site(statement, path.removesuffix(".run"), is_kernel=False, is_in_subgraph=self._subgraphs > 0)
        if partition := _PARTITION.fullmatch(path):
            self._read_function(f"partition_{partition[1]}")
        elif site.name in self._kernels or site.name != path:
            self._read_kernel(site, call)
        elif path in self._defined:
            self._read_subgraph(site, call, target)
        elif isinstance(call.func, ast.Attribute) and self._buffer_of(call.func.value):
            site.name = call.func.attr
            self._read_op(
                site, [call.func.value, *call.args], [call.func.value] if site.name.endswith("_") else [], None
            )
        elif path.startswith(_OP_PREFIXES) and not path.startswith("torch._C"):
            op = path.removeprefix("torch.ops.")
            keywords = {str(keyword.arg): keyword.value for keyword in call.keywords}
            out = keywords.pop("out", None)
            site.name, site.has_out = op.split(".")[-1 if path.startswith("torch._") else 1], out is not None
            written = [out] if out else written_arguments(op, call.args, keywords)
            if not written and not target and op.count(".") == 1:  # Such as aten.index_put_, without an overload.
                written = call.args[:1]
            self._read_op(site, [*call.args, *keywords.values()], written, target, returns_it=op.startswith("aten."))
        elif not _HARMLESS.match(path) and any(
            isinstance(n, ast.Name) and n.id in self._buffers for n in ast.walk(call)
        ):
            self.unknown.append(path)

    def _read_subgraph(self, site: Site, call: ast.Call, target: ast.expr | None) -> None:
        self._subgraphs += 1
        self._read_function(site.name)
        self._subgraphs -= 1
        if not site.is_in_subgraph:
            given = [item for argument in call.args for item in self._lists.get(ast.unparse(argument), [argument])]
            site.name, site.runs_subgraph = next((op for word, op in _SUBGRAPH_OPS if word in site.name), ""), True
            self._read_op(site, given, [], target)

    def _read_op(
        self,
        site: Site,
        given: list[ast.expr],
        written: list[ast.expr],
        target: ast.expr | None,
        *,
        returns_it: bool = True,
    ) -> None:
        """`returns_it` says whether an op that writes one argument also returns that."""
        tensors, written = ([each for each in _flat(values) if self._buffer_of(each)] for values in (given, written))
        site.reads = [(place, content) for place, tensor in enumerate(tensors) if (content := self._use(tensor))]
        if isinstance(target, ast.Name):
            self._buffers[target.id] = _Buffer()
            site.tensors = [ast.Name(target.id, ast.Load())]
            self._write(site, 0, site.tensors[0])
        elif len(written) == 1 and (site.has_out or returns_it):
            site.tensors, written = written, []
            self._write(site, 0, site.tensors[0])
        else:
            site.writes.append(Content("", site=len(self.sites)))  # It stands for the call, as a tuple of results does.
        for slot, tensor in enumerate(written):
            self._write(site, -1 if target else slot, tensor)
        self.sites.append(site)

    def _read_kernel(self, site: Site, call: ast.Call) -> None:
        pointers = self._pointers_of(site.name)
        if pointers is None or len(pointers) > len(call.args):
            self.unknown.append(site.name)
            return
        uses = [
            use
            for argument, pointer in zip(call.args, pointers, strict=False)
            if (use := self._use_of(argument, pointer))
        ]
        if not any(use.is_written for use in uses):
            self.unknown.append(site.name)
            return
        site.is_kernel, site.tensors = True, [use.tensor for use in uses]
        site.reads = [(place, c) for place, use in enumerate(uses) if use.is_read and (c := self._use(use.tensor))]
        for place, use in enumerate(uses):
            if use.is_written:
                self._write(site, place, use.tensor)
        self.sites.append(site)

    def _use_of(self, argument: ast.expr, pointer: tuple[str, bool] | None) -> _Use | None:
        match argument:
            case ast.Call(ast.Attribute(tensor, "item")):  # A Triton kernel takes a number on the CPU by value.
                return _Use(tensor, is_read=True, is_written=False)
        if pointer is None or _WORKSPACE.match(ast.unparse(argument)):
            return None
        (name, is_written), buffer = pointer, self._buffer_of(argument)
        if buffer is None:
            return _Use(argument, not is_written, is_written)
        is_new = buffer.content is None and (
            buffer.whole is None or buffer.whole.content is None or buffer.whole.reuses
        )
        if is_new or buffer.reuses > (1 if name.startswith("in_out") else 0):
            # It holds nothing yet, so it is an output, even of a template or a user's kernel that does not say so.
            return _Use(argument, is_read=False, is_written=is_written or not name.startswith("in_ptr"))
        return _Use(argument, is_read=True, is_written=is_written)

    def _pointers_of(self, kernel: str) -> list[tuple[str, bool] | None] | None:
        """For each argument that is a tensor, its name in the kernel and whether it is written."""
        match self._kernels.get(kernel):
            case ast.Call(ast.Attribute(_, "cpp_pybinding"), [types, ast.Constant(str(code))]):
                signature = re.search(r'extern "C".*?\bkernel\((.*?)\)', code, re.DOTALL)
                names = [parameter.split()[-1] for parameter in signature[1].split(",")] if signature else []
                kinds = ast.literal_eval(types)
                return [
                    (name, not kind.startswith("const")) if kind.endswith("*") else None
                    for kind, name in zip(kinds, names if len(names) == len(kinds) else [""] * len(kinds), strict=True)
                ]
        if (triton := _compat.triton_signature(self._scope.get(kernel))) is None:
            return None
        kinds, mutated = triton
        return [
            (name, name in mutated or name.startswith(("out_ptr", "in_out_ptr"))) if kind.startswith("*") else None
            for name, kind in kinds.items()
            if kind != "constexpr"
        ]

    def _buffer_of(self, value: ast.expr) -> _Buffer | None:
        match value:
            case ast.Name(name) if name not in self._buffers and isinstance(self._scope.get(name), torch.Tensor):
                return self._buffers.setdefault(name, _Buffer(content=Content(name, is_input=True, position=-1)))
            case ast.Name(name):
                return self._buffers.get(name)
            case ast.Call(ast.Name("reinterpret_tensor"), [inner, *_]) | ast.Subscript(inner):
                return self._buffer_of(inner)
            case ast.Call(ast.Attribute(ast.Attribute(_, "view"), "dtype"), [inner, *_]):
                return self._buffer_of(inner)
        return None

    def _use(self, value: ast.expr) -> Content | None:
        buffer = self._buffer_of(value)
        if buffer is None:
            return None
        content = buffer.content or (buffer.whole.content if buffer.whole else None)
        pending = [content] if content else []
        while pending:
            pending[-1].is_used = True
            pending += pending.pop().parts
        return content

    def _write(self, site: Site, position: int, value: ast.expr) -> None:
        buffer = self._buffer_of(value) or _Buffer()
        name = next(
            (node.id for node in ast.walk(value) if isinstance(node, ast.Name) and node.id in self._buffers), ""
        )
        content = Content(name, buffer.shape, buffer.dtype, len(self.sites), position, is_used=buffer.is_callers)
        site.writes.append(content)
        buffer.content, buffer.reuses = content, 0
        while whole := buffer.whole:
            if whole.content is None or whole.reuses or whole.content.site is not None or whole.content.is_input:
                whole.content, whole.reuses = Content("", whole.shape, whole.dtype), 0
            if content not in whole.content.parts:
                whole.content.parts.append(content)
            buffer, content = whole, whole.content


def _flat(values: list[ast.expr]) -> list[ast.expr]:
    return [item for value in values for item in (value.elts if isinstance(value, ast.List) else [value])]


def _shape_of(sizes: ast.expr) -> tuple[str, ...] | None:
    return tuple(map(ast.unparse, sizes.elts)) if isinstance(sizes, ast.Tuple) else None
