"""Executes the compiled graphs of one step in float64, op by op, so that each op is a node of the run's flow."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from .._rerun import graph_ops
from .._rerun.distances import is_inexact
from .._rerun.graph import Evaluation, Rounding, StoredGraph, Value
from .._rerun.memory import write
from .._rerun.recipe import View, views_in
from .constants import plain_arguments
from .flow import Flow, Node, Origin
from .observer import Observer
from .storages import Storages

_DRAWS = re.compile("rand|native_dropout|bernoulli")


class GraphShadow:
    def __init__(self, step: int, storages: Storages, flow: Flow, observers: Sequence[Observer]) -> None:
        self._step = step
        self._storages = storages
        self._flow = flow
        self._observers = observers
        self._saved: tuple[dict[View, Value], dict[View, Value]] = ({}, {})

    def execute(self, graph: StoredGraph) -> None:
        storages = self._storages
        narrow = Evaluation(graph, storages.native, Rounding.AS_FUSED, self._saved[0])
        wide = Evaluation(graph, storages, Rounding.FLOAT64, self._saved[1])
        results: dict[int, Any] = {number: None for _, number in graph.outputs()}
        nodes: dict[int, set[int]] = {}  # For each of the graph's, those of the flow that stand for it.
        for number, _ in zip(narrow.run(), wide.run(), strict=True):
            inner = graph.nodes[number]
            nodes[number] = set().union(*(nodes[other] for other in inner.inputs))
            if inner.op == "input" and type(argument := graph.argument_of(inner)) is View:
                nodes[number] = set(storages.writers_of(argument))
            elif inner.dtype is not None and inner.op not in ("input", "overwritten"):
                node = self._add(graph, number, wide, nodes[number])
                self._tell(graph, number, node, narrow.values[number].value, wide.values[number].value)
                nodes[number] = {node.index}
            if number in results:
                results[number] = wide.values[number].value
        given = {view.storage for view in views_in(graph.instruction.arguments)}
        for view, number in graph.outputs():
            if view.storage not in given or view in graph.instruction.written:
                values, target = results[number], storages.tensor(view)
                fits = isinstance(values, torch.Tensor) and values.numel() == target.numel()
                write(target, values if fits else torch.zeros_like(target))
                self._note_writers(view, sorted(nodes[number]))
        for observer in self._observers:
            observer.graph(graph, storages.native)

    def _note_writers(self, view: View, nodes: list[int]) -> None:
        storages = self._storages
        if (operand := self._flow.operand_of(storages.writers_of(view))) is not None:
            for index in nodes:
                self._flow[index].operand = operand
            for observer in self._observers:
                observer.overwritten(operand, nodes, storages.native.tensor(view), storages.tensor(view))
        storages.note_writers(view, nodes)

    def _add(self, graph: StoredGraph, number: int, wide: Evaluation, parents: set[int]) -> Node:
        inner, (values, is_random) = graph.nodes[number], wide.values[number]
        maker = graph.nodes[inner.inputs[0]] if inner.op == "getitem" else inner
        is_lost = not isinstance(values, torch.Tensor)
        is_draw = is_random or (number in wide.taken and (not is_inexact(inner.dtype) or _DRAWS.search(maker.name)))
        origin, note = Origin.RANDOM if is_draw else Origin.OP, ""
        if is_lost or number in wide.missed or (number in wide.taken and not is_draw):
            origin = Origin.UNEXECUTED
            note = wide.refusals[-1][1] if wide.refusals else "its kernel also draws random numbers"
        like = torch.empty(0 if is_lost else values.shape, dtype=inner.dtype, device="meta")
        arguments = plain_arguments(graph_ops.parameter_names(maker.op), maker.arguments)
        arguments |= plain_arguments([*maker.keywords], [*maker.keywords.values()])
        node = self._flow.add(self._step, origin, maker.op_type, like, parents=parents, arguments=arguments, note=note)
        node.inner, node.is_lost = (inner.scope, inner.source), is_lost
        read = (wide.values[other].value for other in inner.inputs)
        node.is_view = not inner.is_in_place and any(_share_memory(values, each) for each in read)
        return node

    def _tell(self, graph: StoredGraph, number: int, node: Node, native: Any, wide: Any) -> None:
        certain = [
            each.recorded for each in graph.tensors_of.get(number, ()) if each.op >= 0 and not graph.is_guess(each)
        ]
        if certain:
            self._flow.lend_place([node.index], certain[0])
        if isinstance(native, torch.Tensor) and isinstance(wide, torch.Tensor) and native.shape == wide.shape:
            for observer in self._observers:
                observer.made(node, native, wide, None)
                for recorded in certain:
                    observer.shown(recorded, None, [node.index], native, wide)


def _share_memory(a: Any, b: Any) -> bool:
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and a.untyped_storage() is b.untyped_storage()
