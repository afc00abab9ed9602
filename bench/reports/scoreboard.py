"""Scores the first finding of `steptape check` on public bug reports that are retold as small programs.

`known` has the reports that the findings were designed from, and `found` has others that were collected apart from that
work. A program shows its bug when it has no argument, and is healthy with `fixed`. Each folder's `answers.toml` has a
table for each program, with these keys:

- `report` is where the bug was reported.
- `condition` lists the conditions that are a right first finding.
- `cause`, if given, is the cause that this finding must have.
- `names`, if given, is a regular expression that must be found in its tensor and message.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

if not __package__:  # Run as a script, which puts only its own folder on the path.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from printing import row

Hit = dict[str, Any]

_TARGET_PERCENT = {"found": 80, "known": None}
_LONGEST_SECONDS = 600


class NoVerdict(Exception):
    """The program or Steptape failed, so the trace says nothing about the findings."""


@dataclass(frozen=True)
class Case:
    program: Path
    report: str
    condition: list[str]
    cause: str | None = None
    names: str | None = None

    @property
    def name(self) -> str:
        return self.program.stem

    @property
    def group(self) -> str:
        return self.program.parent.name


@dataclass(frozen=True)
class _Score:
    case: Case
    right: bool
    silent: bool
    text: str


def cases(names: Sequence[str] = ()) -> list[Case]:
    """The cases and groups that are named, or else all."""
    return [
        Case(folder / f"{name}.py", **answer)
        for folder in map(Path(__file__).resolve().with_name, _TARGET_PERCENT)
        for name, answer in tomllib.loads((folder / "answers.toml").read_text(encoding="utf-8")).items()
        if not names or name in names or folder.name in names
    ]


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # Two cases run at once, and some have two ranks.
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=_LONGEST_SECONDS)


def _failure(what: str, process: subprocess.CompletedProcess[str]) -> NoVerdict:
    last_line = process.stderr.strip().rpartition("\n")[2]
    return NoVerdict(f"{what} ended with status {process.returncode}: {last_line}")


def record(case: Case, steptape: Path, trace: Path, *, fixed: bool = False) -> list[Hit]:
    """Records the case into `trace`, unless that exists, and returns its findings, gravest first."""
    if not trace.exists():
        arguments = ["fixed"] if fixed else []
        recorded = _run(steptape, "record", "-o", trace, "--", sys.executable, case.program, *arguments)
        if recorded.returncode != 0 and (fixed or "exception" not in case.condition):
            shutil.rmtree(trace, ignore_errors=True)  # Or a later run would score it.
            raise _failure("record", recorded)
    checked = _run(steptape, "check", trace, "--json")
    if checked.returncode not in (0, 1, 3):
        raise _failure("check", checked)
    hits: list[Hit] = json.loads(checked.stdout)["hits"]
    return hits


def is_right(case: Case, hits: Sequence[Hit]) -> bool:
    """Whether the first finding is the right answer."""
    if not hits:
        return False
    first = hits[0]
    text = f"{first.get('tensor') or ''} {first.get('message') or ''}"
    return (
        first["condition"] in case.condition
        and case.cause in (None, first.get("cause"))
        and (case.names is None or re.search(case.names, text) is not None)
    )


def _describe(hit: Hit) -> str:
    cause = f" ({hit['cause']})" if hit.get("cause") else ""
    place = f" at {hit['tensor']}" if hit.get("tensor") else ""
    return f"{hit['condition']}{cause}{place}"


def _score(case: Case, steptape: Path, folder: Path) -> _Score:
    try:
        hits = record(case, steptape, folder / case.name)
        false_alarms = record(case, steptape, folder / f"{case.name}-fixed", fixed=True)
    except (NoVerdict, subprocess.TimeoutExpired) as error:
        return _Score(case, right=False, silent=False, text=f"FAILED: {error}")
    right = is_right(case, hits)
    answer = "right" if right else f"wrong answer: {_describe(hits[0])}" if hits else "no answer"
    healthy = f"fixed has {_describe(false_alarms[0])}" if false_alarms else "fixed is silent"
    return _Score(case, right, not false_alarms, f"{answer}; {healthy}")


def print_scores(steptape: Path, keep: Path | None = None, names: Sequence[str] = ()) -> None:
    """Scores the cases and groups that are named, or else all. Traces stay in `keep`, and are used again from there."""
    scores = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(2) as pool:
        folder = keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for score in pool.map(lambda case: _score(case, steptape.absolute(), folder), cases(names)):
            print(f"{score.case.group:<7}{score.case.name:<23}{score.text}", flush=True)
            scores.append(score)
    for group, target in _TARGET_PERCENT.items():
        if ours := [score for score in scores if score.case.group == group]:
            right, silent = sum(score.right for score in ours), sum(score.silent for score in ours)
            detail = f"{right} of {len(ours)}; silent on {silent} of {len(ours)} fixed programs"
            row(f"right first answer, {group} reports", 100 * right / len(ours), "%", detail, at_least=target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steptape", type=Path, help="the program to score")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep traces here, and use those that are there")
    parser.add_argument("names", nargs="*", default=[], metavar="NAME", help="a case, or `found` or `known`")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - {case.name for case in cases()} - set(_TARGET_PERCENT):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if not options.steptape.is_file():
        parser.error(f"no such program: {options.steptape}")
    print_scores(options.steptape, options.keep, options.names)


if __name__ == "__main__":
    main()
