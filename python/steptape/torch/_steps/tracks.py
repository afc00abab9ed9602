"""What a recording remembers of open steps and of threads."""

import threading
from dataclasses import dataclass, field
from types import FrameType

from ..._write.recorder import OpenStep
from ..._write.step_tracker import StepTracker
from .._capture.protocol import StepCapture
from .._model.changes import Gradients, Weights
from .._model.names import NamedModule


@dataclass
class HandWatch:
    """Looks out for an update that no known optimizer makes."""

    capture: StepCapture | None  # The step's own, unless the step is not recorded.
    gradients: Gradients
    weights: Weights
    has_gradients: bool = False


@dataclass
class Step:
    handle: OpenStep | None  # None if it is no step, and stands in for one while a CUDA graph is captured.
    capture: StepCapture | None  # None if the step is only counted.
    graphs: set[str] = field(default_factory=set)  # The passes that it has had calls of.
    stepped: list[int] = field(default_factory=list)  # The numbers of optimizers.
    wants_held: bool = True
    has_read_held: bool = False
    has_reduced_gradients: bool = False
    hand_watch: HandWatch | None = None
    numbers: dict[str, object] = field(default_factory=dict)  # They are logged when it closes.
    running_calls: int = 0  # The replicas of nn.DataParallel run side by side.
    tentative: str | None = None  # The pass whose latest ops may yet be dropped,
    tentative_calls: int = 0  # and the calls among those.

    @property
    def number(self) -> int | None:
        return self.handle.number if self.handle else None


@dataclass
class Track:
    """A line of steps: the one of training, or without an optimizer one for each thread."""

    tracker: StepTracker
    thread: threading.Thread | None = None
    step: Step | None = None
    lock: threading.RLock = field(default_factory=threading.RLock)


class ThreadState(threading.local):
    def __init__(self) -> None:
        self.calls: list[NamedModule] = []  # The modules that are running, outermost first.
        self.outermost: FrameType | None = None  # The frame that runs the first of them.
        self.step: Step | None = None  # The one that the outermost belongs to.
        self.capture: StepCapture | None = None  # Its capture, if this call is recorded.
        self.graph = ""  # Its pass.
        self.is_thinned = False
        self.has_called = False  # Whether it has ever called a model.
        self.in_graph = False  # Whether a compiled graph stands for the outermost call.
        self.update: FrameType | None = None  # The frame that runs an optimizer's step.
        self.track: Track | None = None
