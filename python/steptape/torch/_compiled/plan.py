"""Says, for each statement of a graph's code, where in the model its ops belong. probe/graph_parts.h has the fields."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ... import _native
from ..._kinds import Effect
from ..._source import text_of_line
from .._model.names import NamedModule
from .dynamo_graph import DynamoGraph, Line

_MOST_FUSED = 64  # A compiled optimizer fuses the same few ops for every parameter.
_LONGEST_TEXT = 200
_PLAIN_NAMES = {"truediv": "div", "itruediv": "div_", "iadd": "add_", "isub": "sub_", "imul": "mul_"}
_MODE_WORDS = ("Dropout", "DropPath", "StochasticDepth", "BatchNorm")

Lines = tuple[str, str, str, str, str]  # As in steptape_lines, after the source.

_NO_LINES: Lines = ("", "", "", "", "")
_LIKE_CALLER = -2  # As GraphOp::kOfSubgraph.


class Context(NamedTuple):
    """Where a graph is called."""

    modules: tuple[NamedModule | None, ...] = (None,)  # One for each call in the graph, and last the one that runs it.
    lines: tuple[str, str, str, str] = ("", "", "", "")  # They stand in for those that Dynamo leaves out.


class Origin(NamedTuple):
    op: int | None  # Of Dynamo's graph.
    label: str = ""  # Its own name, for a node without such an op.
    has_line: bool = True


@dataclass
class PlannedOp:
    origin: Origin
    fused: list[Origin] = field(default_factory=list)
    forward: int = -1
    arguments: str = ""
    effects: int = 0
    is_partly_written: bool = False
    reads: Sequence[int] = ()
    given: Sequence[int] = ()
    writes: Sequence[int] = ()
    follows: Sequence[int] = ()
    is_in_subgraph: bool = False
    # These two are set for the modules that run it.
    module: int = -1
    lines: Lines = _NO_LINES


@dataclass
class PlannedResult:
    module: int
    tensor: int
    shape: list[int] | None = None
    lines: Lines = _NO_LINES


@dataclass
class PlannedSite:
    ops: list[PlannedOp]
    is_kernel: bool = False
    writes_its_tensor: bool = False
    runs_subgraph: bool = False
    results: list[PlannedResult] = field(default_factory=list)


class Plan:
    def __init__(self, code: int, script: DynamoGraph | None, sites: list[PlannedSite], first_result: int = -1) -> None:
        self.script = script
        self.is_part = False  # Whether DDP has split Dynamo's graph, and other parts have the rest of its modules.
        self._code, self._sites, self._first_result = code, sites, first_result

    def in_context(self, context: Context, *, is_forward: bool) -> _native.GraphPlan:
        for op in (op for site in self._sites for op in site.ops):
            fused = dict.fromkeys("\t".join(map(_one_field, self.describe(each, context))) for each in op.fused)
            op.lines = (*self._lines_of(op.origin, context), "".join(f"{line}\n" for line in [*fused][:_MOST_FUSED]))
            if op.is_in_subgraph:
                op.module = _LIKE_CALLER
            elif self.script and op.origin.op is not None:
                op.module = self._named_call(op.origin.op, context)
                op.effects |= Effect.NO_GRAD * self.script.ops[op.origin.op].no_grad
        sites = self._with_fused_modules(context) if is_forward else self._sites
        for result in (result for site in sites for result in site.results):
            last = Origin(self.script.calls[result.module].last_op if self.script else None)
            result.lines = (*self._lines_of(last, context), "")
        names = [(named.name, named.path, named.type) if named else ("", "", "") for named in context.modules]
        return _native.GraphPlan(self._code, sites, names, self._first_result)

    def describe(self, origin: Origin, context: Context) -> tuple[str, str, str, str]:
        """Its name, its module, its line and the code there."""
        label, call = origin.label, -1
        if self.script and origin.op is not None:
            label, call = self.script.ops[origin.op].label, self._named_call(origin.op, context)
        named = context.modules[call]
        return _PLAIN_NAMES.get(label, label), named.path if named else "", *self._lines_of(origin, context)[:2]

    def _named_call(self, op: int, context: Context) -> int:
        assert self.script
        call = self.script.ops[op].call
        while call >= 0 and context.modules[call] is None:
            call = self.script.calls[call].parent
        return call

    def _lines_of(self, origin: Origin, context: Context) -> tuple[str, str, str, str]:
        if not self.script or origin.op is None or not origin.has_line:
            return "", "", "", ""
        op = self.script.ops[origin.op]
        source = _source_and_text(op.line) if op.line else context.lines[:2]
        return *source, *(_source_and_text(op.user_line) if op.user_line else context.lines[2:])

    def _with_fused_modules(self, context: Context) -> list[PlannedSite]:
        """The mode of a dropout or a norm matters even if its output is no buffer, and so does a whole model."""
        if not self.script or not self._sites:
            return self._sites
        sites = [replace(site, results=[*site.results]) for site in self._sites]
        stored = {result.module for site in sites for result in site.results}
        origins = [[op.origin.op for op in site.ops if op.origin.op is not None] for site in sites]
        reached = [*itertools.accumulate((max(ops, default=-1) for ops in origins), max)]
        earliest = min(itertools.chain.from_iterable(origins), default=0)
        for number, (call, named) in enumerate(zip(self.script.calls, context.modules, strict=False)):
            matters = named and (named.path == named.root or any(word in named.type for word in _MODE_WORDS))
            is_here = not self.is_part or earliest <= call.last_op <= reached[-1]
            if matters and is_here and number not in stored:
                place = min(bisect.bisect_left(reached, call.last_op), len(sites) - 1)
                sites[place].results.append(PlannedResult(number, -1))
        return sites


def _source_and_text(line: Line) -> tuple[str, str]:
    text = text_of_line(*line).strip()
    file = line.file.encode(errors="backslashreplace").decode()
    return f"{file}:{line.number}", text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def _one_field(text: str) -> str:
    return text.replace("\t", " ").replace("\n", " ")
