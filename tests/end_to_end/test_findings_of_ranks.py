"""What shows only when two real gloo ranks are compared."""

import json
import subprocess

import pytest

import steptape
from support import replica_runs
from support.commands import steptape_command
from support.scripts import TORCHRUN, environment

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("replicas")
    command = [*TORCHRUN, "--nproc-per-node=2", replica_runs.__file__, made]
    subprocess.run(command, env=environment(OMP_NUM_THREADS=1), check=True, timeout=500)
    return made


@pytest.mark.parametrize("level", replica_runs.LEVELS)
@pytest.mark.parametrize("run", replica_runs.RUNS)
def test_the_first_finding(folder, run, level):
    expected = replica_runs.RUNS[run][2]
    hits = steptape.open(folder / f"{run}-{level}").check().hits
    assert [(hit.condition, hit.cause, hit.step, hit.tensor) for hit in hits] == ([expected] if expected else [])


@pytest.mark.parametrize("run", ["no_sync", "ddp_same_data"])
def test_a_follower_and_why_compare_the_ranks_too(folder, run):
    condition, _, step, tensor = replica_runs.RUNS[run][2]
    news = steptape_command("check", folder / f"{run}-ops", "--follow", "--json", status=1).stdout.splitlines()[0]
    assert (json.loads(news)["condition"], json.loads(news)["rank"]) == (condition, 1)
    found = steptape.open(folder / f"{run}-ops").why()
    assert (found.symptom, found.origin.step, found.origin.tensor) == (condition, step, tensor)
