"""Messages for the person who runs the job. They avoid `warnings`, which a run may have turned into errors."""

import contextlib
import functools
import sys


def say(message: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # Standard error may be closed.
        sys.stderr.write(f"steptape: {message}\n")


@functools.cache
def warn_once(message: str) -> None:
    say(message)
