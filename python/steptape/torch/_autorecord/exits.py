"""Sees the exceptions that end a process without reaching `sys.excepthook`."""

import multiprocessing.process
import sys
import threading
from collections.abc import Callable

from ... import _endings
from .. import _hooks


class ExitWatcher:
    """Frameworks such as Hydra catch an exception and call `sys.exit`, and multiprocessing prints one itself."""

    def __init__(self) -> None:
        self._earlier = _endings.last_uncaught()
        self._seen: BaseException | None = None
        _hooks.wrap(sys, "exit", self._exit)
        _hooks.wrap(multiprocessing.process.BaseProcess, "run", self._run)

    def what_ended_the_process(self) -> BaseException | None:
        """For a function that runs at exit. That of multiprocessing may run while the exception is still in flight."""
        uncaught = _endings.last_uncaught()
        return (uncaught if uncaught is not self._earlier else None) or sys.exc_info()[1] or self._seen

    def note_life(self) -> None:
        """The script has gone on, so it caught that exit."""
        self._seen = None

    def _exit(self, exit_: Callable[..., object], *args: object) -> None:
        try:
            exit_(*args)
        except SystemExit as error:
            if threading.current_thread() is threading.main_thread():
                self._seen = error
            raise

    def _run(self, run: Callable[..., object], *args: object) -> None:
        try:
            run(*args)
        except BaseException as error:
            self._seen = error
            raise
