"""A training run in a process of its own, which works only when it is asked to."""

import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch._dynamo  # Every optimizer imports it, and each process would take seconds to.

from memory import mebibytes
from peers.watchers import Watcher
from workloads import Workload

_Answer = TypeVar("_Answer")
_LONGEST_SECONDS = 120


class WouldNotRun(Exception):
    """The first line of what a tool raised."""


class Runner:
    """It is forked, so the caller must not have run any op: OpenMP's threads do not survive that."""

    def __init__(self, tool: type[Watcher], make: Callable[[], Workload], threads: int = 1) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self.folder = Path(self._folder.name)
        self._connection, theirs = multiprocessing.Pipe()
        self._process = os.fork()  # TorchLens refuses to work in a child of multiprocessing's.
        if self._process == 0:
            try:
                self._connection.close()
                _serve(theirs, tool, make, threads, self.folder)
            finally:
                os._exit(1)
        theirs.close()

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        os.kill(self._process, signal.SIGKILL)
        os.waitpid(self._process, 0)
        self._folder.cleanup()

    def ask(self, question: Callable[..., _Answer], *arguments: object) -> _Answer:
        """Calls `question(watcher, *arguments)` over there."""
        try:
            self._connection.send((question, arguments))
            if not self._connection.poll(_LONGEST_SECONDS):
                raise WouldNotRun(f"no answer in {_LONGEST_SECONDS} s")
            answer: _Answer | WouldNotRun = self._connection.recv()
        except (EOFError, OSError):
            raise WouldNotRun("its process died") from None
        if isinstance(answer, WouldNotRun):
            raise answer
        return answer


def seconds_for(watcher: Watcher, steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        watcher.step()
    watcher.finish_turn()
    seconds = time.perf_counter() - start
    time.sleep(0.01 * (torch.get_num_threads() > 1))  # OpenMP's threads spin for a while, into the next one's turn.
    return seconds


def peak_bytes(_: Watcher) -> int:
    return int(mebibytes("VmHWM") * 2**20)


def bytes_per_step(watcher: Watcher, steps: int) -> float:
    return watcher.bytes_per_step(steps)


def _serve(
    connection: Connection, tool: type[Watcher], make: Callable[[], Workload], threads: int, folder: Path
) -> None:
    os.chdir(folder)
    with open(os.devnull, "w") as nowhere:  # Some tools print in every step.
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    torch.set_num_threads(threads)
    watcher = None
    while True:
        question, arguments = connection.recv()
        answer: Any
        try:
            watcher = watcher or tool(make(), folder)
            answer = question(watcher, *arguments)
        except Exception as error:
            answer = WouldNotRun(traceback.format_exception_only(error)[0].strip().splitlines()[0])
        connection.send(answer)
