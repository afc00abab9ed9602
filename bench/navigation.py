"""Opening, seeking and checking a long trace, whose files are in the page cache. It takes 3.4 GB of disk."""

import os
import random
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import steptape
from steptape.replayer import synth

STEPS, TENSORS, SEEKS = 100_000, 1_000, 1_000
CHECKS = {
    "default findings": [],
    "a rule that roll-ups clear": ["--watch", "max_gt(param=100)"],
    "a rule that reads every summary": ["--watch", "sd_gt(param=100)"],
}


@dataclass(frozen=True)
class LongTrace:
    open_seconds: float
    median_seek_seconds: float
    slowest_seek_seconds: float
    debugger_bytes: int
    summaries_per_cpu_second: dict[str, float]


def cost_of(*command: str | Path) -> tuple[float, int]:
    """CPU seconds and peak bytes."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def of_long_trace(directory: Path, program: Path) -> LongTrace:
    path = synth(f"steps {STEPS}\nkeep none\ngraph nodes={TENSORS} shape=4", directory / "run").path
    openings = []
    for _ in range(9):
        start = time.perf_counter()
        timeline = steptape.open(path).timeline()
        openings.append(time.perf_counter() - start)

    steps, seeks = random.Random(0).sample(range(STEPS), SEEKS), []
    timeline.watch("nan")
    for step in steps:
        start = time.perf_counter()
        timeline.goto(step, "net/loss")
        timeline.tensor("net.block0.layer0.weight")  # As the step began, which is in the step before.
        seeks.append(time.perf_counter() - start)
    script = directory / "seeks.txt"
    script.write_text("watch nan\n" + "".join(f"goto {step} net/loss\n" for step in steps))
    _, memory = cost_of(program, "debug", path, "-x", script, "--batch")

    rates = {
        what: STEPS * TENSORS / statistics.median(cost_of(program, "check", path, *rules)[0] for _ in range(5))
        for what, rules in CHECKS.items()
    }
    return LongTrace(statistics.median(openings), statistics.median(seeks), max(seeks), memory, rates)
