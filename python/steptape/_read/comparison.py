"""Compares two implementations. docs/compare.md explains the verdicts and the fields."""

import os
import re
import sys
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from .. import _arguments, _command
from .._arguments import AnyPath, Steps
from .._records import Place, describe_place
from ..errors import InvalidArgument
from .trace import Checkpoints, Trace, checkpoint_paths

_MOST_SHOWN, _MOST_LINES = 5, 12
_FIGURES = ("gap", "error", "added", "float64_error", "jump")

T = TypeVar("T")


@dataclass(frozen=True)
class Both(Generic[T]):
    """One value for each run."""

    a: T
    b: T


@dataclass(frozen=True)
class Suspect(Place):
    arguments: str  # Those that are no tensors, as in "eps=1e-05".


@dataclass(frozen=True)
class Constant:
    """An argument or a constant in which the suspects differ. A run without a counterpart has None."""

    name: str
    a: str | None
    b: str | None


@dataclass(frozen=True)
class Harm(Place):
    side: Literal["a", "b"]
    message: str


@dataclass(frozen=True)
class ErrorSource(Place):
    side: Literal["a", "b"]
    dtype: str
    added: float
    error: float


@dataclass(frozen=True)
class ComparedResult:
    name: str
    gap: float | None  # In float64.
    error: float  # In the runs' own dtypes.


@dataclass(frozen=True)
class ComparedLayer:
    name: str
    a: Place
    b: Place
    error: float
    float64_error: float | None
    jump: float


@dataclass(frozen=True)
class Comparison:
    verdict: Literal["equivalent", "different", "undecided"]
    message: str
    details: list[str]
    executed: bool  # Otherwise it goes by kept values.
    reason: str | None  # Why it is undecided.
    steps: Both[list[int]]
    gap: float | None  # The largest relative distance between the runs' results in float64,
    error: float | None  # and in their own dtypes.
    resolution: float | None  # A gap below this counts as rounding.
    results: list[ComparedResult]
    suspects: Both[list[Suspect]]  # The likeliest first.
    fed_by: Both[list[Suspect]]
    constants: list[Constant]
    harm: list[Harm]
    error_sources: list[ErrorSource]
    profile: list[ComparedLayer]
    jump: int | None  # The row of the profile in which the error jumps.

    def __str__(self) -> str:
        lines = [self.message, *self.details]
        for name, suspects, feeders in (("A", self.suspects.a, self.fed_by.a), ("B", self.suspects.b, self.fed_by.b)):
            lines += [f"The suspects in {name}:"] * bool(suspects)
            lines += [f"  {describe_place(each)}  {each.source_text}".rstrip() for each in suspects[:_MOST_SHOWN]]
            with_line = {each.source: each for each in feeders if each.source}.values()
            lines += [f"The lines that fed them in {name}:"] * bool(with_line)
            lines += [f"  {each.source}  {each.source_text}".rstrip() for each in [*with_line][:_MOST_LINES]]
        lines += ["The ops that add the most error:"] * bool(self.error_sources)
        lines += [f"  {each.added:.1e} in {each.side.upper()}, {describe_place(each)}" for each in self.error_sources]
        return re.sub(r"/\S*/site-packages/", "", "\n".join(lines))


def compare(
    a: Trace | AnyPath,
    b: Trace | AnyPath,
    *,
    steps: Steps | None = None,
    steps_a: Steps | None = None,
    steps_b: Steps | None = None,
    execute: bool = True,
    state: Checkpoints = None,
) -> Comparison:
    """Tells whether two runs differ by rounding or by a bug. It executes them in float64 if both are rerunnable."""
    first, second = (run if isinstance(run, Trace) else Trace(run) for run in (a, b))
    ranks = {trace._rank for trace in (first, second)} - {None}
    if len(ranks) > 1:
        raise InvalidArgument(f"the traces were opened as ranks {first._rank} and {second._rank}. Open the same rank")
    chosen = {"steps": steps, "steps-a": steps_a, "steps-b": steps_b}
    texts = {flag: _arguments.steps_text(value) for flag, value in chosen.items() if value is not None}
    if empty := [flag for flag, text in texts.items() if not text]:
        raise InvalidArgument(f"{empty[0].replace('-', '_')} is empty, so there is nothing to compare")
    flags = [f"--{flag}={text}" for flag, text in texts.items()]
    numbers = {"attempt-a": first._attempt, "attempt-b": second._attempt, "rank": next(iter(ranks), None)}
    flags += [f"--{flag}={value}" for flag, value in numbers.items() if value is not None]
    flags += [f"--state={path}" for path in (*first._state, *second._state, *checkpoint_paths(state))]
    flags += [] if execute else ["--no-execute"]
    python = {"STEPTAPE_RERUN_PYTHON": os.environ.get("STEPTAPE_RERUN_PYTHON") or sys.executable}
    return comparison_of(_command.run_json("compare", first.path, second.path, *flags, variables=python))


def comparison_of(answer: dict[str, Any]) -> Comparison:
    def made(kind: type[T], listed: list[dict[str, Any]]) -> list[T]:
        return [kind(**_with_floats(fields)) for fields in listed]

    fields: dict[str, Any] = _with_floats(answer) | {"jump": answer["jump"], "steps": Both(**answer["steps"])}
    for name in ("suspects", "fed_by"):
        fields[name] = Both(**{side: made(Suspect, listed) for side, listed in answer[name].items()})
    rows = [row | {"a": Place(**row["a"]), "b": Place(**row["b"])} for row in answer["profile"]]
    fields["profile"] = made(ComparedLayer, rows)
    kinds: dict[str, type] = {
        "results": ComparedResult,
        "constants": Constant,
        "harm": Harm,
        "error_sources": ErrorSource,
    }
    fields.update({name: made(kind, answer[name]) for name, kind in kinds.items()})
    return Comparison(**fields)


def _with_floats(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has an infinity as text."""
    return fields | {name: float(fields[name]) for name in _FIGURES if fields.get(name) is not None}
