"""A job is judged whole, and apart from the other jobs of its folder."""

import shlex
import subprocess
import sys

import numpy as np
import pytest
import torch

import steptape
import steptape.torch
from support.commands import steptape_command, steptape_json
from support.models import small_model, train_step
from support.scripts import (
    TORCHRUN,
    assert_planted_nan,
    environment,
    record,
    record_command,
    running,
    verdict,
    write,
)

slow = pytest.mark.slow
PYTHON = shlex.quote(sys.executable)


def job(folder, steps=6, nan=-1, op="fc", options="", end="rec.close()", **variables):
    """Records in a process of its own, without PyTorch."""
    program = f"""
import numpy as np, os, steptape
rec = steptape.Recorder({str(folder)!r}, {options})
for _ in range({steps}):
    with rec.step() as step:
        rec.op({op!r}, outputs=np.array([np.nan if step.number == {nan} else 1.0]))
        rec.log("loss", np.nan if step.number == {nan} else 1.0)
rec.flush()
{end}
"""
    return subprocess.run([sys.executable, "-c", program], env=environment(**variables), capture_output=True, text=True)


@slow
@pytest.mark.parametrize(("ranks", "end", "nan"), [(1, "[][0]", 6), (2, "kill()", 6), (2, "kill()", -1)])
def test_a_restart_by_torchrun(tmp_path, ranks, end, nan):
    body = f"""
first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
if not first: os.environ["NAN"] = "-1"
train(*make(seed=int(first)), range(0 if first else 4, 9), after_update=at(6 if first else -1, lambda: {end}))
"""
    launcher = [*TORCHRUN, f"--nproc-per-node={ranks}", "--max-restarts=1", "--monitor-interval=2"]
    assert record(tmp_path, *launcher, write(tmp_path, body), NAN=nan).returncode == 0
    report = verdict(tmp_path / "run")
    assert report["ending"]["message"].startswith("The run finished. Attempt 0 ")
    if nan < 0:
        assert (report["status"], report["not_recorded"]) == (0, [])
    else:
        assert_planted_nan(report, 6)
        assert verdict(tmp_path / "run", verb="why")["origin"]["attempt"] == 0


@slow
def test_scripts_in_a_row_are_one_job(tmp_path):
    write(tmp_path, "train(*make(), range(9), after_update=at(int(os.environ['KILL']), kill))")
    write(tmp_path, "with torch.no_grad(): nn.Linear(2, 2).eval()(torch.ones(2))", "evaluate.py")
    both = ["sh", "-c", f"{PYTHON} train.py; {PYTHON} evaluate.py"]
    record(tmp_path, *both, NAN=5, KILL=-1)
    assert_planted_nan(verdict(tmp_path / "run"), 5)
    assert verdict(tmp_path / "run", "--watch", "nan on 0/div-0")["hit_count"] == 1
    assert verdict(tmp_path / "run", "loss", verb="why")["origin"]["tensor"] == "0/div-0"
    record(tmp_path, *both, KILL=5)  # The evaluation does not make up for the training that was killed.
    report = verdict(tmp_path / "run")
    assert (report["status"], report["ending"]["state"], report["earlier_jobs"]) == (3, "died", 1)


def test_each_trial_of_a_sweep_in_one_process_is_judged(path):
    for bad_op in (None, torch.log, None, torch.sqrt, None):
        model, optimizer = small_model()
        if bad_op:
            model[0].register_forward_hook(lambda module, args, output, op=bad_op: op(-output.abs()).clone())
        with steptape.torch.record(path, model, optimizer):
            for _ in range(3):
                train_step(model, optimizer)
    hits = steptape.open(path).check().hits
    assert [(hit.attempt, hit.op_type) for hit in hits] == [(1, "aten::log"), (3, "aten::sqrt")]


@slow
def test_trials_that_run_side_by_side_are_all_judged(tmp_path):
    body = """
import multiprocessing
def trial(number, barrier):
    os.environ["NAN"] = "3" if number == 2 else "-1"
    time.sleep(number / 2)
    train(*make(number), range(5), after_update=at(0, barrier.wait))
barrier = multiprocessing.Barrier(3)
trials = [multiprocessing.get_context("fork").Process(target=trial, args=(n, barrier)) for n in range(3)]
[t.start() for t in trials], [t.join() for t in trials]
"""
    record(tmp_path, write(tmp_path, body))
    assert_planted_nan(verdict(tmp_path / "run"), 3)


def test_only_the_newest_job_is_judged_and_the_earlier_one_is_named(path):
    assert "earlier job" not in job(path, nan=2).stderr
    assert "holds an earlier job" in job(path).stderr
    said = steptape_command("check", path).stdout
    assert f"1 earlier job, which is not judged here. To check it: steptape check {path} --attempt 0" in said
    assert verdict(path, "--attempt", "0")["status"] == 1
    assert [attempt.job for attempt in steptape.open(path).attempts] == [0, 1]


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ({}, {"options": "start_step=2"}, 1),
        ({"SLURM_JOB_ID": 7}, {"SLURM_JOB_ID": 8, "options": "start_step=2"}, 1),
        ({"SLURM_JOB_ID": 7}, {"SLURM_JOB_ID": 7, "SLURM_RESTART_COUNT": 1}, 1),
        ({"options": "run_id='a'"}, {"options": "run_id='a'"}, 1),
        ({"options": "run_id='a'"}, {"options": "run_id='b', start_step=9", "op": "conv"}, 0),
        ({"SLURM_JOB_ID": 7, "SLURM_PTY_PORT": 1}, {"SLURM_JOB_ID": 7, "SLURM_PTY_PORT": 1}, 0),
    ],
    ids=["resumed", "resubmitted", "requeued", "one run id", "another model", "by hand in one allocation"],
)
def test_what_ties_an_attempt_to_the_job_before(path, first, second, status):
    job(path, nan=4, **first)
    job(path, **second)
    assert verdict(path)["status"] == status
    assert ("fc" in steptape.open(path).names) == ("op" not in second)


def test_an_earlier_job_with_more_ranks_does_not_change_the_status(path):
    for rank in range(3):
        job(path, nan=2, RANK=rank, WORLD_SIZE=3, SLURM_JOB_ID=1)
    job(path, SLURM_JOB_ID=1)  # The same job's evaluation.
    assert {hit["rank"] for hit in verdict(path, "--watch", "nan")["hits"]} == {0, 1, 2}
    job(path)
    report = verdict(path)
    assert (report["status"], report["earlier_jobs"]) == (0, 1)


def test_a_job_without_a_step_does_not_pass_for_the_one_before(path):
    job(path)
    job(path, steps=0, end="os._exit(1)")
    assert verdict(path)["status"] == 3


@slow
@pytest.mark.parametrize("launcher", [[sys.executable], [*TORCHRUN, "--nproc-per-node=2"]], ids=["alone", "torchrun"])
def test_jobs_that_run_together_each_get_a_folder(tmp_path, launcher):
    wait = "lambda: (print(flush=True), [time.sleep(0.05) for _ in iter(lambda: os.path.exists('go'), True)])"
    script = write(tmp_path, f"train(*make(), range(6), after_update=at(int(os.environ['WAIT']), {wait}))")
    with running(record_command(*launcher, script, flags=[]), tmp_path, WAIT=2) as first:
        second = record(tmp_path, *launcher, script, flags=[], WAIT=-1, NAN=3)
        (tmp_path / "go").touch()
        assert (first.wait(120), second.returncode) == (0, 0)
        assert f"to {tmp_path}/steptape-trace\n" in first.stderr.read()
    assert f"to {tmp_path}/steptape-trace-2\n" in second.stderr
    assert verdict(tmp_path / "steptape-trace")["status"] == 0
    assert_planted_nan(verdict(tmp_path / "steptape-trace-2"), 3)
    ranks = [steptape.open(tmp_path / name).ranks for name in ("steptape-trace", "steptape-trace-2")]
    assert ranks == [[0] if len(launcher) == 1 else [0, 1]] * 2


def test_the_verbs_default_to_the_latest_trace_here(tmp_path, monkeypatch):
    assert "no trace in this directory" in steptape_command("check", cwd=tmp_path, status=2).stderr
    job(tmp_path / "zz")
    job(tmp_path / "traces/new", nan=1)
    for words, status in (
        (["check"], 1),
        (["why"], 1),
        (["info"], 0),
        (["ls"], 0),
        (["verify"], 0),
        (["show", "fc"], 0),
    ):
        assert "reading traces/new," in steptape_command(*words, cwd=tmp_path, status=status).stderr
    assert "it is empty" in steptape_command("check", "", cwd=tmp_path, status=2).stderr
    monkeypatch.chdir(tmp_path)
    assert steptape.open().path == str(tmp_path / "traces/new")


RANK = """
import multiprocessing, subprocess, torch.distributed as dist
def work(rank):
    if os.environ["HOW"] == "late": make()[0](torch.ones(6))
    dist.init_process_group("gloo", init_method="file://" + os.path.abspath("store"), rank=rank, world_size=2)
    model, optimizer = make()
    if rank == 0: os.environ["NAN"] = "-1"
    train(nn.parallel.DistributedDataParallel(model), optimizer, range(6))
    dist.destroy_process_group()
if __name__ == "__main__" and len(sys.argv) > 1:
    work(1)
elif __name__ == "__main__":
    if os.environ["HOW"] != "late": print(make()[0](torch.ones(6)).shape)
    if os.environ["HOW"] == "subprocess":  # As Lightning does: this process becomes rank 0.
        child = subprocess.Popen([sys.executable, __file__, "child"])
        work(0), child.wait()
    elif os.environ["HOW"] == "fork":
        ranks = [multiprocessing.get_context("fork").Process(target=work, args=(rank,)) for rank in range(2)]
        [rank.start() for rank in ranks], [rank.join() for rank in ranks]
    else:
        torch.multiprocessing.spawn(work, nprocs=2)
"""


@slow
@pytest.mark.parametrize("how", ["spawn", "fork", "subprocess", "late"])
def test_ranks_are_recorded_after_a_shape_check(tmp_path, how):
    done = record(tmp_path, write(tmp_path, RANK), HOW=how, NAN=3, OMP_NUM_THREADS=1)
    assert done.returncode == 0, done.stderr
    report, trace = verdict(tmp_path / "run"), steptape.open(tmp_path / "run")
    assert (trace.ranks, trace.steps, report["hits"][0]["rank"]) == ([0, 1], list(range(6)), 1)
    assert_planted_nan(report, 3)


RESUMING = """
def momentum(parameters, lr): return torch.optim.SGD(parameters, lr, momentum=0.9)
model, optimizer = make(kind=getattr(torch.optim, os.environ["KIND"], momentum))
start, stop = int(os.environ["START"]), int(os.environ["STOP"])
if start:
    for part, state in zip((model, optimizer), torch.load("saved.pt")): part.load_state_dict(state)
def save(step):
    if step == 7: torch.save([model.state_dict(), optimizer.state_dict()], "saved.pt")
    if step == stop: time.sleep(0.2), kill()
train(model, optimizer, range(start, 12), after_update=save)
"""


@slow
@pytest.mark.parametrize(
    ("kind", "stop", "level"),
    [("Adam", -1, "ops"), ("SGD", 10, "modules"), ("Adam", 7, "ops"), ("momentum", 7, "ops")],
    ids=["finished", "killed later", "killed at once", "killed at once, without a count"],
)
def test_a_resumed_script_goes_on_at_its_step(tmp_path, kind, stop, level):
    script = write(tmp_path, RESUMING)
    record(tmp_path, script, flags=["-o", "whole", "--level", level], KIND=kind, START=0, STOP=-1)
    record(tmp_path, script, flags=["-o", "run", "--level", level], KIND=kind, START=0, STOP=stop)
    done = record(tmp_path, script, flags=["-o", "run", "--level", level], KIND=kind, START=8, STOP=-1)
    assert "goes on at step 8" in done.stderr
    trace = steptape.open(tmp_path / "run")
    assert (trace.attempts[1].steps, trace.attempts[1].job) == ([8, 9, 10, 11], 0)
    assert steptape.diff(tmp_path / "whole", trace, steps="8-11").equal
    assert verdict(tmp_path / "run")["hits"] == []


@pytest.mark.parametrize("rate", [0.1, 0.0])
def test_running_the_same_script_again_is_no_resume(path, rate):
    for _ in range(2):
        model, optimizer = small_model()
        optimizer.param_groups[0]["lr"] = rate  # At 0, every step ends with the weights that the run began with.
        with steptape.torch.record(path, model, optimizer):
            for _ in range(3):
                train_step(model, optimizer)
    assert [attempt.steps for attempt in steptape.open(path).attempts] == [[0, 1, 2]] * 2


@pytest.mark.parametrize(
    "variables",
    [
        lambda rank: {"SLURM_PROCID": rank, "SLURM_STEP_NUM_TASKS": 4, "SLURM_JOB_ID": 50 + rank // 2},
        lambda rank: {"RANK": rank, "WORLD_SIZE": 4, "SLURM_JOB_ID": 50 + rank, "SLURM_JOB_ID_HET_GROUP_0": 50},
        lambda rank: {"PMI_RANK": rank, "PMI_SIZE": 4},
    ],
    ids=["heterogeneous", "with the leader's id", "PMI"],
)
def test_the_ranks_of_other_launchers_are_one_run(path, variables):
    for rank in range(4):
        assert job(path, **variables(rank)).returncode == 0
    info = steptape_json("info", path)
    assert (info["ranks"], info["problems"], verdict(path)["status"]) == ([0, 1, 2, 3], [], 0)


def test_a_rule_sees_replaced_steps_too(path):
    for start, values in ((0, [1.0, 1.0, 9.0]), (1, [1.0, 1.0])):
        with steptape.Recorder(path, start_step=start) as rec:
            for value in values:
                with rec.step():
                    rec.op("fc", outputs=np.array([value]))
    report = steptape.open(path).check("max_gt(param=5)")
    assert ([(hit.attempt, hit.step) for hit in report.hits], report.steps, report.replaced_steps) == ([(0, 2)], 3, 2)


@pytest.mark.parametrize("failure", ["import no_such_module", "import os; os.kill(os.getpid(), 9)"])
def test_a_command_that_records_nothing_does_not_pass_for_the_job_before(tmp_path, failure):
    job(tmp_path / "run")
    assert record(tmp_path, sys.executable, "-c", failure).returncode != 0
    report = verdict(tmp_path / "run")
    assert (report["status"], "has recorded nothing" in report["not_recorded"][0]["reason"]) == (3, True)
    assert verdict(tmp_path / "run", "--attempt", "0")["status"] == 0
    job(tmp_path / "run")
    assert verdict(tmp_path / "run")["status"] == 0


TRIALS = """
model, _ = make()
initial = {name: weight.clone() for name, weight in model.state_dict().items()}
for trial in range(2):
    if HOW == "new model":
        model, _ = make()
    elif trial:
        model.load_state_dict(initial)
    if HOW != "weights alone" or not trial:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for step in range(STEPS):
        x = torch.randn(64, 6)
        loss = (model(x) - 5 - (9 if (trial, step) == (1, SPIKE) else 0)).square().mean()
        optimizer.zero_grad(); loss.backward(); optimizer.step()
"""


@slow
@pytest.mark.parametrize(
    ("how", "steps", "spike", "found"),
    [
        ("new model", 200, None, []),
        ("new weights", 2100, None, []),
        ("new model", 200, 150, [350]),
        ("weights alone", 200, None, [200]),
    ],
)
def test_the_first_loss_of_another_trial_is_no_spike(tmp_path, how, steps, spike, found):
    record(tmp_path, write(tmp_path, f"HOW, STEPS, SPIKE = {(how, steps, spike)}" + TRIALS))
    assert [hit["step"] for hit in verdict(tmp_path / "run")["hits"]] == found


@slow
def test_a_loss_is_judged_whichever_optimizer_it_belongs_to(tmp_path):
    script = """
model, unused = make()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(30):
    loss = (model(torch.randn(64, 6)) - 5).square().mean() * (step < 12)
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""
    record(tmp_path, write(tmp_path, script))
    assert steptape.open(tmp_path / "run").tensor("loss1", 12).summary.max == 0
    assert [(hit["condition"], hit["step"]) for hit in verdict(tmp_path / "run")["hits"]] == [("zero_loss", 12)]
