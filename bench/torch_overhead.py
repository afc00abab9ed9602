"""What recording a PyTorch run costs in time, disk and memory, beside PyTorch's own tools."""

import contextlib
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch.utils._debug_mode import DebugMode

import steptape.torch
from steptape.torch import _hooks
from workloads import Workload

_WARM_UP = 3

Make = Callable[[], Workload]


@dataclass(frozen=True)
class Overhead:
    plain_seconds: float
    ratio: float
    quartiles: tuple[float, float]


def of_recording(make: Make, level: Literal["ops", "modules"], pairs: int, steps: int) -> tuple[Overhead, float]:
    """Also returns the trace's bytes for each tensor and step.

    A recorded turn includes closing its last step and waiting for the writer. During a plain one the hooks are removed
    and the probe is off, so that it pays for nothing.
    """
    plain, recorded = make(), make()
    with tempfile.TemporaryDirectory() as path:
        with steptape.torch.record(path, recorded.model, recorded.optimizer, level=level, strict=True) as rec:
            if rec.level != level:
                raise RuntimeError(f"level {level!r} is not available")

            @contextlib.contextmanager
            def detached() -> Iterator[None]:
                rec.pause()
                (listener,) = _hooks.listeners()
                _hooks.remove(listener)
                yield
                _hooks.add(listener)
                rec.resume()

            def plain_turn() -> float:
                with detached():
                    return _seconds(plain.step, steps)

            def recorded_turn() -> float:
                seconds = _seconds(lambda: rec.log("loss", recorded.step()), steps)
                return seconds + _seconds(rec.next_step, 1) + _seconds(rec.flush, 1)

            overhead = _interleave(plain_turn, recorded_turn, pairs, steps)
        trace = steptape.open(path)
        size = sum(file.stat().st_size for file in Path(path).iterdir())
        return overhead, size / len(trace.steps) / len(trace.tensors(trace.steps[-1]))


def of_tool(make: Make, tool: Callable[[], AbstractContextManager[object]], pairs: int, steps: int) -> Overhead:
    plain, watched = make(), make()

    def watched_step() -> None:
        with tool():
            watched.step()

    return _interleave(lambda: _seconds(plain.step, steps), lambda: _seconds(watched_step, steps), pairs, steps)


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


def _interleave(plain: Callable[[], float], watched: Callable[[], float], pairs: int, steps: int) -> Overhead:
    """Takes the median ratio over pairs of turns, whose order alternates."""
    times = [(plain(), watched()) if i % 2 else (watched(), plain())[::-1] for i in range(_WARM_UP + pairs)][_WARM_UP:]
    low, median, high = statistics.quantiles([on / off for off, on in times], n=4)
    return Overhead(statistics.median(off for off, _ in times) / steps, median, (low, high))
