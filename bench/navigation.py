"""Opening, seeking and checking a long trace, whose files are in the page cache. It takes 3.4 GB of disk."""

import random
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

import steptape
from costs import cost_of, typical_cost_of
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
    memory = cost_of(program, "debug", path, "-x", script, "--batch").peak_bytes

    rates = {
        what: STEPS * TENSORS / typical_cost_of(program, "check", path, *rules).cpu_seconds
        for what, rules in CHECKS.items()
    }
    return LongTrace(statistics.median(openings), statistics.median(seeks), max(seeks), memory, rates)
