"""Records a tree of modules, which Gluon calls blocks: the model's inputs, each module's outputs, and gradients."""

from __future__ import annotations

import abc
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from .._kinds import Kind
from ..errors import InvalidArgument
from .recording import LATEST, Edge, Recording, source_line

_DEEPEST_NESTING = 8
_MOST_GUESSED_EDGES = 16
_MOST_NODES_VISITED = 256


@dataclass(frozen=True)
class Named:
    module: Any
    name: str  # Its path, or for an unnamed root its class.
    path: str


@dataclass
class Call:
    named: Named
    frame: FrameType
    arguments: list[Edge] = field(default_factory=list)  # The sources of what it was given.
    results: list[Edge] = field(default_factory=list)  # Of the modules that it has called.
    heads: list[Edge] | None = None  # The sources of its outputs, if a graph gave them.

    @property
    def seen(self) -> list[Edge]:
        return self.arguments + self.results


def name_modules(model: object, expected: type, children: Callable[[Any], Mapping[str, Any]]) -> dict[int, Named]:
    """The modules of a model, or of a dict of models, by identity. One that is shared has its first name."""
    named: dict[int, Named] = {}

    def visit(module: Any, path: str) -> None:
        if module is not None and id(module) not in named:
            named[id(module)] = Named(module, path or type(module).__name__, path)
            for key, child in children(module).items():
                visit(child, joined(path, key))

    for prefix, root in model.items() if isinstance(model, Mapping) else [("", model)]:
        if not isinstance(root, expected):
            raise InvalidArgument(
                f"the model is a {type(root).__name__}, and must be a {expected.__name__} or a dict of them"
            )
        visit(root, str(prefix))
    return named


def joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key


class ModuleRecording(Recording):
    """Code between modules is not recorded, so a tensor that it made has no producer.

    Its sources are then found through the autograd graph, if the framework shows that. Otherwise they are taken to be
    the latest tensors that the enclosing module has seen.
    """

    _modules: dict[int, Named]

    @abc.abstractmethod
    def _is_training(self, module: Any) -> bool: ...

    @abc.abstractmethod
    def _names_held_by(self, module: Any) -> Iterable[str]:
        """The module's own parameters and buffers."""

    @abc.abstractmethod
    def _gradients(self) -> Iterable[tuple[str, str, Any]]:
        """The name, scope and gradient of each parameter that has one, in the model's order."""

    def _autograd_node(self, tensor: Any) -> Any:
        """An object with `next_functions`, or None."""
        return None

    def _enter(self, module: Any, args: object, kwargs: object, frame: FrameType) -> None:
        """`frame` lasts as long as the call, so it tells which calls an exception has ended."""
        named = self._modules.get(id(module))
        if named is None or not self._on_own_thread():
            return
        with self._guard():
            while self._stack and all(outer is not self._stack[-1].frame for outer, _ in traceback.walk_stack(frame)):
                self._stack.pop()
            if not self._stack:
                self._begin_call(named.name, training=self._is_training(module))
                self._release_older_graphs(named)
            call, outermost = Call(named, frame), not self._stack
            if self._listening:
                for name, tensor in (*self._tensors_in(args, "input"), *self._tensors_in(kwargs, "input")):
                    if not self._is_elsewhere(tensor):
                        call.arguments += self._input(name, tensor) if outermost else self._sources(tensor)
                if self._backlog is None:
                    self._native.begin_op(named.name, type(module).__name__, "forward", "")
            self._stack.append(call)

    def _leave(self, output: object, frame: FrameType) -> None:
        depth = next((depth for depth, call in enumerate(self._stack) if call.frame is frame), None)
        if depth is None:
            return
        with self._guard():
            del self._stack[depth + 1 :]
            try:
                if self._listening:
                    self._record_call(self._stack[-1], [tensor for _, tensor in self._tensors_in(output)])
            finally:
                self._stack.pop()
                if not self._stack:
                    self._end_backlog()

    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        if self._takes_gradients:
            self._tracker.gradients_accumulated()
            if self._listening:
                with self._guard():
                    self._record_gradients(self._gradients())
        return result

    def _before_update(self) -> None:
        self._record_gradients(found for found in self._gradients() if f"{found[0]}.grad" not in self._calls)

    def _forget_step(self) -> None:
        super()._forget_step()
        self._stack: list[Call] = []
        self._forget_producers()

    def _forget_producers(self) -> None:
        self._inputs: set[Edge] = set()
        # By identity. Neither framework's objects can be referred to weakly, so each is held while it is known.
        self._by_tensor: dict[int, tuple[Any, Edge]] = {}
        self._by_node: dict[int, tuple[Any, list[Edge]]] = {}
        self._nodes_of_calls: dict[str, list[list[int]]] = {}  # Of each outermost module.
        self._nodes_of_this_call: list[int] = []

    def _release_older_graphs(self, outermost: Named) -> None:
        """A node keeps its whole graph alive. A loop's variables hold that of the call before, and so does this."""
        calls = self._nodes_of_calls.setdefault(outermost.name, [])
        while len(calls) > 1:
            for key in calls.pop(0):
                self._by_node.pop(key, None)
        self._nodes_of_this_call = []
        calls.append(self._nodes_of_this_call)

    def _record_gradients(self, gradients: Iterable[tuple[str, str, Any]]) -> None:
        for name, scope, gradient in reversed(list(gradients)):
            self._record_gradient(name, scope, gradient)

    def _record_call(self, call: Call, tensors: list[Any]) -> None:
        if tensors and all(map(self._is_elsewhere, tensors)):
            return
        named, inputs = call.named, call.heads
        if inputs is None:
            inputs = [edge for tensor in tensors for edge in self._sources(tensor)] if call.results else call.seen
            inputs += [(name, LATEST) for name in self._names_held_by(named.module)]
        edges = self._record(
            named.name,
            [self._memory(tensor) for tensor in tensors],
            type=type(named.module).__name__,
            inputs=inputs,
            scope=named.path,
            source=source_line(call.frame),
        )
        self._note(tensors, edges)
        if len(self._stack) > 1:
            self._stack[-2].results += edges

    def _input(self, name: str, tensor: Any) -> list[Edge]:
        """What comes from another recorded model, as a loss's first argument does, is no input."""
        sources = self._sources(tensor)
        if self._inputs.issuperset(sources):
            sources = self._record(name, [self._memory(tensor)], Kind.INPUT)
            self._inputs.update(sources)
            self._note([tensor], sources)
        return sources

    def _note(self, tensors: list[Any], edges: list[Edge]) -> None:
        # Two references are the entry's and the argument's: the run has let go of that tensor.
        self._by_tensor = {key: entry for key, entry in self._by_tensor.items() if sys.getrefcount(entry[0]) > 2}
        made: dict[int, tuple[Any, list[Edge]]] = {}
        for tensor, edge in zip(tensors, edges, strict=True):
            if (node := self._autograd_node(tensor)) is None:
                self._by_tensor[id(tensor)] = (tensor, edge)
            else:
                made.setdefault(id(node), (node, []))[1].append(edge)
        self._by_node |= made
        self._nodes_of_this_call += made

    def _sources(self, tensor: Any) -> list[Edge]:
        node = self._autograd_node(tensor)
        if node is None and id(tensor) in self._by_tensor:
            return [self._by_tensor[id(tensor)][1]]
        found: list[Edge] = []
        nodes, visited = [node], {id(None)}
        for node in nodes:  # The list grows as the walk goes on.
            if id(node) in visited or len(visited) > _MOST_NODES_VISITED:
                continue
            visited.add(id(node))
            if id(node) in self._by_node:
                found += self._by_node[id(node)][1]
            else:
                nodes += node.next_functions
        return found or (self._stack[-1].seen[-_MOST_GUESSED_EDGES:] if self._stack else [])

    def _tensors_in(self, value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
        if self._is_tensor(value):
            yield path, value
        elif isinstance(value, Mapping | list | tuple) and depth < _DEEPEST_NESTING:
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._tensors_in(item, f"{path}.{key}", depth + 1)
