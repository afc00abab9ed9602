"""The time of a recorded PyTorch step, as a ratio to a plain one."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

import steptape.torch
from workloads import Workload


@dataclass(frozen=True)
class Overhead:
    plain_seconds: float
    ratio: float
    quartiles: tuple[float, float]
    bytes_per_step: float


def measure(make: Callable[[], Workload], threads: int, rounds: int, steps: int) -> Overhead:
    """Times pairs of bursts on one model, in alternating order, and takes the median of their ratios.

    A recorded burst includes closing its last step and waiting for the writer. A plain one has no hooks at all.
    """
    torch.set_num_threads(threads)
    workload = make()
    sizes: list[float] = []

    def plain() -> float:
        workload.step()
        start = time.perf_counter()
        for _ in range(steps):
            workload.step()
        return time.perf_counter() - start

    def recorded() -> float:
        with (
            tempfile.TemporaryDirectory() as path,
            steptape.torch.record(path, workload.model, workload.optimizer, strict=True) as rec,
        ):
            rec.log("loss", workload.step())
            rec.next_step()
            rec.flush()
            bytes_before, start = rec.stats.bytes_written, time.perf_counter()
            for _ in range(steps):
                rec.log("loss", workload.step())
            rec.next_step()
            rec.flush()
            seconds = time.perf_counter() - start
            sizes.append((rec.stats.bytes_written - bytes_before) / steps)
        return seconds

    plain()
    pairs = [(plain(), recorded()) if i % 2 else (recorded(), plain())[::-1] for i in range(rounds)]
    low, median, high = statistics.quantiles([on / off for off, on in pairs], n=4)
    return Overhead(statistics.median(off for off, _ in pairs) / steps, median, (low, high), statistics.median(sizes))
