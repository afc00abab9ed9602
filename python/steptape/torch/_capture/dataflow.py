"""Works out which recorded tensors a module's outputs were computed from. probe/lineage.h does the same."""

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

_LATEST_CALL = -1
_MOST_NODES_VISITED = 256

# A recorded tensor: its node, the call of that node, and NAME or NAME:SLOT.
_Producer = tuple[str, int, str]


class Dataflow:
    """The producers of one step's tensors. It keeps no tensor and no autograd node alive.

    Code between modules, such as a residual addition, is not recorded. So edges are found by walking the autograd graph
    back to the nearest recorded outputs and parameters. Without autograd, only a module's direct arguments are seen.
    """

    def __init__(self, parameter_names: Mapping[int, str]) -> None:
        self._parameter_names = parameter_names
        self.calls: dict[str, int] = {}
        self._token = object()  # A node that outlives its step is unknown to the next.
        self._by_identity: dict[int, tuple[weakref.ref[torch.Tensor], _Producer]] = {}

    def add(self, name: str, outputs: Sequence[torch.Tensor]) -> None:
        call = self.calls.get(name, 0)
        self.calls[name] = call + 1
        for slot, tensor in enumerate(outputs):
            producer = (name, call, f"{name}:{slot}" if slot else name)
            node: Any = tensor.grad_fn
            if node is None:
                self._by_identity[id(tensor)] = (weakref.ref(tensor), producer)
            else:
                node.metadata[self._token] = producer

    def rewind(self, calls: dict[str, int]) -> None:
        """The entries since `calls` are gone. They were made without autograd."""
        self.calls = calls
        known = self._by_identity.items()
        self._by_identity = {key: entry for key, entry in known if entry[1][1] < calls.get(entry[1][0], 0)}

    def sources(
        self,
        outputs: Sequence[torch.Tensor],
        arguments: Sequence[object],
        parameters: Iterable[object],
        is_plain_layer: bool,
    ) -> list[tuple[str, int]]:
        found: dict[tuple[str, int], None] = {}  # An ordered set, so that equal steps give equal programs.
        if is_plain_layer and arguments and isinstance(arguments[0], torch.Tensor):
            outputs, arguments = [arguments[0]], ()  # There is nothing to find inside it, so the walk starts before it.
        for argument in arguments:
            self._note_leaf(argument, found)
        for tensor in outputs:
            node: Any = tensor.grad_fn
            if node is None:
                self._note_leaf(tensor, found)
            elif producer := node.metadata.get(self._token):
                self._note(producer, found)
            else:
                self._walk([node], found)
        for parameter in parameters:
            if name := self._parameter_names.get(id(parameter)):
                found[name, _LATEST_CALL] = None
        return list(found)

    def _walk(self, nodes: list[Any], found: dict[tuple[str, int], None]) -> None:
        visited: set[Any] = {None}
        for node in nodes:  # The list grows as the walk goes on.
            if node in visited or len(visited) > _MOST_NODES_VISITED:
                continue
            visited.add(node)
            if producer := node.metadata.get(self._token):
                self._note(producer, found)
            elif parents := node.next_functions:
                nodes.extend([parent for parent, _ in parents])
            else:
                self._note_leaf(getattr(node, "variable", None), found)

    def _note_leaf(self, tensor: object, found: dict[tuple[str, int], None]) -> None:
        """Notes a parameter, or a recorded tensor that has no autograd node."""
        if name := self._parameter_names.get(id(tensor)):
            found[name, _LATEST_CALL] = None
        elif (known := self._by_identity.get(id(tensor))) and known[0]() is tensor:
            self._note(known[1], found)

    def _note(self, producer: _Producer, found: dict[tuple[str, int], None]) -> None:
        name, call, tensor = producer
        found[tensor, _LATEST_CALL if call + 1 == self.calls[name] else call] = None
