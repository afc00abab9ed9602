"""Tells the recorder of the exception, interrupt or exit that ends a run."""

import dis
import linecache
import os
import re
import sys
import traceback
from types import TracebackType
from typing import NamedTuple

from .. import _native
from .._source import MARKED_CODE
from ..errors import Triggered

_EXCEPTION, _INTERRUPT, _EXIT = 1, 2, 3
_FRAME_IN_TEXT = re.compile(r'^  File "(.+)", line (\d+), in ', re.MULTILINE)
# What gloo, NCCL and the stores say when another rank has gone or does not answer.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Connection was likely closed|Read error \[|remote process exited"
    r"|NCCL communicator was aborted|collective operation timeout|Timed out waiting \d+ms for (recv|send)"
    r"|gloo/transport/.*Broken pipe"
)


class SIGTERM(BaseException):
    """Stands for a signal that made the script stop in good order. It is never raised."""


class AttemptId(NamedTuple):
    folder: bytes
    rank: int
    number: int


def note(error: BaseException | None, native: _native.Recorder) -> None:
    """An exception also fires a trigger. Exits, interrupts and stops are no accidents, and fire none."""
    if isinstance(error, SystemExit) and type(error).__name__ == "SIGTERMException":  # Lightning's.
        error = SIGTERM()
    if isinstance(error, SystemExit):
        if error.code in (None, 0):
            return
        # Hydra, Lightning, multiprocessing and others print an exception, and exit in its handler.
        error = error.__context__ or error
    if error is None or isinstance(error, GeneratorExit):
        return
    if isinstance(error, SystemExit):
        cause = _EXIT
        message = f"status {error.code}" if isinstance(error.code, int) else f"the message {str(error.code)!r}"
    else:
        cause = _EXCEPTION if isinstance(error, Exception) and not isinstance(error, Triggered) else _INTERRUPT
        message = _message_of(error)
    origin = _first_in_chain(error)
    lines = _remote_lines(origin) or _lines_of(origin.__traceback__)
    generated = _generated_files(origin.__traceback__)
    file, number = _line_of(lines)
    source, text = _with_text(("", 0) if file in generated else (file, number))
    lines = [line for line in lines if line[0] not in generated]
    own = [
        line for line in lines if not (_is_library(line[0]) or _is_standard_library(line[0]) or "-packages/" in line[0])
    ]
    native.note_early_end(
        cause=cause,
        type=type(error).__name__,
        message=_valid(message),
        source=source,
        lines=[text, *_with_text(own[-1] if own else ("", 0))],
        inside_op=not _is_from_raise_statement(origin.__traceback__) or _is_library(_file_of(origin)),
        follows_peer=isinstance(error, RuntimeError) and bool(_LOST_PEER.search(message)),
    )
    if cause == _EXCEPTION:
        native.fire(f"uncaught {type(error).__name__}")


def note_exit_status(attempt: AttemptId | None, *, replaces_ending: bool = False) -> None:
    """If the process exits with a status other than 0, that becomes the ending of this closed attempt."""
    if attempt:
        _native.note_exit_status_later(*attempt, replaces_ending)


def last_uncaught() -> BaseException | None:
    """The exception that the interpreter printed last. At a prompt that ends nothing."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def _message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<its __str__ failed>"


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


def _first_in_chain(error: BaseException) -> BaseException:
    """Follows `raise ... from`, with which a wrapper adds its own words to an exception."""
    seen = {id(error)}
    while (cause := error.__cause__) is not None and cause.__traceback__ is not None and id(cause) not in seen:
        seen.add(id(error := cause))
    return error


def _lines_of(frames: TracebackType | None) -> list[tuple[str, int]]:
    return [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(frames)]


def _generated_files(frames: TracebackType | None) -> set[str]:
    """The files of code that torch.compile generated. Reports show the script's line of the running op instead."""
    return {frame.f_code.co_filename for frame, _ in traceback.walk_tb(frames) if MARKED_CODE in frame.f_globals}


def _remote_lines(error: BaseException) -> list[tuple[str, int]]:
    """A process pool raises a worker's exception again, with the text of its traceback as the cause."""
    text = str(error.__cause__) if type(error.__cause__).__name__.endswith("RemoteTraceback") else ""
    return [(file, int(line)) for file, line in _FRAME_IN_TEXT.findall(text)]


def _line_of(lines: list[tuple[str, int]]) -> tuple[str, int]:
    """The innermost line outside PyTorch, as for an op, and if possible outside Python's own library."""
    outside = [(file, line) for file, line in lines if not _is_library(file)]
    own = [(file, line) for file, line in outside if not _is_standard_library(file)]
    return (own or outside or lines or [("", 0)])[-1]


def _with_text(place: tuple[str, int]) -> tuple[str, str]:
    file, line = place
    return (_valid(f"{file}:{line}"), _valid(linecache.getline(file, line).strip())) if file else ("", "")


def _is_library(file: str) -> bool:
    packages = (getattr(sys.modules.get(name), "__file__", None) for name in ("torch", "steptape"))
    return any(file.startswith(os.path.dirname(package) + os.sep) for package in packages if package)


def _is_standard_library(file: str) -> bool:
    return file.startswith((os.path.dirname(os.__file__) + os.sep, "<frozen ")) and "-packages" not in file


def _innermost(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and frames.tb_next is not None:
        frames = frames.tb_next
    return frames


def _file_of(error: BaseException) -> str:
    return last.tb_frame.f_code.co_filename if (last := _innermost(error.__traceback__)) else ""


def _is_from_raise_statement(frames: TracebackType | None) -> bool:
    last = _innermost(frames)
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
