"""Answers a worker's request to compare its trace with another. The fields come as text."""

import os
from collections.abc import Sequence
from typing import Any

from ... import _native
from .._rerun import checkpoints
from .._rerun.session import Progress
from .inputs import reconcile
from .layers import Profile
from .numbers import rate_for
from .pairing import Pairing
from .report import report_of
from .run import Run
from .side import Side
from .verdict import judge


class Service:
    def __init__(self, path: str, checkpoint_paths: Sequence[str], progress: Progress) -> None:
        self._path = path
        self._checkpoint = checkpoints.load(checkpoint_paths)
        self._progress = progress

    def runs(
        self,
        rank_a: str,
        attempt_a: str,
        steps_a: str,
        path_b: str,
        rank_b: str,
        attempt_b: str,
        steps_b: str,
        chosen: str,
    ) -> dict[str, Any]:
        a = self._open(self._path, rank_a, attempt_a, steps_a, takes_all=bool(chosen))
        b = self._open(path_b, rank_b, attempt_b, steps_b, takes_all=bool(chosen))
        try:
            return compare(a, b)
        finally:
            self._progress(0, 0)

    def _open(self, path: str, rank: str, attempt: str, steps: str, *, takes_all: bool) -> Run:
        trace = _native.Trace.open(_native.Source(os.fsencode(path), int(rank), int(attempt) if attempt else None))
        return Run(trace, [*map(int, steps.split(","))], self._checkpoint, self._progress, takes_all=takes_all)


def compare(a: Run, b: Run) -> dict[str, Any]:
    if a.trains or b.trains:  # After an update, only a run that has had the same updates can be compared.
        count = min(len(a.steps), len(b.steps)) if a.trains == b.trains else 1
        for run in (run for run in (a, b) if run.trains):
            run.keep_steps(count)
    inputs, rate = reconcile(a.inputs(), b.inputs()), rate_for(max(a.count_numbers(), b.count_numbers()))
    profile = Profile(of_ops=False)
    first, second = (
        Side(number, run, inputs[number], rate, profile.observer(number, first_step_only=run.trains))
        for number, run in enumerate((a, b))
    )
    pairing = Pairing((a, b), (first.results, second.results))
    return report_of((first, second), pairing, judge((first, second), pairing), profile)
