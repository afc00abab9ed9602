"""Steptape records machine-learning runs and reads the traces back. PyTorch has its own entry: steptape.torch."""

from ._native import VERSION as _VERSION
from .errors import DamagedTrace, Error, NotFound, NotRecorded, RecordingError, Triggered, UnsupportedTrace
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
from .trace import Tensor, Trace, open

__version__ = _VERSION

__all__ = [
    "Attempt",
    "Change",
    "CheckReport",
    "DamagedTrace",
    "Error",
    "Event",
    "Hit",
    "NotFound",
    "NotRecorded",
    "Op",
    "OpenStep",
    "Param",
    "Place",
    "Position",
    "Recorder",
    "RecorderOptions",
    "RecorderStats",
    "RecordingError",
    "RollUp",
    "Step",
    "Summary",
    "Tensor",
    "Trace",
    "Trigger",
    "Triggered",
    "Unchecked",
    "UnsupportedTrace",
    "open",
]
