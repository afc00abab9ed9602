"""Steptape records machine-learning runs and reads the traces back. PyTorch has its own entry: steptape.torch."""

from ._native import VERSION as _VERSION
from .errors import (
    CallbackFailed,
    DamagedTrace,
    Error,
    NotFound,
    NotRecorded,
    RecordingError,
    Triggered,
    UnsupportedTrace,
)
from .events import Checkpoint, EventReplay, LoggedValue
from .placement import Collective, Part, Placement
from .recorder import OpenStep, Recorder, RecorderOptions, RecorderStats
from .records import (
    Attempt,
    Change,
    CheckReport,
    Event,
    Hit,
    Op,
    Param,
    Place,
    Position,
    RollUp,
    Step,
    Summary,
    Trigger,
    Unchecked,
)
from .reports import (
    Closeness,
    DiffReport,
    Explanation,
    Export,
    Extraction,
    Link,
    OpError,
    OpScript,
    Raised,
    RerunReport,
    UnsupportedOp,
)
from .tensor import Tensor
from .timeline import Breakpoint, Neighbour, Stop, Timeline
from .trace import Trace, diff, open

__version__ = _VERSION

__all__ = [
    "Attempt",
    "Breakpoint",
    "CallbackFailed",
    "Change",
    "CheckReport",
    "Checkpoint",
    "Closeness",
    "Collective",
    "DamagedTrace",
    "DiffReport",
    "Error",
    "Event",
    "EventReplay",
    "Explanation",
    "Export",
    "Extraction",
    "Hit",
    "Link",
    "LoggedValue",
    "Neighbour",
    "NotFound",
    "NotRecorded",
    "Op",
    "OpError",
    "OpScript",
    "OpenStep",
    "Param",
    "Part",
    "Place",
    "Placement",
    "Position",
    "Raised",
    "Recorder",
    "RecorderOptions",
    "RecorderStats",
    "RecordingError",
    "RerunReport",
    "RollUp",
    "Step",
    "Stop",
    "Summary",
    "Tensor",
    "Timeline",
    "Trace",
    "Trigger",
    "Triggered",
    "Unchecked",
    "UnsupportedOp",
    "UnsupportedTrace",
    "diff",
    "open",
]
