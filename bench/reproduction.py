"""What rerunnable steps cost in disk and in waiting, and how long `why` and `diff` take."""

import shutil
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import steptape
import steptape.torch
import workloads

RERUNNABLE_STEPS, ANALYSED_STEPS = 300, 1000


@dataclass(frozen=True)
class Rerunnable:
    tensor_bytes: int
    trace_bytes: int
    slowest_tensor_seconds: float  # From opening the trace, in the step that is farthest from a snapshot.
    plain_step_seconds: float


def of_rerunnable(directory: Path) -> Rerunnable:
    workload = workloads.gpt()
    with steptape.torch.record(directory, workload.model, workload.optimizer, rerunnable=True, strict=True) as rec:
        for _ in range(RERUNNABLE_STEPS):
            rec.log("loss", workload.step())
    trace = steptape.open(directory)
    tensors = (tensor for step in trace.steps for tensor in trace.tensors(step))
    tensor_bytes = sum(t.summary.count * getattr(torch, t.dtype).itemsize for t in tensors)

    def last_tensor() -> None:
        steptape.open(directory, recompute=True).tensor("head.weight", RERUNNABLE_STEPS - 1).values()

    plain = [_seconds(workload.step) for _ in range(15)]
    slowest = statistics.median(_seconds(last_tensor) for _ in range(3))
    plain += [_seconds(workload.step) for _ in range(15)]
    trace_bytes = sum(file.stat().st_size for file in directory.iterdir())
    return Rerunnable(tensor_bytes, trace_bytes, slowest, statistics.median(plain))


def of_analyses(directory: Path, command: Path) -> dict[str, float]:
    """On the GPT's ops, at a width that trains quickly. Its first NaN is in the last steps, so each reads them all."""
    torch.manual_seed(0)
    model, text = workloads.GPT(width=16, length=8), torch.randint(256, (2, 9))
    workload = workloads.Workload(model, torch.optim.AdamW(model.parameters()), lambda: (text[:, :-1], text[:, 1:]))
    run, copy = directory / "run", directory / "copy"
    with steptape.torch.record(run, model, workload.optimizer, strict=True) as rec:
        for step in range(ANALYSED_STEPS):
            if step == ANALYSED_STEPS - 2:
                workload.optimizer.param_groups[0]["lr"] = float("inf")
            rec.log("loss", workload.step())
    shutil.copytree(run, copy)

    def timed(status: int, *arguments: str | Path) -> float:
        def once() -> None:
            if subprocess.run([command, *arguments], stdout=subprocess.DEVNULL).returncode != status:
                raise RuntimeError(f"steptape {arguments[0]} did not end with status {status}")

        return statistics.median(_seconds(once) for _ in range(5))

    return {"why": timed(1, "why", run), "why loss": timed(1, "why", run, "loss"), "diff": timed(0, "diff", run, copy)}


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start
