"""The time of a recorded PyTorch step, as a ratio to a plain one."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

import steptape.torch
from steptape.torch import _hooks
from workloads import Workload

_WARM_UP = 3


@dataclass(frozen=True)
class Overhead:
    plain_seconds: float
    ratio: float
    quartiles: tuple[float, float]
    bytes_per_step: float


def measure(make: Callable[[], Workload], threads: int, pairs: int, steps: int) -> Overhead:
    """Trains two copies of a model in turns of `steps` steps, one of them recorded, and takes the median ratio.

    The order within a pair of turns alternates. A recorded turn includes closing its last step and waiting for the
    writer. During a plain one the global hooks are removed, so that it pays for nothing.
    """
    torch.set_num_threads(threads)
    plain, recorded = make(), make()
    with (
        tempfile.TemporaryDirectory() as path,
        steptape.torch.record(path, recorded.model, recorded.optimizer, strict=True) as rec,
    ):

        def plain_turn() -> float:
            _hooks.remove(rec)
            start = time.perf_counter()
            for _ in range(steps):
                plain.step()
            seconds = time.perf_counter() - start
            _hooks.add(rec)
            return seconds

        def recorded_turn() -> float:
            start = time.perf_counter()
            for _ in range(steps):
                rec.log("loss", recorded.step())
            rec.next_step()
            rec.flush()
            return time.perf_counter() - start

        times = [
            (plain_turn(), recorded_turn()) if i % 2 else (recorded_turn(), plain_turn())[::-1]
            for i in range(_WARM_UP + pairs)
        ][_WARM_UP:]
    low, median, high = statistics.quantiles([on / off for off, on in times], n=4)
    plain_seconds = statistics.median(off for off, _ in times) / steps
    return Overhead(plain_seconds, median, (low, high), rec.stats.bytes_written / rec.stats.steps_written)
