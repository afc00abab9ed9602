"""Whatever the endings, restarts, budget and disk: a harmful NaN never gives status 0, and a healthy job never 1."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

from support.scripts import environment, verdict

SEEDS = range(100 if os.environ.get("STEPTAPE_THOROUGH") else 16)
DEATHS = ["SIGKILL", "SIGTERM", "segv", "_exit"]


def plan_job(chance, harmful):
    """An uncaught exception is a finding, so a healthy job has none."""
    budget = chance.choice(["256KiB", "1MiB", "4GiB"])
    attempts, first = [], 0
    for _ in range(chance.randint(1, 4)):
        last = first + chance.choice([0, 3, 70, 300])
        ending = chance.choice(["finish", "finish", "SIGINT", *DEATHS, *["exception"] * harmful])
        attempts.append({"first": first, "last": last, "ending": ending, "inside_step": chance.random() < 0.5})
        attempts[-1] |= {"budget": budget, "bad_step": None, "value": chance.choice(["nan", "inf"])}
        first = chance.randint(first, last + 1)
    if harmful:
        bad = chance.choice(attempts)
        bad["bad_step"] = chance.choice([bad["last"], chance.randint(bad["first"], bad["last"])])
    return attempts


@pytest.mark.parametrize("harmful", [True, False], ids=["harmful", "healthy"])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_status_is_never_wrong(path, odd, seed, harmful):
    chance = random.Random(f"{seed} {harmful}")
    attempts, disk = plan_job(chance, harmful), chance.choice([100_000, 300_000, 2_000_000, None, None])
    for plan in attempts:
        command = [sys.executable, Path(__file__).with_name("attempt.py"), json.dumps(plan), path]
        variables = environment(STEPTAPE_JOB="job", **(odd(bytes=disk) if disk else {}))
        done = subprocess.run(command, env=variables, cwd=path.parent, capture_output=True, text=True, timeout=120)
        assert (done.returncode == 0) == (plan["ending"] == "finish"), done.stderr
    report = verdict(path)
    assert report["status"] in ((1, 3) if harmful else (0, 3)), (disk, attempts, report)
    if harmful and not disk:
        [bad] = [plan for plan in attempts if plan["bad_step"] is not None]
        found = [(hit["condition"], hit["step"], hit["source"]) for hit in report["hits"]]
        assert (bad["value"], bad["bad_step"], "net.py:7") in found, (attempts, report)
    elif not disk and attempts[-1]["ending"] in DEATHS:
        assert report["status"] == 3, (attempts, report)
