"""The commands on synthetic traces of more and more ranks, whose files are in the page cache."""

import contextlib
import os
import re
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import steptape
from steptape import Collective, Part, Placement

STEPS, LAYERS = 64, 32
COMMANDS = {
    "info": ["info"],
    "verify": ["verify"],
    "check": ["check"],
    "check of whole tensors": ["check", "--watch", "sd_gt(param=100)"],
    "diff --ranks": ["diff", "--ranks"],
    "why": ["why", "--rank", "0"],
}


@dataclass(frozen=True)
class Cost:
    cpu_seconds: float
    peak_bytes: int
    open_files: int

    def __str__(self) -> str:
        return f"{self.cpu_seconds:.3f} s, {self.peak_bytes / 1e6:.0f} MB, {self.open_files} files"


def record(path: Path, world: int) -> None:
    """In the last step the last rank sends a NaN, and one of its copies differs."""
    rows, copies = Placement("S(0)", range(world)), Placement("B", range(world))
    numbers = np.random.default_rng(0).standard_normal((STEPS, LAYERS, 4), np.float32)
    nan = np.full(1, np.nan, np.float32)
    for rank in range(world):
        with steptape.Recorder(path, rank=rank, world_size=world, run_id="bench", strict=True) as rec:
            for step, layers in enumerate(numbers):
                last, odd = step == STEPS - 1, (step, rank) == (STEPS - 1, world - 1)
                with rec.step():
                    for layer, values in enumerate(layers):
                        rec.op(f"{layer}", outputs=nan if odd and layer == LAYERS - 1 else values + rank, source="")
                        rec.parameter(f"{layer}.weight", Part(values + rank, rows, [4 * world]))
                        rec.parameter(f"{layer}.bias", Part(values + odd, copies))
                    start, done = (Collective("world", rows.ranks, step, completed) for completed in (False, True))
                    rec.op("sum", inputs=f"{LAYERS - 1}", outputs=nan if odd else layers[0], collective=start)
                    rec.op("sum.done", inputs="sum", outputs=Part(nan if last else layers[0], copies), collective=done)


def cost_of(*command: str | Path) -> Cost:
    """Memory and files are sampled, because the kernel's peak for a child includes that of its parent."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    kilobytes = files = 0
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        with contextlib.suppress(OSError):
            files = max(files, len(os.listdir(f"/proc/{process.pid}/fd")))
            if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                kilobytes = int(peak[1])
        time.sleep(0.001)
    _, status, usage = ended
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1, 3):
        raise subprocess.CalledProcessError(process.returncode, command)
    return Cost(usage.ru_utime + usage.ru_stime, kilobytes * 1024, files)


def costs(path: Path, program: Path) -> dict[str, Cost]:
    """The median time of five runs, and the peaks of all."""
    found = {}
    for name, arguments in COMMANDS.items():
        runs = [cost_of(program, *arguments, path) for _ in range(5)]
        seconds = statistics.median(run.cpu_seconds for run in runs)
        found[name] = Cost(seconds, max(run.peak_bytes for run in runs), max(run.open_files for run in runs))
    return found
