"""Executes one of Inductor's graphs op by op, from the description that a rerunnable step has of it."""

from __future__ import annotations

import contextlib
import enum
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ...errors import DamagedTrace
from .. import _compat
from .._compiled.aten_graph import nodes_in
from . import graph_ops, ops
from .defaults import defaults_of
from .memory import Memory, device_for
from .recipe import Graph, GraphTensor, View, values_of, views_in

_DTYPES = {short: dtype for dtype, short in _compat.short_dtype_names.items()}
_HALVES = (torch.float16, torch.bfloat16)
_FAULTS = (RuntimeError, LookupError, TypeError, ValueError, ArithmeticError, AttributeError)
_DROPOUT = "aten.native_dropout.default"
_REPLAYS_A_DRAW = ("higher_order.run_and_save_rng_state", "higher_order.run_with_rng_state")
_NEEDS_ITS_BITS = frozenset({"aten.view.dtype", "aten.nextafter.default"})


class Node(NamedTuple):
    op: str
    arguments: list[Any]
    keywords: dict[str, Any]
    dtype: torch.dtype | None  # None if it is no single tensor.
    part_of: str  # These three are of the op that the script called.
    scope: str
    source: str
    inputs: list[int]

    @property
    def name(self) -> str:
        """Such as "add"."""
        return self.op.split(".")[1] if "." in self.op else self.op

    @property
    def is_in_place(self) -> bool:
        return self.name.endswith("_") and bool(self.inputs)

    @property
    def op_type(self) -> str:
        return self.op.rpartition(".")[0].replace(".", "::") or self.op


class Launch(NamedTuple):
    """One of the graph's recorded ops."""

    writes: list[int | None]  # The node of each output.
    nodes: list[int]
    kernel: str  # Empty for a product or another fallback op.


class StoredGraph:
    def __init__(self, graph: Graph) -> None:
        self.instruction = graph
        self.tensors_of: dict[int, list[GraphTensor]] = defaultdict(list)  # What was recorded of each node.
        self.device = device_for(next((view.device for view in views_in([graph.results, graph.arguments])), "cpu"))
        self.without_node: list[GraphTensor] = []
        try:
            self._read(json.loads(graph.description.read_bytes().tobytes()))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise DamagedTrace(f"the description of a compiled graph is damaged: {error!r}") from None

    def node_of(self, tensor: GraphTensor) -> int | None:
        if tensor.op >= 0:
            writes = self.launches[tensor.op].writes
            return None if tensor.slot >= len(writes) else writes[tensor.slot]
        place, results = -1 - tensor.op, self.instruction.results
        if place < len(results):
            return self.results[place]
        return self._last_writes.get(self.instruction.written[place - len(results)])

    def outputs(self) -> list[tuple[View, int]]:
        """Its results and the arguments that it writes, each with the node that it holds in the end."""
        written = [(view, self._last_writes.get(view)) for view in self.instruction.written]
        pairs = [*zip(self.instruction.results, self.results, strict=False), *written]
        return [(view, node) for view, node in pairs if view and node is not None]

    def is_guess(self, tensor: GraphTensor) -> bool:
        """Whether the buffer may hold another node than `node_of` gives. A graph's results are always certain."""
        return tensor.op >= 0 and self.node_of(tensor) in self.guesses

    def argument_of(self, node: Node) -> Any:
        return self.instruction.arguments[node.arguments[0]]

    def _read(self, fields: dict[str, Any]) -> None:
        self.nodes: list[Node] = []
        for op, arguments, keywords, dtype, place in fields["nodes"]:
            inputs = [*dict.fromkeys(nodes_in([arguments, [*keywords.values()]]))]
            if not all(0 <= other < len(self.nodes) for other in inputs):
                raise ValueError("a node reads a later one")
            label, scope, source = map(str, fields["places"][place])
            self.nodes.append(Node(str(op), arguments, keywords, _DTYPES.get(dtype), label, scope, source, inputs))
        self.launches = [Launch(**launch) for launch in fields["ops"]]
        self.results: list[int | None] = [next(nodes_in(result), None) for result in fields["results"]]
        self.guesses, self.is_backward = set(fields["guesses"]), bool(fields["is_backward"])
        self.fallbacks = {node for launch in self.launches if not launch.kernel for node in launch.nodes}
        self.stored = {node for launch in self.launches for node in launch.writes} | {*self.results}
        if not all(
            node is None or 0 <= node < len(self.nodes)
            for node in self.stored.union(*(each.nodes for each in self.launches))
        ):
            raise ValueError("an op has no such node")
        self.last_use = {other: number for number, node in enumerate(self.nodes) for other in node.inputs}
        self.last_use |= {result: len(self.nodes) for result in self.results if result is not None}
        holds = {n: self.argument_of(node) for n, node in enumerate(self.nodes) if node.op == "input"}
        self._last_writes: dict[View | None, int] = {}  # For an argument, the node that it holds in the end.
        for number, node in enumerate(self.nodes):
            target = node.inputs[-1] if node.op == "overwritten" else node.inputs[0] if node.is_in_place else None
            if target in holds:
                holds[number] = holds[target]
                self._last_writes[holds[target]] = number
        for tensor in self.instruction.tensors:
            held = self.node_of(tensor)
            (self.without_node if held is None else self.tensors_of[held]).append(tensor)


class Rounding(enum.Enum):
    AS_FUSED = enum.auto()  # A kernel computes in float32, and rounds to 16 bits only what it stores.
    AS_EAGER = enum.auto()
    FLOAT64 = enum.auto()


class Value(NamedTuple):
    value: Any  # None if it could not be computed.
    is_random: bool = False  # It need not be the run's, as when it comes from other random numbers.


class Evaluation:
    """`saved` has what earlier graphs of the step have returned. A backward graph takes those in place of the run's."""

    def __init__(self, graph: StoredGraph, memory: Memory, rounding: Rounding, saved: dict[View, Value]) -> None:
        self.values: dict[int, Value] = {}
        self.refusals: list[tuple[str, str]] = []  # The types of the ops that were not executed, each with why.
        self.taken: set[int] = set()  # The results of random and custom ops, which come from the trace.
        self.missed: set[int] = set()  # Other nodes whose values do, because they could not be computed.
        self._graph, self._memory, self._rounding, self._saved = graph, memory, rounding, saved
        self._refused: set[int] = set()
        self._written = {view.storage for view in graph.instruction.written if view}

    def run(self) -> Iterator[int]:
        """Gives each node once it has a value. Its inputs still have theirs."""
        graph = self._graph
        for number, node in enumerate(graph.nodes):
            self.values[number] = self._stand_in(number, self._evaluate(number, node))
            yield number
            for other in (*node.inputs, number):
                if graph.last_use.get(other, number) == number:
                    del self.values[other]
        for view, result in zip(graph.instruction.results, graph.results, strict=False):
            if view and result is not None and not graph.is_backward:
                self._saved[view] = self.values[result]

    def _evaluate(self, number: int, node: Node) -> Value:
        inputs = [self.values[other] for other in node.inputs]
        if node.op in _REPLAYS_A_DRAW or (node.op == "getitem" and inputs[0].is_random and inputs[0].value is None):
            return Value(None, is_random=True)  # As checkpointing has it.
        if node.op.startswith("higher_order."):
            self._refuse(node, "it is a Triton kernel" if "triton" in node.op else "it runs a graph of its own")
        if "assert" in node.op or node.op.startswith("higher_order.") or any(each.value is None for each in inputs):
            return Value(None)
        try:
            if node.op == "input":
                return self._given(self._graph.argument_of(node))
            if node.op == "constant":
                return Value(self._cast(self._small_constant(node)) if node.dtype else None)
            if node.op == "overwritten":  # Its writer has been executed, on the same memory.
                return Value(inputs[-1].value, any(each.is_random for each in inputs))
            result, draws = self._call(number, node)
        except (ops.Refused, *_FAULTS) as error:
            self._refused.add(number)
            self._refuse(
                node, str(error) if isinstance(error, ops.Refused) else "it raised: " + str(error).partition("\n")[0]
            )
            return Value(None)
        is_random = draws or any(each.is_random for each in inputs)
        is_rounded = self._rounding is Rounding.AS_EAGER or (
            self._rounding is Rounding.AS_FUSED and number in self._graph.stored
        )
        if is_rounded and node.dtype in _HALVES and isinstance(result, torch.Tensor):
            result = result.to(node.dtype)
        return Value(self._cast(result), is_random)

    def _call(self, number: int, node: Node) -> tuple[Any, bool]:
        """Its result, and whether that is random. Fused attention on a GPU, for one, has no kernel for float64."""
        is_fallback = number in self._graph.fallbacks and not node.is_in_place
        if node.op == _DROPOUT and self._rounding is Rounding.FLOAT64:  # `_stand_in` drops what the run dropped.
            x, share, trains = self._bind(node.arguments, as_declared=False)
            return (x * graph_ops.dropout_scale(share, trains), torch.ones_like(x, dtype=torch.bool)), True
        if is_fallback and self._rounding is Rounding.FLOAT64:
            with contextlib.suppress(RuntimeError):
                return self._call_with(node, as_declared=False)
        return self._call_with(node, as_declared=is_fallback or node.op in _NEEDS_ITS_BITS)

    def _call_with(self, node: Node, *, as_declared: bool) -> tuple[Any, bool]:
        arguments = self._bind(node.arguments, as_declared)
        keywords = {name: self._bind(value, as_declared) for name, value in node.keywords.items()}
        if node.inputs and arguments and isinstance(arguments[0], torch.Tensor):
            given = dict(zip(graph_ops.parameter_names(node.op), arguments, strict=False)) | keywords
            dtype = self._graph.nodes[node.inputs[0]].dtype or arguments[0].dtype
            if defaults := defaults_of(node.name, given, dtype, arguments[0].shape):
                arguments, keywords = arguments[:1], dict([*given.items()][1:]) | defaults
        return graph_ops.call(node.op, arguments, keywords), graph_ops.draws(node.op, arguments)

    def _refuse(self, node: Node, reason: str) -> None:
        self.refusals.append((node.op_type if node.op.count(".") > 1 else node.op.replace(".", "::"), reason))
        if "triton" in node.op:  # It may have written to any of its arguments.
            self.values |= {other: self.values[other]._replace(is_random=True) for other in node.inputs}

    def _given(self, argument: Any) -> Value:
        if type(argument) is not View:
            return Value(argument)
        if self._graph.is_backward and (saved := self._saved.get(argument)):
            return saved
        tensor = self._memory.tensor(argument)
        return Value(self._cast(tensor.clone() if argument.storage in self._written else tensor))

    def _small_constant(self, node: Node) -> torch.Tensor:
        if node.arguments[0] is None:
            raise ops.Refused("Inductor's cache lacks its value")
        return torch.tensor(node.arguments[0], dtype=node.dtype)

    def _stand_in(self, number: int, computed: Value) -> Value:
        """The trace keeps what a random op or a custom op gave. A wrong guess would make later kernels look wrong."""
        if computed.value is not None and not computed.is_random:
            return computed
        certain = (each for each in self._graph.tensors_of.get(number, ()) if not self._graph.is_guess(each))
        kept = next((each.recorded for each in certain if each.recorded.is_kept()), None)
        if kept is not None:
            node = self._graph.nodes[number]
            call = node.inputs[0] if node.op in ("getitem", "overwritten") else number
            is_own = computed.is_random or call in self._refused
            (self.taken if is_own else self.missed).add(number)
            values = values_of(kept).to(self._graph.device)
            fits = isinstance(computed.value, torch.Tensor) and computed.value.numel() == values.numel()
            values = values.reshape(computed.value.shape) if fits else values
            if fits and self._graph.nodes[call].op == _DROPOUT and self._rounding is Rounding.FLOAT64:
                values = computed.value * (values != 0)
            return Value(self._cast(values))
        return computed

    def _cast(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(self._dtype(value.dtype))

    def _dtype(self, dtype: torch.dtype) -> torch.dtype:
        if self._rounding is Rounding.FLOAT64 and dtype in (*_HALVES, torch.float32):
            return torch.float64
        if self._rounding is Rounding.FLOAT64 and dtype is torch.complex64:
            return torch.complex128
        return torch.float32 if dtype in _HALVES else dtype

    def _bind(self, argument: Any, as_declared: bool) -> Any:
        if isinstance(argument, list):
            return [self._bind(item, as_declared) for item in argument]
        if not isinstance(argument, dict):
            return argument
        ((kind, text),) = argument.items()
        if kind == "node":
            value, dtype = self.values[text].value, self._graph.nodes[text].dtype
            return value.to(dtype) if as_declared and dtype and isinstance(value, torch.Tensor) else value
        value = graph_ops.constant(kind, text)
        return self._dtype(value) if isinstance(value, torch.dtype) and not as_declared else value
