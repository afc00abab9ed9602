"""The commands on real processes that run, hang and die."""

import json
import signal
import subprocess
import sys

import pytest

import steptape
from support.commands import BIN, steptape_command, steptape_json

TRAIN = """
import ctypes, sys, torch
from torch import nn
def hang():
    print("waiting", flush=True)
    ctypes.PyDLL(None).pause()  # It keeps the GIL, as a deadlock would.
library = torch.library.Library("mine", "DEF")
library.define("wait(Tensor x) -> Tensor")
library.impl("wait", lambda x: hang(), "CPU")
class Wait(torch.autograd.Function):
    forward = staticmethod(lambda context, x: hang() if order == "forward" else x.clone())
    backward = staticmethod(lambda context, x: hang() if order == "backward" else x)
class Stuck(nn.Module):
    def forward(self, x):
        return torch.ops.mine.wait(x) if order == "op" else Wait.apply(x)
model = nn.Sequential(nn.Linear(2, 2), Stuck())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for order in map(str.strip, sys.stdin):
    if order == "raise":
        raise MemoryError
    if order == "loader":
        print("waiting", flush=True)
        continue
    optimizer.zero_grad()
    model(torch.full((2,), float("nan" if order == "nan" else 1))).sum().backward()
    optimizer.step()
"""


@pytest.fixture
def start(tmp_path):
    """Starts `steptape ARGUMENTS`, and kills it after the test."""
    (tmp_path / "train.py").write_text(TRAIN)
    started = []

    def start(*arguments):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(subprocess.Popen([BIN / "steptape", *arguments], cwd=tmp_path, text=True, bufsize=1, **pipes))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def train(start, orders, *flags):
    job = start("record", "-o", "run", *flags, "--", sys.executable, "train.py")
    job.stdin.write("".join(f"{order}\n" for order in orders))
    if orders[-1] in ("op", "forward", "backward", "loader"):
        assert job.stdout.readline() == "waiting\n"
    return job


@pytest.mark.parametrize(("level", "op"), [("ops", "1/wait-0"), ("modules", "1")])
@pytest.mark.slow
def test_a_hung_run_shows_where_and_then_where_it_was_killed(start, path, level, op):
    job = train(start, ["step", "step", "op"], "--level", level)
    (answer,) = steptape_json("snapshot", path)["ranks"]
    assert (answer["step"], answer["threads"][0]["op"]) == (1, op)
    assert f"running in step 2, inside {op} (" in steptape_command("info", path).stdout.splitlines()[0]
    with pytest.raises(FileExistsError, match="being recorded already"):
        steptape.Recorder(path)

    job.kill()
    job.wait()
    info = steptape_json("info", path)
    assert (info["state"], info["steps"], info["threads"][0]["where"]) == ("died", 2, "inside_op")
    assert info["triggers"] == [{"step": 1, "attempt": 0, "rank": 0, "reason": "snapshot", "tensor": None}]
    assert f"The run died in step 2, inside {op}" in steptape_command("check", path, status=3).stdout
    assert "nothing is recording" in steptape_command("snapshot", path, status=2).stderr
    assert steptape_json("verify", path)["gaps"] == []

    train(start, ["step", "step"], "--start-step", "2").communicate()
    trace = steptape.open(path)
    assert (trace.steps, [attempt.state for attempt in trace.attempts]) == ([0, 1, 2, 3], ["died", "finished"])
    assert trace.attempts[0].threads[0].op == op


@pytest.mark.parametrize(
    ("order", "where"),
    [
        ("loader", "0, after optimizer (SGD"),
        ("forward", "1, inside 1/Wait-0 ("),
        ("backward", "1, inside 1/Wait-0/backward ("),
    ],
)
@pytest.mark.slow
def test_a_hang_outside_any_op(start, path, order, where):
    train(start, ["step", order])
    assert f"running in step {where}" in steptape_command("info", path).stdout


@pytest.mark.slow
def test_follow_reports_a_hit_while_the_run_goes_on(start, path):
    job = train(start, ["step", "loader"])
    for_programs = start("check", "run", "--follow", "--watch", "nan on inputs", "--json")
    for_people = start("check", "run", "--follow")
    job.stdin.write("nan\nstep\n")
    hit = json.loads(for_programs.stdout.readline())
    assert (hit["step"], hit["tensor"]) == (1, "input.0")
    assert for_people.stdout.readline().startswith("step 1: NaN in input.0")

    for_people.send_signal(signal.SIGINT)
    assert "The run is still going" in for_people.communicate()[0]
    job.communicate()
    summary = json.loads(for_programs.communicate()[0])
    assert (summary["hit_count"], summary["steps"], summary["finished"]) == (1, 3, True)
    assert (for_programs.returncode, for_people.returncode) == (1, 1)


@pytest.mark.slow
def test_an_unchanged_script_is_stopped_by_a_trigger_or_fires_one_by_crashing(start, path):
    rules = ["--trigger", "tensor_too_large(max_gt=1e9, min_gt=1e9)", "--trigger", "nan", "--on-trigger", "stop"]
    assert "Triggered: trigger" in train(start, ["step", "nan", "step"], *rules).communicate()[1]
    assert "MemoryError" in train(start, ["step", "raise"]).communicate()[1]
    trace = steptape.open(path)
    assert trace.attempts[0].steps == [0, 1]
    assert (trace.triggers[-1].reason, trace.triggers[-1].attempt) == ("uncaught MemoryError", 1)
    assert trace.tensor("0.weight", 0).has_values


@pytest.mark.slow
def test_a_run_that_is_killed_in_the_step_of_a_trigger_is_not_clean(start, path):
    job = train(start, ["step", "nan", "loader"], "--trigger", "nan")
    steptape_command("snapshot", path)  # Its answer shows that the writer has caught up.
    job.kill()
    job.wait()
    assert "Found NaN in step 1, in input.0" in steptape_command("check", path, status=1).stdout


def test_info_speaks_of_every_rank(path):
    ranks = [steptape.Recorder(path, rank=rank, world_size=4) for rank in range(4)]
    for rank, rec in enumerate(ranks):
        rec.step()
        rec.begin_op("load" if rank == 2 else "all_reduce")
    lines = [line.split(None, 2) for line in steptape_command("info", path).stdout.splitlines() if "  rank " in line]
    assert [line[1] for line in lines] == ["2", "1,"]
    assert "inside load" in lines[0][2]
    for rec in ranks:
        rec.close()


def test_verify_and_recover(demo_trace, tmp_path):
    assert "is sound" in steptape_command("verify", demo_trace).stdout
    steptape_command("recover", demo_trace, "-o", whole := tmp_path / "whole")
    assert steptape_json("check", whole, status=1) == steptape_json("check", demo_trace, status=1)

    file = next(whole.glob("*.steps"))
    contents = bytearray(file.read_bytes())
    middle = len(contents) // 2
    contents[middle : middle + 4096] = bytes(byte ^ 0xFF for byte in contents[middle : middle + 4096])
    file.write_bytes(contents)
    gaps = steptape_json("verify", whole, status=1)["gaps"]
    assert gaps[0]["file"] == str(file)
    assert gaps[0]["offset"] <= middle < middle + 4096 <= gaps[-1]["offset"] + gaps[-1]["bytes"]
    lost = set(steptape.open(demo_trace).steps) - set(steptape.open(whole).steps)
    assert set() < lost <= {step for gap in gaps for step in gap["steps"]}
    assert steptape_json("recover", whole, "-o", copy := tmp_path / "copy", status=1)["gaps"] == gaps
    assert steptape_json("verify", copy)["gaps"] == []
    assert (
        "recovered from"
        in steptape_command(
            "check", copy, "--watch", "max_gt(param=1e30) on parameters", "--steps", f"0-{max(lost) + 1}", status=3
        ).stdout
    )
    assert "is not empty" in steptape_command("recover", whole, "-o", copy, status=2).stderr
