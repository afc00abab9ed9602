"""Reads traces."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy.typing as npt

from . import _arrays, _native, _options, _slices
from .errors import InvalidArgument, NotFound, TraceNotFound
from .records import (
    INITIAL,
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
    StepNumber,
    Summary,
    Trigger,
    Unchecked,
    step_number,
)


class Tensor:
    """One tensor in one step. What the trace does not have raises NotRecorded."""

    def __init__(self, native: _native.Tensor) -> None:
        self._native = native

    @cached_property
    def place(self) -> Place:
        step, *rest = self._native.place()
        return Place(step_number(step), *rest)

    @property
    def name(self) -> str:
        return self.place.tensor

    @property
    def kind(self) -> str:
        """One of output, parameter, gradient, input, state, logged and before."""
        return self._native.kind()

    @property
    def dtype(self) -> str:
        return self._native.layout()[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._native.layout()[1])

    @cached_property
    def summary(self) -> Summary:
        return Summary(*self._native.summary())

    @property
    def change(self) -> Change | None:
        """None unless this is a finite parameter whose last value fitted the recorder's `shadow` memory."""
        change = self._native.change()
        return None if change is None else Change(*change)

    @property
    def has_summary(self) -> bool:
        return self._native.has_summary()

    @property
    def has_values(self) -> bool:
        return self._native.has_values()

    def values(self) -> npt.NDArray[Any]:
        """The recorded bits, in a new array. bfloat16 and fp8 have the dtypes of ml_dtypes."""
        return self._native.read_bytes().view(_arrays.numpy_dtype(self.dtype)).reshape(self.shape)

    def __getitem__(self, index: Any) -> Any:
        """The same as `values()[index]`. With integers and slices it reads only the blocks that hold them."""
        if not self.has_values or not _slices.is_basic(index):
            return self.values()[index]
        return _slices.read(self._native.read_block, self.shape, _arrays.numpy_dtype(self.dtype), index)

    def __repr__(self) -> str:
        layout = f"{self.dtype}{list(self.shape)}" if self.has_summary else "not recorded"
        return f"<steptape.Tensor {self.name!r} in step {self.place.step}: {layout}>"


class Trace:
    """A trace, as it was when it was opened. `open` makes one."""

    def __init__(self, path: str | os.PathLike[str], *, rank: int | None = None, attempt: int | None = None) -> None:
        self.path = os.path.abspath(path)
        self._rank = _options.optional_id("rank", rank)
        self._attempt = _options.optional_id("attempt", attempt)
        try:
            self._native = _native.Trace.open(os.fsencode(self.path), self._rank, self._attempt)
        except NotFound as error:
            raise (error if os.path.exists(path) else TraceNotFound(str(error))) from None
        self._other_ranks: dict[int, _native.Trace] = {}

    @cached_property
    def ranks(self) -> list[int]:
        return self._native.ranks()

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
        return [_attempt(fields) for fields in self._native.attempts()]

    @cached_property
    def triggers(self) -> list[Trigger]:
        """Those that pin their steps: the first, and the 31 latest."""
        return [Trigger(rule, step_number(step), *rest) for rule, step, *rest in self._native.triggers()]

    @cached_property
    def evicted(self) -> list[range]:
        """Where steps were removed to stay within the budget."""
        return [range(first, last + 1) for first, last in self._native.evicted()]

    @cached_property
    def gaps(self) -> list[str]:
        """The damage that opening found."""
        return self._native.gaps()

    def events(self) -> list[Event]:
        return [Event(step_number(step), *rest) for step, *rest in self._native.events()]

    def tensor(self, name: str, step: StepNumber, *, call: int | None = None, rank: int | None = None) -> Tensor:
        """Finds NAME or NAME:SLOT. `call` picks a repeat: by default the first, or for a gradient the last."""
        return Tensor(self._of_rank(rank).tensor(name, _to_native(step), _options.optional_id("call", call)))

    def tensors(self, step: StepNumber, pattern: str = "*", *, rank: int | None = None) -> list[Tensor]:
        """The step's tensors that match a glob or a kind, in execution order."""
        return [Tensor(native) for native in self._of_rank(rank).tensors(_to_native(step), pattern)]

    def rollups(self, name: str, *, rank: int | None = None) -> list[RollUp]:
        """What is left of a tensor's summaries in the evicted steps."""
        return [RollUp(*fields) for fields in self._of_rank(rank).rollups(name)]

    def step(self, step: StepNumber, *, rank: int | None = None) -> Step:
        attempt, begin_ns, end_ns, interrupted, tags, ops, loss_scale, skipped = self._of_rank(rank).step(
            _to_native(step)
        )
        return Step(
            step, attempt, begin_ns, end_ns, interrupted, dict(tags), [Op(*op) for op in ops], loss_scale, skipped
        )

    def check(
        self, rules: str | Iterable[str] = (), *, steps: _options.Steps = "all", max_hits: int = 100_000
    ) -> CheckReport:
        """Does what `steptape check` does, on the files as they are now. Without rules: the default findings."""
        count, hits, unchecked, notes = _native.check(
            os.fsencode(self.path),
            _options.texts("rules", rules),
            _options.steps_text(steps),
            self._rank,
            self._attempt,
            _options.whole_number("max_hits", max_hits),
        )
        return CheckReport(count, [_hit(*hit) for hit in hits], [_unchecked(*item) for item in unchecked], notes)

    def __repr__(self) -> str:
        return f"<steptape.Trace {self.path!r}: {len(self.steps)} steps>"

    def _of_rank(self, rank: int | None) -> _native.Trace:
        if rank is None and self._rank is None and len(self.ranks) > 1:
            raise InvalidArgument(f"{self.path!r} has {len(self.ranks)} ranks. Choose one with rank=")
        if rank is None or rank == self._native.rank:
            return self._native
        if rank not in self._other_ranks:
            self._other_ranks[rank] = _native.Trace.open(
                os.fsencode(self.path), _options.optional_id("rank", rank), self._attempt
            )
        return self._other_ranks[rank]


def open(path: str | os.PathLike[str], *, rank: int | None = None, attempt: int | None = None) -> Trace:
    """Opens a trace. Each attempt replaces the earlier ones from its first step on, unless `attempt` picks one."""
    return Trace(path, rank=rank, attempt=attempt)


def _to_native(step: StepNumber) -> int:
    return INITIAL if step == "initial" else _options.whole_number("step", step)


def _attempt(fields: tuple[Any, ...]) -> Attempt:
    number, state, steps, run_id, world_size, environment, options, threads = fields
    positions = [Position(step_number(step), *rest) for step, *rest in threads]
    return Attempt(number, state, steps, run_id, world_size, dict(environment), dict(options), positions)


def _hit(
    place: tuple[Any, ...], rule: str, condition: str, error_code: int, params: list[tuple[Any, ...]], message: str
) -> Hit:
    fields: tuple[Any, ...] = (
        *place[1:],
        rule,
        condition,
        error_code,
        tuple(Param(*param) for param in params),
        message,
    )
    return Hit(step_number(place[0]), *fields)


def _unchecked(rule: str, tensor: str, rank: int, step: int | None, steps: int, reason: str) -> Unchecked:
    return Unchecked(rule or None, tensor or None, rank, None if step is None else step_number(step), steps, reason)
