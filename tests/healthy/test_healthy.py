"""Healthy scripts, recorded as they are, on which `check` must find nothing. `./run findings` records all of them."""

import os

import pytest

from healthy.runs import all_runs
from support.provided import provide
from support.scripts import record, verdict

# Those that came closest to a false alarm.
IN_EVERY_TEST_RUN = {"grpo", "heads_take_turns", "late_branch", "zero_gates", "mixture_of_experts", "wgan_gp"}
RUNS = [run for run in all_runs() if run.name in IN_EVERY_TEST_RUN or os.environ.get("STEPTAPE_THOROUGH")]
assert IN_EVERY_TEST_RUN.issubset(run.name for run in RUNS)


@pytest.mark.slow
@pytest.mark.parametrize("level", ["ops", "modules"] if os.environ.get("STEPTAPE_THOROUGH") else ["ops"])
@pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)
def test_a_healthy_run_has_no_finding(tmp_path, run, level):
    if run.long:
        provide("images")
    done = record(tmp_path, str(run.file), run.name, STEPTAPE_LEVEL=level, OMP_NUM_THREADS=1)
    assert done.returncode == 0, done.stderr
    report = verdict(tmp_path / "run")
    assert (report["hits"], report["status"]) == ([], 0)
    assert report["steps"] >= (2000 if run.long else 10)
