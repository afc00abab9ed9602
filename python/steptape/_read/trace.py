"""Reads traces."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Literal, get_args

from .. import _arguments, _command, _extras, _native
from .._arguments import AnyPath, Steps
from .._records import (
    Attempt,
    CheckReport,
    Event,
    Gap,
    RollUp,
    Step,
    StepNumber,
    Trigger,
    attempt_of,
    check_report_of,
    event_of,
    gap_of,
    step_of,
    trigger_of,
)
from ..errors import Error, InvalidArgument, NotFound, TraceNotFound
from . import events as _events
from . import reports as _reports
from .tensor import Tensor
from .timeline import Timeline

_Folders = AnyPath | Sequence[AnyPath]
Checkpoints = AnyPath | Iterable[AnyPath] | None
ExportFormat = Literal["safetensors", "ckpt", "npy", "csv", "parquet", "tensorboard", "perfetto", "mindspore-dump"]
_MOST_OPEN_RANKS = 64


class Trace:
    """A trace, as it was when it was opened. `open` makes one."""

    def __init__(
        self,
        path: _Folders,
        *,
        rank: int | None = None,
        attempt: int | None = None,
        recompute: bool = False,
        state: Checkpoints = None,
    ) -> None:
        folders = _folders_of(path)
        self.path = ":".join(folders)
        self._rank = _arguments.optional_id("rank", rank)
        self._attempt = _arguments.optional_id("attempt", attempt)
        self._state = checkpoint_paths(state)
        self._recomputes = recompute or bool(self._state)
        self._source = self._source_with(None)
        if self._recomputes:
            self._source.recompute()
        try:
            self._native = _native.Trace.open(self._source)
        except NotFound as error:
            raise (error if all(map(os.path.exists, folders)) else TraceNotFound(str(error))) from None
        if self._rank is None:
            self._native.begin_joining()
        self._with_recompute: dict[int | None, Trace] = {}
        self._other_ranks: dict[int, _native.Trace] = {}

    @property
    def ranks(self) -> list[int]:
        """Those of the run that have files. Ranks of another run in the same folder are left out."""
        return self._roster[0]

    @property
    def missing_ranks(self) -> list[int]:
        return self._roster[1]

    @property
    def problems(self) -> list[str]:
        """A sentence for the missing ranks, and for each set of files that is left out."""
        return self._roster[2]

    @cached_property
    def _roster(self) -> tuple[list[int], list[int], list[str]]:
        return _native.read_ranks(_native.Source(os.fsencode(self.path), None, self._attempt))

    @cached_property
    def steps(self) -> list[int]:
        """The complete steps. Like the other properties, it is of the rank that was opened, by default the lowest."""
        return self._native.steps()

    @cached_property
    def names(self) -> list[str]:
        """The name of every op and tensor in any step, sorted."""
        return self._native.names()

    @cached_property
    def attempts(self) -> list[Attempt]:
        return [attempt_of(fields) for fields in self._native.attempts()]

    @cached_property
    def triggers(self) -> list[Trigger]:
        """Those that pin their steps: the first, and the 31 latest."""
        return [trigger_of(*fields) for fields in self._native.triggers()]

    @cached_property
    def evicted(self) -> list[range]:
        """Where steps were removed to stay within the budget."""
        return [range(first, last + 1) for first, last in self._native.evicted()]

    @cached_property
    def gaps(self) -> list[Gap]:
        """The damage that opening found."""
        return [gap_of(*fields) for fields in self._native.gaps()]

    @cached_property
    def synthetic(self) -> bool:
        """Whether `steptape synth` made it, and no real run."""
        return self._native.is_synthetic()

    def timeline(self) -> Timeline:
        """A new debugger's position at the start of the run, without breakpoints."""
        return Timeline(self, self._native)

    def events(self) -> list[Event]:
        """In the recorded order. This reads no summaries."""
        return [event_of(*fields) for fields in self._native.events()]

    def replay_events(
        self,
        *,
        on_summary: Callable[[_events.LoggedValue], object] | None = None,
        on_checkpoint: Callable[[_events.Checkpoint], object] | None = None,
        steps: Steps = "all",
    ) -> _events.EventReplay:
        """Calls back for each logged value and checkpoint, in the order in which they were recorded.

        A callback that raises an exception, or returns False, ends the replay with CallbackFailed.
        """
        return _events.replay(self._source, _arguments.steps_text(steps), on_summary, on_checkpoint)

    def tensor(self, name: str, step: StepNumber, *, call: int | None = None, rank: int | None = None) -> Tensor:
        """Finds NAME or NAME:SLOT. `call` picks a repeat: by default the first, or for a gradient the last.

        With several ranks it is the whole tensor, and `rank` gives one rank's part.
        """
        wanted = name, _arguments.native_step(step), _arguments.optional_id("call", call)
        if rank is None and self._rank is None:
            return Tensor(self._native.tensor_of_run(self.ranks, *wanted), self)
        return Tensor(self._of_rank(rank).tensor(*wanted), self)

    def tensors(self, step: StepNumber, pattern: str = "*", *, rank: int | None = None) -> list[Tensor]:
        """The step's tensors that match a glob or a kind, in execution order.

        With several ranks these are the lowest rank's, with each split or partial one joined, unless `rank` picks one.
        """
        return [Tensor(native, self) for native in self._of_rank(rank).tensors(_arguments.native_step(step), pattern)]

    def rollups(self, name: str, *, rank: int | None = None) -> list[RollUp]:
        """What is left of a tensor's summaries in the evicted steps."""
        return [RollUp(*fields) for fields in self._of_rank(rank).rollups(name)]

    def step(self, step: StepNumber, *, rank: int | None = None) -> Step:
        return step_of(step, self._of_rank(rank).step(_arguments.native_step(step)))

    def check(
        self,
        watch: str | Iterable[str] = (),
        *,
        steps: Steps = "all",
        max_hits: int = 100_000,
        ray: str | None = None,
    ) -> CheckReport:
        """Does what `steptape check` does, on the files as they are now. `watch` has the rules, if there are any."""
        fields = _native.check(
            self._source,
            _arguments.texts("watch", watch),
            _arguments.steps_text(steps),
            _arguments.whole_number("max_hits", max_hits),
            ray,
        )
        return check_report_of(fields)

    def why(
        self,
        name: str | None = None,
        step: StepNumber | None = None,
        *,
        call: int | None = None,
        recompute: bool = False,
    ) -> _reports.Explanation:
        """Follows a bad value back to its birth. By default it starts from the first finding."""
        number = None if step is None else _arguments.native_step(step)
        source = (self._recomputing(self._attempt) if recompute and not self._recomputes else self)._source
        return _reports.explanation_of(_native.why(source, name, number, _arguments.optional_id("call", call)))

    def diff_ranks(
        self,
        *,
        steps: Steps = "all",
        include: str | Iterable[str] = (),
        exclude: str | Iterable[str] = (),
        ray: str | None = None,
    ) -> _reports.DiffReport:
        """Finds the first tensor whose copies on several ranks should agree, and do not."""
        if self._rank is not None:
            raise InvalidArgument("this is one rank alone. Open the trace without rank= to compare its ranks")
        patterns = _arguments.texts("include", include), _arguments.texts("exclude", exclude)
        return _reports.diff_report_of(_native.diff_ranks(self._source, _arguments.steps_text(steps), *patterns, ray))

    def export(
        self,
        output: AnyPath,
        *,
        format: ExportFormat,
        steps: Steps | None = None,
        tensors: str | Iterable[str] = (),
        watch: str | Iterable[str] = (),
    ) -> _reports.Export:
        """Does what `steptape export` does. By default it writes all steps, or for a checkpoint's format the last."""
        if format not in get_args(ExportFormat):
            raise InvalidArgument(f"format is {format!r}, and must be one of {', '.join(get_args(ExportFormat))}")
        steps = None if steps is None else _arguments.steps_text(steps)
        if format == "parquet" and not tensors and not watch:
            with _extras.needing("parquet", "writing Parquet takes pyarrow"):
                from . import parquet as _parquet
            return _reports.Export(**_parquet.write(self._source, os.fspath(output), steps or "all", lambda *_: None))
        single = {"format": format, "output": os.fspath(output), "steps": steps, "rank": self._rank}
        flags = [
            f"--{flag}={value}" for flag, value in (single | {"attempt": self._attempt}).items() if value is not None
        ]
        for flag, values in (("tensors", tensors), ("watch", watch), ("state", self._state)):
            flags += [f"--{flag}={value}" for value in _arguments.texts(flag, values)]
        flags += ["--recompute"] if self._recomputes else []
        return _reports.Export(**_command.run_json("export", self.path, *flags))

    def rerun(
        self, steps: Steps | None = None, *, dtype: Literal["float64"] | None = None, state: Checkpoints = None
    ) -> _reports.RerunReport:
        """Executes steps in a new process, and verifies every output. By default the first trigger's, or the last."""
        if dtype is not None and str(dtype).removeprefix("torch.") != "float64":
            raise InvalidArgument(f"dtype is {dtype!r}, and must be 'float64' or None")
        self._require_one_rank()
        wanted = None if steps is None else _arguments.steps_text(steps)
        return _reports.rerun_report_of(
            json.loads(_native.rerun(self._source_with(state), wanted, "float64" if dtype else ""))
        )

    def extract(
        self, steps: Steps, output: AnyPath, *, state: Checkpoints = None, source: bool = False
    ) -> _reports.Extraction:
        """Writes one file that holds these steps and what reruns them, and with `source` the text of their lines."""
        self._require_one_rank()
        held, size, obstacle, discloses = _native.extract(
            self._source_with(state), _arguments.steps_text(steps), os.fsencode(output), bool(source)
        )
        return _reports.Extraction(os.fspath(output), held, size, not obstacle, obstacle or None, discloses)

    def extract_op(
        self, op: str, step: int, output: AnyPath, *, call: int | None = None, state: Checkpoints = None
    ) -> _reports.OpScript:
        """Writes one op as a PyTorch script, OUTPUT.py, and its inputs as OUTPUT.pt."""
        self._require_one_rank()
        tensor = self.tensor(op, step, call=call, rank=self._native.rank)._native
        return _reports.OpScript(
            **json.loads(_native.extract_op(self._source_with(state), tensor, os.fsencode(output)))
        )

    def __repr__(self) -> str:
        return f"<steptape.Trace {self.path!r}: {len(self.steps)} steps>"

    def _source_with(self, state: Checkpoints) -> _native.Source:
        source = _native.Source(os.fsencode(self.path), self._rank, self._attempt)
        python = os.environ.get("STEPTAPE_RERUN_PYTHON") or sys.executable
        checkpoints = [os.fsencode(path) for path in (*self._state, *checkpoint_paths(state))]
        source.set_worker(os.fsencode(python), os.fsencode(Path(__file__).parents[2]), checkpoints)
        return source

    def _recomputing(self, attempt: int | None) -> "Trace":
        if attempt not in self._with_recompute:
            self._with_recompute[attempt] = Trace(self.path, rank=self._rank, attempt=attempt, recompute=True)
        return self._with_recompute[attempt]

    def _require_one_rank(self) -> None:
        if self._rank is None and len(self.ranks) > 1:
            raise InvalidArgument(f"{self.path!r} has {len(self.ranks)} ranks. Choose one with open(rank=)")

    def _of_rank(self, rank: int | None) -> _native.Trace:
        if rank is None or rank == self._rank:
            return self._native
        if rank not in self._other_ranks:
            if len(self._other_ranks) == _MOST_OPEN_RANKS:
                del self._other_ranks[next(iter(self._other_ranks))]
            self._other_ranks[rank] = self._native.peer(_arguments.whole_number("rank", rank, limit=2**31 - 1))
        return self._other_ranks[rank]


def open(
    path: _Folders | None = None,
    *,
    rank: int | None = None,
    attempt: int | None = None,
    recompute: bool = False,
    state: Checkpoints = None,
) -> Trace:
    """Opens a trace, by default the latest one here, and shows its newest job.

    Each attempt replaces the earlier ones from its first step on, unless `attempt` picks one.

    If the ranks of a run wrote to several folders, `path` is their parent, or a list of them.

    With `recompute`, rerunnable steps are executed to get the values that were not kept. `state` implies it, and names
    checkpoints whose tensors stand in for snapshots.
    """
    if path is None:
        try:
            path = os.fsdecode(_native.latest_trace())
        except NotFound as error:
            raise TraceNotFound(str(error)) from None
    return Trace(path, rank=rank, attempt=attempt, recompute=recompute, state=state)


def diff(
    a: Trace | AnyPath,
    b: Trace | AnyPath,
    *,
    steps: Steps = "all",
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    close: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    recompute: bool = False,
) -> _reports.DiffReport:
    """Finds where two runs first diverge, and why. It compares bits, unless `close` or a tolerance is given."""
    traces = [run if isinstance(run, Trace) else Trace(run) for run in (a, b)]
    first, second = ((t._recomputing(t._attempt) if recompute and not t._recomputes else t)._source for t in traces)
    patterns = _arguments.texts("include", include), _arguments.texts("exclude", exclude)
    return _reports.diff_report_of(
        _native.diff(first, second, _arguments.steps_text(steps), *patterns, bool(close), rtol, atol)
    )


def _folders_of(path: _Folders) -> list[str]:
    if not isinstance(path, str | os.PathLike):
        folders = [os.path.abspath(folder) for folder in path]
        if not folders or (len(folders) > 1 and any(":" in folder for folder in folders)):
            raise InvalidArgument("a list of folders must have one, and their paths must have no ':'")
        return folders
    return [os.path.abspath(folder) for folder in ([path] if os.path.exists(path) else os.fspath(path).split(":"))]


def checkpoint_paths(state: Checkpoints) -> list[str]:
    paths = [state] if isinstance(state, str | os.PathLike) else list(state or ())
    for path in paths:
        if not os.path.exists(path):
            raise TraceNotFound(f"there is no checkpoint at {os.fspath(path)!r}")
    return [os.path.abspath(path) for path in paths]


def latest_state(path: str | os.PathLike[str]) -> str | None:
    """The state of the latest attempt in this folder. None if it holds no trace that can be read."""
    try:
        return Trace(path).attempts[-1].state
    except Error:
        return None
