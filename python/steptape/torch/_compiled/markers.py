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
from typing import Any

from torch import fx

from ... import _native
from ..._source import MARKED_CODE
from .. import _hooks

_BEGIN, _END = "_steptape_begin_site", "_steptape_end_site"
_MOST_SITES = 1 << 24
_codes = itertools.count(_MOST_SITES, _MOST_SITES)
_interpreted: weakref.WeakKeyDictionary[fx.Node, int] = weakref.WeakKeyDictionary()

# The statements that are sites, in order, each with the tensors that the probe is told of afterwards.
Sites = Mapping[ast.stmt, Sequence[ast.expr]]
_Marks = Mapping[ast.stmt, tuple[int, Sequence[ast.expr]]]


class NotItsSource(Exception):
    """The function was not compiled from this text, as after an edit by hand."""


def mark_wrapper(scopes: Sequence[dict[str, Any]], definitions: Mapping[str, ast.FunctionDef], sites: Sites) -> int:
    """For the modules that were loaded from one text. Returns the number by which the probe knows the first site.

    The marks do nothing outside a recorded call of their graph, so they may stay.
    """
    code: int = next((scope[MARKED_CODE] for scope in scopes if MARKED_CODE in scope), None) or next(_codes)
    for scope in (scope for scope in scopes if MARKED_CODE not in scope):
        _mark({_function_in(scope, name): definition for name, definition in definitions.items()}, code, sites)
    return code


def mark_assignments(module: fx.GraphModule) -> tuple[int, list[str]]:
    """Makes a site of each of the graph's nodes. Returns the first one's number, and their names."""
    definition = next(part for part in ast.parse(module.code).body if isinstance(part, ast.FunctionDef))
    assigned: dict[ast.stmt, str] = {
        statement: target.id
        for statement in definition.body
        if isinstance(statement, ast.Assign) and not isinstance(statement.value, ast.Constant)
        if isinstance(target := statement.targets[0], ast.Name)
    }
    function: Any = type(module).forward
    if MARKED_CODE not in function.__globals__:
        sites = {statement: [ast.Name(name, ast.Load())] for statement, name in assigned.items()}
        _mark({function: definition}, next(_codes), sites)
    return function.__globals__[MARKED_CODE], [*assigned.values()]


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


def _function_in(scope: Mapping[str, Any], path: str) -> FunctionType:
    first, *rest = path.split(".")
    function: FunctionType = functools.reduce(getattr, rest, scope[first])
    return function


def _mark(functions: Mapping[FunctionType, ast.FunctionDef], code: int, sites: Sites) -> None:
    marks = {statement: (code + number, tensors) for number, (statement, tensors) in enumerate(sites.items())}
    marked = {f: _compile(_with_marks(tree, marks), f.__code__.co_filename) for f, tree in functions.items()}
    for function, new in marked.items():
        if set(new.co_names) - {_BEGIN, _END} != set(function.__code__.co_names) or function.__code__.co_freevars:
            raise NotItsSource(function.__qualname__)
    for function, new in marked.items():
        function.__globals__.update({_BEGIN: _native.begin_site, _END: _native.end_site, MARKED_CODE: code})
        function.__code__ = new


def _compile(definition: ast.stmt, file: str) -> CodeType:
    module = compile(ast.Module([definition], []), file, "exec", dont_inherit=True)
    return next(code for code in reversed(module.co_consts) if isinstance(code, CodeType))


def _with_marks(statement: ast.stmt, marks: _Marks) -> ast.stmt:
    result = copy.copy(statement)
    for part in ("body", "orelse"):
        if isinstance(block := getattr(statement, part, None), list):
            setattr(result, part, [new for old in block for new in _marked(old, marks)])
    return result


def _marked(statement: ast.stmt, marks: _Marks) -> list[ast.stmt]:
    if statement not in marks:
        return [_with_marks(statement, marks)]
    number, tensors = marks[statement]

    def call(name: str, arguments: Sequence[ast.expr]) -> ast.stmt:
        mark = ast.Expr(ast.Call(ast.Name(name, ast.Load()), [ast.Constant(number), *arguments], []))
        return ast.fix_missing_locations(ast.copy_location(mark, statement))

    return [call(_BEGIN, []), statement, call(_END, tensors)]
