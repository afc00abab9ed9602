"""What a command costs."""

import contextlib
import os
import re
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    open_files: int

    def __str__(self) -> str:
        return f"{self.cpu_seconds:.3f} s, {self.peak_bytes / 1e6:.0f} MB, {self.open_files} files"


def cost_of(*command: str | Path) -> Cost:
    """Memory and files are sampled, because the kernel's peak for a child includes that of its parent."""
    began = time.perf_counter()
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
    return Cost(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, kilobytes * 1024, files)


def typical_cost_of(*command: str | Path) -> Cost:
    """The median times of five runs, and the peaks of all."""
    runs = [cost_of(*command) for _ in range(5)]
    return Cost(
        statistics.median(run.seconds for run in runs),
        statistics.median(run.cpu_seconds for run in runs),
        max(run.peak_bytes for run in runs),
        max(run.open_files for run in runs),
    )
