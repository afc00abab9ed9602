"""Reads the Python code that Inductor writes around its kernels: what it launches, and which buffers each reads."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _compat
from .aten_graph import short_dtype

_OP_PREFIXES = ("extern_kernels.", "aten.", "torch.ops.", "_quantized.", "inductor_ops.", "torch._")
_PARTITION = re.compile(r"self\.partitions\[(\d+)\]")
_ALLOCATES = re.compile(r"empty_strided\w*|alloc_from_pool")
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

    function: str
    statement: ast.stmt
    name: str
    is_kernel: bool
    tensors: list[ast.expr] = field(default_factory=list)  # A kernel's arguments, or an op's result.
    reads: list[tuple[int, Content]] = field(default_factory=list)  # Each with its place among the tensors it is given.
    writes: list[Content] = field(default_factory=list)
    has_out: bool = False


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
                    self._read_assignment(statement, target, value, function)
                case ast.Expr(ast.Call() as call):
                    self._read_call(statement, call, None, function)
                case ast.Return(ast.Tuple(results)) if function == self._main:
                    self.results = [self._use(result) for result in results]
                case ast.Return(ast.Tuple(results)):
                    for result in results:
                        self._use(result)
                case _:
                    for part in ("body", "orelse"):
                        self._read_block(getattr(statement, part, []), function)

    def _read_assignment(self, statement: ast.stmt, target: ast.expr, value: ast.expr, function: str) -> None:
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
                for item in items:
                    self._use(item)
            case ast.Call():
                self._read_call(statement, value, target, function)

    def _read_call(self, statement: ast.stmt, call: ast.Call, target: ast.expr | None, function: str) -> None:
        path = ast.unparse(call.func)
        name = path.removesuffix(".run")
        if partition := _PARTITION.fullmatch(path):
            self._read_function(f"partition_{partition[1]}")
        elif name in self._kernels or name != path:
            self._read_kernel(Site(function, statement, name, is_kernel=True), call)
        elif path in self._defined:
            self._read_function(path)
        elif isinstance(call.func, ast.Attribute) and (buffer := self._buffer_of(call.func.value)):
            site = Site(function, statement, call.func.attr, is_kernel=False)
            self._read_op(site, [call.func.value, *call.args], call.func.value if buffer and not target else None, None)
        elif path.startswith(_OP_PREFIXES) and not path.startswith("torch._C"):
            parts = path.removeprefix("torch.ops.").split(".")
            out = next((keyword.value for keyword in call.keywords if keyword.arg == "out"), None)
            given = [*call.args, *(keyword.value for keyword in call.keywords if keyword.value is not out)]
            site = Site(function, statement, parts[-1 if path.startswith("torch._") else 1], False, has_out=bool(out))
            self._read_op(site, given, out or (None if target or not given else given[0]), target)

    def _read_op(self, site: Site, given: list[ast.expr], written: ast.expr | None, target: ast.expr | None) -> None:
        flat = [item for value in given for item in (value.elts if isinstance(value, ast.List) else [value])]
        tensors = [tensor for tensor in flat if self._buffer_of(tensor)]
        site.reads = [(place, content) for place, tensor in enumerate(tensors) if (content := self._use(tensor))]
        if isinstance(target, ast.Name):
            self._buffers[target.id], written = _Buffer(), ast.Name(target.id, ast.Load())
        if written is not None and self._buffer_of(written):
            site.tensors = [written]
            self._write(site, 0, written)
        self.sites.append(site)

    def _read_kernel(self, site: Site, call: ast.Call) -> None:
        pointers = self._pointers_of(site.name)
        if pointers is None or len(pointers) > len(call.args) or not any(p and p[1] for p in pointers):
            self.unknown.append(site.name)
            return
        uses = [(argument, use) for argument, use in zip(call.args, pointers, strict=False) if use]
        uses = [(argument, use) for argument, use in uses if not _WORKSPACE.match(ast.unparse(argument))]
        site.tensors = [argument for argument, _ in uses]
        for place, (argument, (name, is_written)) in enumerate(uses):
            buffer = self._buffer_of(argument)
            is_read = not is_written or (buffer is not None and buffer.reuses <= name.startswith("in_out"))
            if is_read and (content := self._use(argument)):
                site.reads.append((place, content))
        for place, (argument, (_, is_written)) in enumerate(uses):
            if is_written:
                self._write(site, place, argument)
        self.sites.append(site)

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


def _shape_of(sizes: ast.expr) -> tuple[str, ...] | None:
    return tuple(map(ast.unparse, sizes.elts)) if isinstance(sizes, ast.Tuple) else None
