"""Answers a worker's request to compare its trace with another. The fields come as text."""

import os
from collections.abc import Sequence
from typing import Any

from .._rerun import checkpoints
from .._rerun.service import open_trace
from .._rerun.session import Progress
from .inputs import reconcile
from .layers import Profile
from .numbers import rate_for
from .pairing import Pairing
from .report import report_of
from .run import Run
from .side import Side
from .steps import choose_steps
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
        traces = open_trace(self._path, rank_a, attempt_a), open_trace(path_b, rank_b, attempt_b)
        steps = choose_steps(
            traces, [[*map(int, each.split(","))] for each in (steps_a, steps_b)], are_named=bool(chosen)
        )
        if os.path.samefile(self._path, path_b) and (rank_a, attempt_a, steps_a) == (rank_b, attempt_b, steps_b):
            steps[0].notes.append("A and B are the same trace.")
        a, b = (Run(*each, self._checkpoint, self._progress) for each in zip(traces, steps, strict=True))
        try:
            return compare(a, b)
        finally:
            self._progress(0, 0)


def compare(a: Run, b: Run) -> dict[str, Any]:
    inputs, rate = reconcile(a.inputs(), b.inputs()), rate_for(max(a.count_numbers(), b.count_numbers()))
    profile = Profile(of_ops=False)
    first, second = (
        Side(number, run, inputs[number], rate, profile.observer(number, first_step_only=run.trains))
        for number, run in enumerate((a, b))
    )
    pairing = Pairing((first, second))
    return report_of((first, second), pairing, judge((first, second), pairing), profile)
