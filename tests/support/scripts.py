"""Runs scripts that know nothing of Steptape under `steptape record`, and asks for the verdict."""

import contextlib
import json
import linecache
import os
import subprocess
import sys

from support.commands import BIN

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]

# A batch with an all-zero row makes 0/0 in `Unit`. The environment has NAN, the step of that batch.
TRAINING = """
import ctypes, os, signal, sys, time, torch
from torch import nn
class Unit(nn.Module):
    def forward(self, x):
        return x / x.norm(dim=-1, keepdim=True)  # guilty
def make(seed=0, kind=torch.optim.Adam):
    torch.manual_seed(seed)
    model = nn.Sequential(Unit(), nn.Linear(6, 12), nn.GELU(), nn.Linear(12, 1))
    return model, kind(model.parameters(), lr=0.01)
def train(model, optimizer, steps, after_forward=lambda step: None, after_update=lambda step: None):
    for step in steps:
        x = torch.randn(16, 6, generator=torch.Generator().manual_seed(step))
        if step == int(os.environ.get("NAN", -1)):
            x[2] = 0
        loss = (model(x) - x[:, :1]).square().mean()
        after_forward(step)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        after_update(step)
def at(wanted, action):
    return lambda step: action() if step == wanted else None
def kill():
    os.kill(os.getpid(), signal.SIGKILL)
"""


def write(folder, body, name="train.py"):
    (folder / name).write_text(TRAINING + body)
    return name


def record_command(*command, flags=("-o", "run")):
    return [BIN / "steptape", "record", *flags, "--", *command]


def record(folder, *command, flags=("-o", "run"), timeout=300, **variables):
    """A lone file name is run with Python."""
    command = (sys.executable, *command) if command[0].endswith(".py") else command
    return subprocess.run(
        record_command(*command, flags=flags),
        cwd=folder,
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=timeout,
    )


def environment(**variables):
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | {name: str(value) for name, value in variables.items()}


@contextlib.contextmanager
def running(command, folder, **variables):
    """Gives the process once it has printed a line, and kills it afterwards."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=environment(**variables), text=True, **pipes) as process:
        try:
            assert process.stdout.readline(), process.stderr.read()
            yield process
        finally:
            process.kill()


def verdict(trace, *flags, verb="check", **variables):
    """The command's JSON, with its exit status as "status"."""
    command = [BIN / "steptape", verb, trace, *flags, "--json"]
    done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True, timeout=120)
    assert done.stdout, done.stderr
    return json.loads(done.stdout) | {"status": done.returncode}


def line_at(place):
    file, _, number = place["source"].rpartition(":")
    linecache.checkcache(file)
    return linecache.getline(file, int(number)).strip()


def assert_planted_nan(report, step, attempt=0):
    first = report["hits"][0]
    assert (report["status"], first["condition"], first["step"], first["attempt"]) == (1, "nan", step, attempt), report
    assert (first["op_type"], line_at(first).endswith("# guilty")) == ("aten::div", True), first
