"""Sees a SIGTERM that the script handles itself, as Lightning does in order to stop after the current batch."""

import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..._endings import SIGTERM
from .. import _hooks

# Schedulers send SIGKILL well within this time. A script that trains on for longer has not stopped for the signal.
_GRACE_SECONDS = 300


class TerminationWatcher:
    """It wraps the script's handler. The `signal` module goes on showing the script its own."""

    def __init__(self) -> None:
        self._received_at: float | None = None
        _hooks.wrap(signal, "signal", self._set_handler)
        _hooks.wrap(signal, "getsignal", lambda get, *args, **kwargs: _unwrapped(get(*args, **kwargs)))

    def ending(self) -> SIGTERM | None:
        return None if self._received_at is None else SIGTERM()

    def note_training(self) -> None:
        if self._received_at is not None and time.monotonic() - self._received_at > _GRACE_SECONDS:
            self._received_at = None

    def _set_handler(self, set_handler: Callable[..., object], signalnum: int, handler: object) -> object:
        if signalnum == signal.SIGTERM and callable(handler):
            handler = _Handler(handler, self._note_signal)
        return _unwrapped(set_handler(signalnum, handler))

    def _note_signal(self) -> None:
        self._received_at = time.monotonic()


class _Handler:
    def __init__(self, own: Callable[..., Any], note: Callable[[], None]) -> None:
        self.own = own
        self._note = note

    def __call__(self, number: int, frame: FrameType | None) -> object:
        self._note()
        return self.own(number, frame)


def _unwrapped(handler: object) -> object:
    return handler.own if isinstance(handler, _Handler) else handler
