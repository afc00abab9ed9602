"""What recording a PyTorch run costs in time, disk and memory, beside PyTorch's own tools."""

import contextlib
import dataclasses
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch.utils._debug_mode import DebugMode

import steptape.torch
from steptape.torch import _hooks
from workloads import Workload

_WARM_UP = 3

Make = Callable[[], Workload]
Times = list[tuple[float, float]]  # Of a plain turn and a watched one.


@dataclass(frozen=True)
class Overhead:
    plain_seconds: float
    ratio: float
    quartiles: tuple[float, float]


def of_recording(make: Make, level: Literal["ops", "modules"], pairs: int, steps: int) -> tuple[Overhead, float]:
    """Also returns the trace's bytes for each tensor and step."""
    with tempfile.TemporaryDirectory() as path:
        overhead = _median_ratio(_recorded_turns(make, path, pairs, steps, level=level), steps)
        trace = steptape.open(path)
        size = sum(file.stat().st_size for file in Path(path).iterdir())
        return overhead, size / len(trace.steps) / len(trace.tensors(trace.steps[-1]))


def of_rerunnable(make: Make, pairs: int, steps: int) -> Overhead:
    """A turn that has a snapshot must count, so the ratio is that of the total times. The quartiles are the pairs'."""
    with tempfile.TemporaryDirectory() as path:
        times = _recorded_turns(make, path, pairs, steps, rerunnable=True)
    plain, recorded = map(sum, zip(*times, strict=True))
    return dataclasses.replace(_median_ratio(times, steps), ratio=recorded / plain)


def of_tool(make: Make, tool: Callable[[], AbstractContextManager[object]], pairs: int, steps: int) -> Overhead:
    plain, watched = make(), make()

    def watched_step() -> None:
        with tool():
            watched.step()

    times = _interleave(lambda: _seconds(plain.step, steps), lambda: _seconds(watched_step, steps), pairs)
    return _median_ratio(times, steps)


@contextlib.contextmanager
def debug_mode() -> Iterator[None]:
    with DebugMode(), DebugMode.log_tensor_hashes():
        yield


@contextlib.contextmanager
def detect_anomaly() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autograd.detect_anomaly():
            yield


def resident_megabytes(make: Make, checkpoints: list[int]) -> list[float]:
    """The process's memory after each of these numbers of recorded steps."""
    workload, sizes, done = make(), [], 0
    with tempfile.TemporaryDirectory() as path, steptape.torch.record(path, workload.model, workload.optimizer) as rec:
        for steps in checkpoints:
            _seconds(lambda: rec.log("loss", workload.step()), steps - done)
            done = steps
            rec.flush()
            status = Path("/proc/self/status").read_text()
            sizes.append(int(status.partition("RssAnon:")[2].split()[0]) / 1024)
    return sizes


def _seconds(action: Callable[[], object], repeats: int) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        action()
    return time.perf_counter() - start


def _recorded_turns(make: Make, path: str, pairs: int, steps: int, **options: Any) -> Times:
    """A recorded turn includes closing its last step and waiting for the writer.

    During a plain one the hooks are removed and the probe is off, so that it pays for nothing.
    """
    plain, recorded = make(), make()
    with steptape.torch.record(path, recorded.model, recorded.optimizer, strict=True, **options) as rec:
        if rec.level != options.get("level", "ops"):
            raise RuntimeError("that level is not available")

        def plain_turn() -> float:
            rec.pause()
            (listener,) = _hooks.listeners()
            _hooks.remove(listener)
            seconds = _seconds(plain.step, steps)
            _hooks.add(listener)
            rec.resume()
            return seconds

        def recorded_turn() -> float:
            seconds = _seconds(lambda: rec.log("loss", recorded.step()), steps)
            return seconds + _seconds(rec.next_step, 1) + _seconds(rec.flush, 1)

        return _interleave(plain_turn, recorded_turn, pairs)


def _interleave(plain: Callable[[], float], watched: Callable[[], float], pairs: int) -> Times:
    """Pairs of turns, whose order alternates."""
    return [(plain(), watched()) if i % 2 else (watched(), plain())[::-1] for i in range(_WARM_UP + pairs)][_WARM_UP:]


def _median_ratio(times: Times, steps: int) -> Overhead:
    low, median, high = statistics.quantiles([on / off for off, on in times], n=4)
    return Overhead(statistics.median(off for off, _ in times) / steps, median, (low, high))
