"""The evidence outlives small budgets and full disks, and odd file systems work or are refused."""

import json
import subprocess
import sys
import time

import pytest

import steptape
from support.commands import BIN, steptape_command, wait_for
from support.scripts import assert_planted_nan, environment, record, running, verdict, write

slow = pytest.mark.slow
MIB = 1 << 20

# Each step takes some 4 kB. With `pace` the run prints a line and goes on for good.
PROGRAM = """
import json, os, sys, time, numpy as np, steptape
path, steps, nan, pace, options = sys.argv[1], *map(json.loads, sys.argv[2:])
random = np.random.default_rng(0)
rec = steptape.Recorder(path, **options)
for index in range(steps):
    with rec.step() as step:
        for layer in range(60):
            rec.op(f"fc{layer}", outputs=random.normal(size=4))
        bad = np.nan if step.number == nan else 1.0
        rec.op("head", type="Dense", source="net.py:7", outputs=np.array([bad]))
        rec.log("loss", bad)
    if index == 0: rec.flush(), print(flush=True)
    time.sleep(pace)
if os.environ.get("KILL"): rec.flush(), os._exit(1)
rec.close()
"""


def command(path, steps, nan=-1, pace=0, **options):
    return [sys.executable, "-c", PROGRAM, path, *map(json.dumps, (steps, nan, pace, options))]


def run(command, **variables):
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=300)


def size_of(path):
    return sum(file.stat().st_size for file in path.iterdir())


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def assert_head_is_named(path, step):
    report = verdict(path)
    hits = [(hit["step"], hit["tensor"], hit["op_type"], hit["source"]) for hit in report["hits"]]
    assert (report["status"], hits) == (1, [(step, "head", "Dense", "net.py:7")])


@pytest.mark.parametrize(
    ("free", "nan", "options"), [(MIB, 50, {}), (100_000, 390, {}), (MIB, -1, {"trigger": "max_gt(param=0.5) on loss"})]
)
def test_a_restart_on_a_short_disk_keeps_what_is_pinned(path, odd, free, nan, options):
    run(command(path, 400, nan, **options))
    assert run(command(path, 600, start_step=400), **odd(bytes=size_of(path) + free)).returncode == 0
    assert steptape.open(path, attempt=0).steps == list(range(400))
    if nan >= 0:
        assert_head_is_named(path, nan)
    if free == MIB:
        assert steptape.open(path).steps[-1] == 999


@pytest.mark.parametrize("nan", [5, -1])
def test_a_full_disk_stops_no_restart_and_costs_no_evidence(path, odd, nan):
    run(command(path, 20, nan))
    before = contents(path)
    for _ in range(3):
        done = run(command(path, 10, start_step=20), **odd(bytes=size_of(path)))
        assert (done.returncode, "No space left" in done.stderr) == (0, True), done.stderr
    assert {name: data for name, data in contents(path).items() if data} == {n: d for n, d in before.items() if d}
    assert verdict(path)["status"] == (1 if nan >= 0 else 3)


@pytest.mark.parametrize("killed", ["", "yes"])
def test_a_nan_that_comes_when_the_disk_is_full_is_named(path, odd, killed):
    assert run(command(path, 100, nan=90), **odd(bytes=100_000), KILL=killed).returncode == bool(killed)
    assert 90 not in steptape.open(path).steps
    assert_head_is_named(path, 90)
    run(command(path, 300, start_step=80, budget="256KiB"))  # It evicts all files of the first attempt.
    assert_head_is_named(path, 90)


@pytest.mark.parametrize("options", [{"if_exists": "error", "budget": "256KiB"}, {"budget": 100}, {"keep_steps": "x"}])
def test_a_refused_start_changes_nothing(path, options):
    run(command(path, 200, nan=5))
    before = contents(path)
    with pytest.raises(steptape.Error):
        steptape.Recorder(path, **options)
    assert contents(path) == before


@slow
@pytest.mark.parametrize("later_nan", [-1, 11])
def test_the_first_nan_outlives_a_crash_loop(path, later_nan):
    run(command(path, 12, nan=5, budget="1MiB"), KILL=1)
    for _ in range(60):
        run(command(path, 3, nan=later_nan, start_step=10, budget="1MiB"), KILL=1)
    assert_head_is_named(path, 5)
    assert (5 in steptape.open(path).steps, size_of(path) <= MIB) == (True, True)


@slow
@pytest.mark.parametrize("skips", [False, True])
def test_the_ring_keeps_the_origin_with_its_line_and_chain(tmp_path, skips):
    body = f"""
model, optimizer = make()
if {skips}:
    def drop_bad_gradients(*_):
        if not model[1].weight.grad.isfinite().all(): optimizer.zero_grad()
    optimizer.register_step_pre_hook(drop_bad_gradients)
train(model, optimizer, range(1500))
"""
    done = record(tmp_path, write(tmp_path, body), flags=["-o", "run", "--budget", "1MiB"], NAN=50)
    assert "NaN in step 50, in 0/div-0" in done.stderr
    report, trace = verdict(tmp_path / "run"), steptape.open(tmp_path / "run")
    assert_planted_nan(report, 50)
    assert ([hit["condition"] for hit in report["hits"]], len(trace.evicted) > 0) == (["nan"], True)
    assert set(range(40, 61)) <= set(trace.steps)
    assert [trace.why().chain[i].tensor for i in (0, -1)] == ["loss", "0/div-0"]


def test_a_budget_too_small_for_the_pinned_step_keeps_the_finding(path):
    run(command(path, 400, nan=50))
    run(command(path, 50, start_step=400, budget="256KiB"))
    assert 50 not in steptape.open(path).steps
    assert_head_is_named(path, 50)


@slow
@pytest.mark.parametrize(("ranks", "together", "world_size"), [(8, True, 8), (3, False, 3), (4, True, None)])
def test_ranks_leave_half_the_disk_free(path, odd, ranks, together, world_size):
    disk = 8 * MIB
    started = []
    for rank in range(ranks):
        words = command(path, 600, rank=rank, world_size=world_size)
        started.append(subprocess.Popen(words, env=environment(**odd(bytes=disk)), stdout=subprocess.DEVNULL))
        if not together:
            started[-1].wait()
    assert [process.wait() for process in started] == [0] * ranks
    assert disk / 8 < size_of(path) <= disk / 2
    assert [steptape.open(path, rank=rank).steps[-1] for rank in range(ranks)] == [599] * ranks


@pytest.mark.parametrize("far", [False, pytest.param(True, marks=slow)], ids=["same machine", "other machine"])
def test_a_heartbeat_decides_where_locks_are_local(path, odd, far):
    (path.parent / "boot_id").write_text("another")
    elsewhere = odd(local_locks=1, **({"other_machine": path.parent / "boot_id"} if far else {}))
    with running(command(path, 10**6, nan=0, pace=0.05), path.parent):
        assert verdict(path, verb="info", **elsewhere)["state"] == "running"
        assert verdict(path, verb="snapshot", **elsewhere)["ranks"][0]["step"] is not None
        assert "is being recorded already" in run(command(path, 3), **elsewhere).stderr
        follow = [BIN / "steptape", "check", path, "--follow"]
        follower = subprocess.Popen(follow, env=environment(**elsewhere), stdout=subprocess.PIPE, text=True)
        assert "NaN in head" in follower.stdout.readline()
        time.sleep(1)
        assert follower.poll() is None
    assert verdict(path, verb="info", **elsewhere)["state"] == "died"
    assert "The run died" in follower.communicate(timeout=60)[0]
    assert run(command(path, 3), **elsewhere).returncode == 0


@pytest.mark.parametrize("exists", [True, False])
def test_a_mount_without_rename_is_refused_with_the_way_out(path, odd, exists):
    output = path if exists else path / "a/b"
    by_api = run(command(output, 5), **odd(no_rename=1))
    by_command = record(path.parent, "echo", "ran", flags=["-o", output], **odd(no_rename=1))
    for done in (by_api, by_command):
        assert "cannot rename a file" in done.stderr
        assert "Record to a local or network disk" in done.stderr
    assert (by_command.returncode, by_command.stdout, list(path.iterdir())) == (2, "", [])


@slow
def test_on_nfs_a_live_run_is_seen_to_move_and_a_snapshot_arrives(path, odd):
    log = path.parent / "lookups"
    (path.parent / "boot_id").write_text("another")
    with running(command(path, 10**6, pace=0.1), path.parent, **odd(nfs=1, lookups=log)):
        wait_for(lambda: len(steptape.open(path).steps) > 90, "the run to settle")
        reader = odd(other_machine=path.parent / "boot_id")
        report = verdict(path, **reader)
        assert (report["status"], report["ending"]["state"]) == (0, "running")
        lookups, steps = log.stat().st_size, len(steptape.open(path).steps)
        wait_for(lambda: len(steptape.open(path).steps) > steps + 60, "more steps")
        assert log.stat().st_size - lookups < 20  # At 10 a second, it would be 60 or more.
        assert verdict(path, verb="snapshot", **reader)["ranks"][0]["step"] > 90


@pytest.mark.parametrize("pattern", ["*.rollup64", "*.rollup4096", "*.ledger", "*.rollup*"])
@pytest.mark.parametrize("budget", ["4GiB", "256KiB"])
def test_verify_names_a_missing_rollup_or_ledger(path, pattern, budget):
    run(command(path, 200, budget=budget))
    steptape_command("verify", path)
    removed = {str(file) for file in path.glob(pattern) if not file.unlink()}
    report = verdict(path, verb="verify")
    assert (report["status"], len(removed) > 0, removed <= {gap["file"] for gap in report["gaps"]}) == (1, True, True)
