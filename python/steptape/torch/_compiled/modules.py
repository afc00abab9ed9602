"""Finds the modules that a graph was traced through. One graph may serve many, as when each block is compiled."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping
from types import FrameType
from typing import Any, NamedTuple

from torch import nn

from .. import _compat

# Dynamo's name for a value, such as L['self'].layers[0]. L holds the frame's locals, and G its globals.
_VARIABLE = re.compile(r"\b([LG])\['([^']+)'\]")
_STEP = re.compile(r"\.(\w+)|\[(-?\d+)\]|\['([^']*)'\]")


class _Root(NamedTuple):
    is_local: bool
    variable: str
    steps: tuple[tuple[bool, Any], ...]  # Whether each is an attribute, and its name or index.


class Locator(NamedTuple):
    root: int | None  # None if no variable leads to it.
    children: tuple[str, ...]
    id: int  # Of the module that was traced.


class ModuleFinder:
    """It holds no module. While the graph is traced it has the frame's variables, until `end_tracing`."""

    def __init__(self, local_scope: Mapping[str, Any], global_scope: Mapping[str, Any]) -> None:
        self._scopes: tuple[Mapping[str, Any], ...] = (global_scope, local_scope)
        self._roots: list[_Root] = []
        self._locators: dict[int, Locator] = {}

    def locate(self, key: str, path: str) -> Locator:
        """For an entry of `nn_module_stack`."""
        number = re.match(r"\d+", key)
        module_id = int(number[0]) if number else 0
        if module_id not in self._locators and (variable := _VARIABLE.search(path)):
            with contextlib.suppress(LookupError, AttributeError, TypeError):
                self._add_root(variable, path)
        return self._locators.get(module_id, Locator(None, (), module_id))

    def end_tracing(self) -> None:
        self._scopes, self._locators = (), {}

    def roots_in(self, frame: FrameType | None) -> list[nn.Module | None]:
        """`frame` is the one that runs the graph."""
        return [frame and _module_at(root, frame) for root in self._roots]

    def _add_root(self, variable: re.Match[str], path: str) -> None:
        is_local, position = variable[1] == "L", variable.end()
        value = self._scopes[is_local][variable[2]]
        steps: list[tuple[bool, Any]] = []
        while not isinstance(value, nn.Module) and (step := _STEP.match(path, position)):
            steps.append((True, step[1]) if step[1] else (False, int(step[2]) if step[2] else step[3]))
            value, position = _follow(value, steps[-1]), step.end()
        root = _Root(is_local, variable[2], tuple(steps))
        if isinstance(value, nn.Module) and root not in self._roots:
            for name, module in value.named_modules():
                children = tuple(name.split(".")) if name else ()
                self._locators.setdefault(id(module), Locator(len(self._roots), children, id(module)))
            self._roots.append(root)


def id_of_module(locator: Locator, roots: list[nn.Module | None]) -> int:
    module = None if locator.root is None else roots[locator.root]
    if module is None:
        return locator.id
    for child in locator.children:
        if (module := _compat.children_of(module).get(child)) is None:
            return 0
    return id(module)


def _follow(value: Any, step: tuple[bool, Any]) -> Any:
    return getattr(value, step[1]) if step[0] else value[step[1]]


def _module_at(root: _Root, frame: FrameType) -> nn.Module | None:
    try:
        value = (frame.f_locals if root.is_local else frame.f_globals)[root.variable]
        for step in root.steps:
            value = _follow(value, step)
    except (LookupError, AttributeError, TypeError):
        return None
    return value if isinstance(value, nn.Module) else None
