"""Puts a call to the probe before and after some statements of a graph's Python code.

Only the function in memory changes. Its text, the compiler's caches and the kernels stay as they are.
"""

from __future__ import annotations

import ast
import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import CodeType, FunctionType

from torch import fx

from ... import _native
from .. import _hooks

_BEGIN, _END = "_steptape_begin_site", "_steptape_end_site"
_MOST_SITES = 1 << 24
_codes = itertools.count(_MOST_SITES, _MOST_SITES)
_interpreted: weakref.WeakKeyDictionary[fx.Node, int] = weakref.WeakKeyDictionary()

# For a statement: the number by which the probe knows it, and the tensors that it is told of afterwards.
Marks = Mapping[ast.stmt, tuple[int, Sequence[ast.expr]]]


class NotItsSource(Exception):
    """The function was not compiled from this text, as after an edit by hand."""


def new_code() -> int:
    """A graph's sites are numbered from this on."""
    return next(_codes)


def marked_code(function: FunctionType, definition: ast.FunctionDef, marks: Marks) -> CodeType:
    original = function.__code__
    marked = _compile(_with_marks(definition, marks), original.co_filename)
    if set(marked.co_names) - {_BEGIN, _END} != set(original.co_names) or original.co_freevars:
        raise NotItsSource(function.__qualname__)
    return marked


def install(function: FunctionType, code: CodeType) -> None:
    """The marks do nothing outside a recorded call of their graph, so they may stay."""
    function.__globals__.update({_BEGIN: _native.begin_site, _END: _native.end_site})
    function.__code__ = code


def mark_interpreted(node: fx.Node, site: int) -> None:
    """For a graph that has no code, because `fx.Interpreter` runs it."""
    _watch_interpreters()
    _interpreted[node] = site


@functools.cache
def _watch_interpreters() -> None:
    _hooks.wrap(fx.Interpreter, "run_node", _run_node)


def _run_node(original: Callable[..., object], interpreter: fx.Interpreter, node: fx.Node) -> object:
    if (site := _interpreted.get(node)) is None:
        return original(interpreter, node)
    _native.begin_site(site)
    result = original(interpreter, node)
    _native.end_site(site, result)
    return result


def _compile(definition: ast.stmt, file: str) -> CodeType:
    module = compile(ast.Module([definition], []), file, "exec", dont_inherit=True)
    return next(code for code in reversed(module.co_consts) if isinstance(code, CodeType))


def _with_marks(statement: ast.stmt, marks: Marks) -> ast.stmt:
    result = copy.copy(statement)
    for part in ("body", "orelse"):
        if isinstance(block := getattr(statement, part, None), list):
            setattr(result, part, [new for old in block for new in _marked(old, marks)])
    return result


def _marked(statement: ast.stmt, marks: Marks) -> list[ast.stmt]:
    if statement not in marks:
        return [_with_marks(statement, marks)]
    number, tensors = marks[statement]

    def call(name: str, arguments: Sequence[ast.expr]) -> ast.stmt:
        mark = ast.Expr(ast.Call(ast.Name(name, ast.Load()), [ast.Constant(number), *arguments], []))
        return ast.fix_missing_locations(ast.copy_location(mark, statement))

    return [call(_BEGIN, []), statement, call(_END, tensors)]
