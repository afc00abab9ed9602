"""The exceptions that Steptape raises. Each is an Error, and most are also a fitting built-in exception."""

__all__ = [
    "CallbackFailed",
    "DamagedTrace",
    "Error",
    "FileError",
    "InvalidArgument",
    "NotFound",
    "NotRecorded",
    "RecordingError",
    "TraceExists",
    "TraceNotFound",
    "Triggered",
    "UnsupportedTrace",
]


class Error(Exception):
    """The base of all Steptape's exceptions."""


class InvalidArgument(Error, ValueError):
    """A malformed option, rule, pattern or step, or a path that holds no trace."""


class NotFound(Error, LookupError):
    """No such tensor, call, rank or attempt. For a name, the message has the nearest ones."""


class TraceNotFound(NotFound, FileNotFoundError):
    """The path does not exist."""


class TraceExists(Error, FileExistsError):
    """This rank is being recorded there already, or has been and `if_exists` is "error"."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class DamagedTrace(Error):
    """The stored bytes fail their checksum, or are cut off."""


class UnsupportedTrace(Error):
    """The trace was written by a newer Steptape."""


class NotRecorded(Error, LookupError):
    """The run had it, but the trace does not. The message says why."""


class RecordingError(Error, RuntimeError):
    """A fault while recording. Only a recorder with `strict=True` raises it."""


class CallbackFailed(Error, RuntimeError):
    """A callback of `Trace.replay_events` raised an exception, which is this one's cause, or returned False."""


class Triggered(Error):
    """A trigger has fired, and `on_trigger` is "stop". Its only argument is the steptape.Trigger."""


# In the order of steptape::ErrorCode.
BY_CODE: tuple[type[Error], ...] = (
    InvalidArgument,
    NotFound,
    TraceExists,
    FileError,
    DamagedTrace,
    UnsupportedTrace,
    NotRecorded,
    Error,
    FileError,
)
