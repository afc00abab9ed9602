"""The checks of `./run gpu`: on a real GPU if there is one, and always as a rehearsal."""

import subprocess
import sys

import pytest
import torch

from support.commands import ROOT

pytestmark = pytest.mark.slow


def run(*arguments):
    return subprocess.run([sys.executable, ROOT / "tests/gpu/main.py", *arguments], capture_output=True, text=True)


def test_the_rehearsal_passes_and_says_that_it_is_one():
    done = run("--rehearse")
    assert (done.returncode, done.stdout.count("  passed\n")) == (0, 12), done.stdout + done.stderr
    assert "Nothing ran on a GPU" in done.stdout


def test_without_a_gpu_it_stops_at_once(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = run()
    assert (done.returncode, done.stdout.count("==>"), "sees no NVIDIA GPU" in done.stderr) == (1, 1, True)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
def test_on_a_gpu():
    done = run("start", "kernel", "backward", "streams", "assert", "graph")
    assert done.returncode == 0, done.stdout + done.stderr
