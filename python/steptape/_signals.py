"""Tells the exceptions of the run's signal handlers, which can arise anywhere, from faults of the recorder."""

import signal
import traceback


def raise_if_from_handler(error: BaseException) -> None:
    codes = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    if any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error


def _code_of(handler: object) -> object:
    handler = getattr(handler, "func", handler)  # Of a partial.
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)
