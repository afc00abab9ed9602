"""Says, for each statement of a graph's code, where in the model its ops belong. probe/graph_parts.h has the fields."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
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
    # These two are set for the modules that run it.
    module: int = -1
    lines: Lines | None = None


@dataclass
class PlannedResult:
    module: int
    tensor: int
    shape: list[int] | None = None
    lines: Lines | None = None


@dataclass
class PlannedSite:
    ops: list[PlannedOp]
    is_kernel: bool = False
    writes_its_tensor: bool = False
    results: list[PlannedResult] = field(default_factory=list)


class Plan:
    def __init__(self, code: int, script: DynamoGraph | None, sites: list[PlannedSite], first_result: int = -1) -> None:
        self.script = script
        self._code, self._sites, self._first_result = code, sites, first_result

    def for_modules(self, modules: Sequence[NamedModule | None], *, is_forward: bool) -> _native.GraphPlan:
        """`modules` has one for each of the script's calls, and last the one that runs the graph."""
        for op in (op for site in self._sites for op in site.ops):
            fused = dict.fromkeys("\t".join(map(_one_field, self.describe(each, modules))) for each in op.fused)
            op.lines = self._lines_of(op.origin, "".join(f"{line}\n" for line in [*fused][:_MOST_FUSED]))
            if self.script and op.origin.op is not None:
                op.module = self._named_call(op.origin.op, modules)
                op.effects |= Effect.NO_GRAD * self.script.ops[op.origin.op].no_grad
        sites = self._with_fused_modules(modules) if is_forward else self._sites
        for result in (result for site in sites for result in site.results):
            result.lines = self._lines_of(Origin(self.script.calls[result.module].last_op if self.script else None), "")
        names = [(named.name, named.path, named.type) if named else ("", "", "") for named in modules]
        return _native.GraphPlan(self._code, sites, names, self._first_result)

    def describe(self, origin: Origin, modules: Sequence[NamedModule | None]) -> tuple[str, str, str, str]:
        """Its name, its module, its line and the code there."""
        if not self.script or origin.op is None:
            return origin.label, modules[-1].path if modules[-1] else "", "", ""
        call, lines = self._named_call(origin.op, modules), self._lines_of(origin, "")
        label, named = self.script.ops[origin.op].label, modules[call]
        return _PLAIN_NAMES.get(label, label), named.path if named else "", *(lines[:2] if lines else ("", ""))

    def _named_call(self, op: int, modules: Sequence[NamedModule | None]) -> int:
        assert self.script
        call = self.script.ops[op].call
        while call >= 0 and modules[call] is None:
            call = self.script.calls[call].parent
        return call

    def _lines_of(self, origin: Origin, fused: str) -> Lines | None:
        if not self.script or not self.script.caller or origin.op is None or not origin.has_line:
            return "", "", "", "", fused
        op, (source, text, user_source, user_text) = self.script.ops[origin.op], self.script.caller
        if op.line:
            source, text = _source_and_text(op.line)
        if op.user_line:
            user_source, user_text = _source_and_text(op.user_line)
        return source, text, user_source, user_text, fused

    def _with_fused_modules(self, modules: Sequence[NamedModule | None]) -> list[PlannedSite]:
        """The mode of a dropout or a norm matters even if its output is no buffer, and so does a whole model."""
        if not self.script or not self._sites:
            return self._sites
        sites = [PlannedSite(s.ops, s.is_kernel, s.writes_its_tensor, [*s.results]) for s in self._sites]
        stored = {result.module for site in sites for result in site.results}
        for number, (call, named) in enumerate(zip(self.script.calls, modules, strict=False)):
            if (
                named
                and number not in stored
                and (named.path == named.root or any(w in named.type for w in _MODE_WORDS))
            ):
                reached = (site for site in sites if any((op.origin.op or 0) >= call.last_op for op in site.ops))
                next(reached, sites[-1]).results.append(PlannedResult(number, -1))
        return sites


def _source_and_text(line: Line) -> tuple[str, str]:
    text = text_of_line(*line).strip()
    file = line.file.encode(errors="backslashreplace").decode()
    return f"{file}:{line.number}", text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def _one_field(text: str) -> str:
    return text.replace("\t", " ").replace("\n", " ")
