"""Executes a run in float64 beside its rerun, and tells observers of each value in both.

It takes the rerun's random numbers, and makes every decision, such as an argmax, anew.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ... import _native
from .._rerun.defaults import with_defaults
from .._rerun.distances import is_inexact
from .._rerun.execution import Watcher, pair_results
from .._rerun.float64 import call_in_float64, widen
from .._rerun.graph import StoredGraph
from .._rerun.graph_ops import dropout_scale
from .._rerun.memory import Memory, write
from .._rerun.ops import Op
from .._rerun.recipe import Call, Check, Key, Load, Recipe, View, views_in
from .constants import plain_arguments
from .flow import Flow, Node, Origin
from .inputs import Inputs
from .measure import is_short
from .observer import Called, Observer
from .shadow_graph import GraphShadow
from .sources import Sources
from .storages import Storages

_IGNORES_ITS_FIRST_ARGUMENT = frozenset({"copy_", "fill_", "zero_"})
_GIVES_ONLY_DRAWS = ("_like", "bernoulli", "bernoulli_", "multinomial", "poisson")

_Computed = dict[View, torch.Tensor]


class Shadow(Watcher):
    def __init__(self, recipes: Sequence[Recipe], inputs: Inputs, flow: Flow, observers: Sequence[Observer]) -> None:
        self._inputs = inputs
        self._flow = flow
        self._observers = observers
        self._items: dict[float, float] = {}  # For each result of one number, its value in float64.
        self._sources = Sources(recipes, inputs, flow, observers)

    def begin(self, step: Recipe, memory: Memory) -> None:
        self._step, self._native, self._wide = step.step, memory, Storages(step, memory)
        self._graphs = GraphShadow(step.step, self._wide, self._flow, self._observers)
        self._unplaced: dict[View, Node] = {}
        self._latest: list[Node] = []  # The results of the last call.
        self._is_changed = False
        self._sources.begin(step, self._wide)
        for observer in self._observers:
            observer.begin(step)

    def began_with(self, name: str, key: Key, view: View) -> None:
        self._sources.state(name, key, view)

    def changed(self, name: str) -> None:
        self._is_changed = True

    def before_load(self, load: Load) -> None:
        self._load, self._brings_news = load, not self._sources.has_already(load)

    def loaded(self, view: View) -> None:
        if self._brings_news:
            self._sources.load(self._load, is_changed=self._is_changed)
        self._is_changed = False
        self._show(self._load.recorded, None, view)

    def before_call(self, call: Call, op: Op, arguments: list[Any]) -> None:
        targets = {id(self._native.tensor(view)) for view in call.written}
        self._arguments = _with_copies(arguments, targets) if targets else arguments

    def after_call(self, call: Call, op: Op) -> None:
        wide = op.bind(self._traced(call.arguments), lambda view: widen(self._wide.tensor(view)))
        called, self._arguments = Called(call, op, self._arguments, with_defaults(op, call, wide)), []
        origin, note, computed = self._draw(called) if op.draws(call.arguments) else self._compute(called)
        views = call.outputs()
        parents = [self._parents(call, op, view) for view in views]
        arguments = plain_arguments(
            [parameter.name for parameter in op.parameters], with_defaults(op, call, call.arguments)
        )
        if "scaled_dot_product" in op.label and "backward" not in op.label:
            arguments.setdefault("scale", called.native[0].shape[-1] ** -0.5)
        siblings = range(len(self._flow.nodes), len(self._flow.nodes) + len(views) - len(call.written))
        for slot, view in enumerate(views):
            node = self._add(origin, call, view, parents=parents[slot], arguments=arguments, note=note)
            node.siblings = siblings if node.index in siblings and parents[0] == parents[-1] else range(0)
            is_computed = self._store(node, view, computed.get(view), is_in_place=view in call.written)
            self._tell(node, view, called._replace(slot=slot) if is_computed else None)
        self._latest = self._flow.nodes[siblings.start :]

    def failed(self, call: Call, reason: str) -> None:
        for view in call.outputs():
            self._wide.tensor(view).zero_()
            self._add(Origin.UNEXECUTED, call, view, note=reason).is_lost = True

    def check(self, name: str, check: Check, tensor: torch.Tensor) -> None:
        if (node := self._unplaced.pop(check.view, None)) and not check.held:
            node.recorded = check.recorded
            for other in self._latest if node in self._latest[:1] else ():  # Such as a batch norm's running mean.
                other.near = check.recorded
        self._flow.lend_place(self._wide.writers_of(check.view), check.recorded)
        self._sources.check(check)
        if not self._wide.is_only_read(check.view.storage):
            self._show(check.recorded, check.key, check.view)

    def freed(self, storage: int) -> None:
        self._sources.release(storage)
        self._wide.free(storage)

    def executes_graphs(self) -> bool:
        return True

    def graph(self, graph: StoredGraph, memory: Memory) -> None:
        self._graphs.execute(graph)

    def _add(self, origin: Origin, call: Call, view: View, **more: Any) -> Node:
        earlier = self._wide.writers_of(view)
        more["holds_weight"] = any(self._flow[index].holds_weight for index in earlier)
        more["operand"] = self._flow.operand_of(earlier)
        node = self._unplaced[view] = self._flow.add(
            self._step, origin, call.op_type, self._native.tensor(view), **more
        )
        self._wide.note_writers(view, [node.index])
        return node

    def _store(self, node: Node, view: View, values: torch.Tensor | None, *, is_in_place: bool) -> bool:
        """Gives the view its `values`. False if those cannot serve, and it takes the run's own or a table's."""
        native = self._native.tensor(view)
        if values is not None and values.shape != native.shape:
            for observer in self._observers:
                observer.left_the_tape(node)
            stand_in = native
        elif node.origin is Origin.OP and (table := self._inputs.tables.find(native)) is not None:
            node.parents, stand_in = set(), table
        elif values is None:
            stand_in = native
        else:
            if not is_in_place:
                self._wide.take(view, values)
            return True
        write(self._wide.tensor(view), stand_in)
        return False

    def _tell(self, node: Node, view: View, called: Called | None) -> None:
        native, wide = self._native.tensor(view), self._wide.tensor(view)
        if node.numel == 1 and node.dtype is torch.float32 and not is_short(native):
            self._items[native.item()] = wide.item()
        for observer in self._observers:
            observer.made(node, native, wide, called)
            if node.operand is not None:
                observer.overwritten(node.operand, [node.index], native, wide)

    def _traced(self, operands: list[Any]) -> list[Any]:
        """A number that has all the bits of an earlier result has come from its item()."""
        return [self._items.get(each, each) if type(each) is float else each for each in operands]

    def _compute(self, called: Called) -> tuple[Origin, str, _Computed]:
        call = called.call
        if any(is_inexact(getattr(torch, view.dtype)) and not self._wide.is_wide(view) for view in call.outputs()):
            return Origin.UNEXECUTED, "the bits of its result are also read as another dtype", {}
        try:
            computed = dict(pair_results(call, call_in_float64(called.op, called.wide)))
        except (RuntimeError, IndexError, TypeError) as error:
            return Origin.UNEXECUTED, "in float64 it raised: " + str(error).partition("\n")[0], {}
        return Origin.OP, "", computed | {view: self._wide.tensor(view) for view in call.written}

    def _draw(self, called: Called) -> tuple[Origin, str, _Computed]:
        call = called.call
        if called.op.label == "native_dropout":
            (x, share, trains), (result, mask) = called.wide, call.outputs()
            return Origin.RANDOM, "", {result: x * self._native.tensor(mask) * dropout_scale(share, trains)}
        reads_floats = any(view not in call.written and "float" in view.dtype for view in views_in(call.arguments))
        if reads_floats and not called.op.label.endswith(_GIVES_ONLY_DRAWS):
            return Origin.UNEXECUTED, "it draws random numbers inside its kernel", {}
        return Origin.RANDOM, "", {}

    def _parents(self, call: Call, op: Op, result: View) -> set[int]:
        operands = call.arguments
        if op.label.endswith("_like") or op.label.startswith("new_") or op.label in _IGNORES_ITS_FIRST_ARGUMENT:
            operands = operands[1:]
        elif op.label.startswith(("_foreach_", "_fused_")) and type(operands[0]) is list:
            length, lists = len(operands[0]), [each for each in (*call.results, *operands) if type(each) is list]
            place = next((each.index(result) for each in lists if result in each), None)
            if place is not None:  # It works on each tensor of a list by itself.
                operands = [each[place] if type(each) is list and len(each) == length else each for each in operands]
        return {index for view in views_in(operands) for index in self._wide.writers_of(view)}

    def _show(self, recorded: _native.Tensor, key: Key | None, view: View) -> None:
        nodes, native, wide = self._wide.writers_of(view), self._native.tensor(view), self._wide.tensor(view)
        for observer in self._observers:
            observer.shown(recorded, key, nodes, native, wide)


def _with_copies(arguments: list[Any], of: set[int]) -> list[Any]:
    """`of` has the ids of the tensors to copy."""
    return [
        _with_copies(each, of) if type(each) is list else each.clone() if id(each) in of else each for each in arguments
    ]
