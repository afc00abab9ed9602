"""The plain values that reading a trace gives."""

from dataclasses import dataclass
from typing import Any, Literal

from . import _native
from ._placement import Collective

StepNumber = int | Literal["initial"]
Phase = Literal["forward", "backward", "recompute", "optimizer"]
Outcome = Literal["finished", "interrupted", "exited", "running", "stalled", "died", "exception"]
LoggedAs = Literal["scalar", "tensor", "histogram", "image"]

_MAX_HITS_SHOWN = 10
INITIAL = -1  # What native code calls that step.


def step_number(native: int) -> StepNumber:
    return "initial" if native == INITIAL else native


@dataclass(frozen=True)
class Summary:
    """A tensor's statistics. A complex element counts as two numbers.

    From `min` to `l2` they cover the finite numbers, and are NaN if there are none. `std` is the sample deviation.

    What a dump of statistics does not state is None or NaN. If it shows that there are NaN or Inf and not how many,
    their counts are 1, and `non_finite_counted` is false.
    """

    count: int
    nan: int
    positive_inf: int
    negative_inf: int
    zero: int | None
    negative: int | None
    min: float
    max: float
    mean: float
    abs_mean: float
    std: float
    l2: float
    fingerprint: int | None
    non_finite_counted: bool = True


@dataclass(frozen=True)
class Change:
    """The mean and the largest distance of a parameter's numbers from their values one step earlier."""

    abs_mean: float
    abs_max: float
    estimated: bool = False  # From a sample, because no copy of the parameter fitted the `shadow` memory.


@dataclass(frozen=True)
class Place:
    step: StepNumber
    attempt: int
    rank: int | None  # None for a whole tensor that is joined from the parts of several.
    tensor: str
    call: int
    op_type: str
    scope: str
    phase: Phase
    source: str  # The innermost "file:line" outside the framework.
    source_text: str
    user_source: str  # The nearest one outside installed packages, which may be the same.
    user_source_text: str
    graph: str  # For a pass without gradients, its name, such as "evaluation".


@dataclass(frozen=True)
class Meaning:
    """What an op or a tensor is to the run. What the trace does not say is None."""

    effects: tuple[str, ...]  # Such as "view", "in_place" or "random".
    role: str | None  # Such as "weight", "master_weight" or "applied_gradient".
    owner: str | None  # The parameter that it belongs to.
    trainable: bool | None
    optimizer: int | None  # The number of a parameter's optimizer, or of the one whose update this is.
    training: bool | None  # A module's mode.
    group: int | None  # The number of a parameter's group in its optimizer.


def place_of(fields: tuple[Any, ...]) -> Place:
    return Place(step_number(fields[0]), *fields[1:])


@dataclass(frozen=True)
class FusedOp:
    """One of the ops that torch.compile has fused into a kernel."""

    op_type: str
    scope: str
    source: str
    source_text: str


@dataclass(frozen=True)
class Op:
    name: str
    call: int
    op_type: str
    kind: str
    scope: str
    phase: Phase
    source: str
    graph: str
    device: str
    stream: int | None
    task: int | None
    inputs: tuple[str, ...]
    outputs: int
    overflowed: bool
    forward: str | None  # The op that a backward op differentiates.
    arguments: str  # What else its result depended on, as in "dim=1, eps=1e-05".
    collective: Collective | None
    source_text: str
    user_source: str
    user_source_text: str
    meaning: Meaning
    fused: tuple[FusedOp, ...] = ()


@dataclass(frozen=True)
class Step:
    """`ops` is in execution order, and includes inputs, gradients and logged values. Times are since the Unix epoch."""

    number: StepNumber
    attempt: int
    rank: int
    begin_ns: int
    end_ns: int
    interrupted: bool
    tags: dict[str, str]
    ops: list[Op]
    loss_scale: float | None  # That of a gradient scaler, if there is one.
    skipped: bool  # Whether it skipped the update.
    thinned: dict[str, int]  # For each pass, the calls that were checked for NaN and Inf and then left out.
    host_bytes: int | None  # The memory that the process used when the step ended,
    device_bytes: int | None  # and what its tensors took on accelerators.


@dataclass(frozen=True)
class Event:
    """A logged "scalar", "tensor", "histogram" or "image"; a "checkpoint" of `count` tensors; a device "overflow"; a
    "trigger"; that `count` things called `name` were "dropped"; or that `count` calls of the pass `name` were
    "thinned".
    """

    step: StepNumber
    kind: str
    name: str
    value: float
    stream: int | None
    task: int | None
    count: int
    detail: str


@dataclass(frozen=True)
class Trigger:
    """Only a callback learns `op_type` and `source`, and only a reader `rank`."""

    reason: str  # The rule that has fired, or what a caller gave.
    step: StepNumber
    tensor: str | None  # The first that a rule hit.
    attempt: int
    rank: int | None = None
    op_type: str | None = None
    source: str | None = None

    def __str__(self) -> str:
        return f"trigger {self.reason!r} fired in step {self.step}" + (f", in {self.tensor}" if self.tensor else "")


@dataclass(frozen=True)
class Gap:
    """Bytes of a trace that cannot be used."""

    file: str
    offset: int
    bytes: int
    steps: list[StepNumber]  # Those that it costs something, as far as is known.
    cause: str
    message: str  # All of that in a sentence.

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class RollUp:
    """One tensor over some steps. The extremes cover its finite numbers. Without any they are NaN, and have no step."""

    first_step: int
    last_step: int
    nan: int
    inf: int
    first_non_finite_step: int | None
    min: float
    min_step: int | None
    max: float
    max_step: int | None
    lowest_abs_mean: float
    lowest_abs_mean_step: int | None
    highest_abs_mean: float
    highest_abs_mean_step: int | None


@dataclass(frozen=True)
class Position:
    """What a thread did last. The last four fields describe the op that it is inside or after, if any."""

    step: StepNumber
    where: Literal["step_began", "inside_op", "after_op", "step_ended"]
    op: str | None
    op_type: str | None
    phase: Phase | None
    source: str | None


@dataclass(frozen=True)
class Ending:
    """How a job ended. Among ranks and attempts, `state` is that of the first failure that no restart made up for."""

    state: Outcome
    message: str

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Attempt:
    """One process's recording. `steps` includes those that a later attempt replaced."""

    number: int
    state: Literal["running", "finished", "died", "unknown"]  # The last on a file system without locks.
    steps: list[int]
    run_id: str
    world_size: int | None
    environment: dict[str, str]
    options: dict[str, str]
    threads: list[Position]  # The most recent first. An attempt that finished has none.
    job: int = 0  # The number of the first attempt of its job.
    outcome: Outcome = "finished"

    @property
    def finished(self) -> bool:
        return self.state == "finished"


@dataclass(frozen=True)
class Param:
    name: str
    value: float
    hit: bool
    actual_value: float


@dataclass(frozen=True)
class Hit(Place):
    rule: str
    condition: str
    error_code: int
    params: tuple[Param, ...]
    message: str  # What a default finding says. A rule's hit has none.
    cause: str | None = None  # Of a stuck parameter, or of replicas that drift.


@dataclass(frozen=True)
class Unchecked:
    """Something that a check could not look at, in `steps` steps from `step` on."""

    rule: str | None
    tensor: str | None
    rank: int | None  # None if it concerns the set of ranks.
    step: StepNumber | None
    steps: int
    reason: str


@dataclass(frozen=True)
class RuleCount:
    rule: str
    hits: int


@dataclass(frozen=True)
class CheckReport:
    hit_count: int
    steps: int
    finished: bool  # No rank is still running, or died.
    rules: list[RuleCount]
    hits: list[Hit]
    notes: list[str]  # On what may look like trouble, and is none.
    triggers: list[Trigger]
    not_recorded: list[Unchecked]
    ending: Ending = Ending("finished", "")
    replaced_steps: int = 0  # Those that a later attempt replaced. They are checked too, and are not among `steps`.
    earlier_jobs: int = 0

    def __str__(self) -> str:
        lines = [self.ending.message]
        for hit in self.hits[:_MAX_HITS_SHOWN]:
            lines.append(f"{hit.condition} in {describe_place(hit)}. {hit.message}".rstrip())
        if self.hit_count > len(lines) - 1:
            lines.append(f"{self.hit_count} hits in all.")
        if not self.hit_count:
            lines.append(f"No {'hits' if self.rules else 'findings'} in {self.steps + self.replaced_steps} steps.")
        lines += [f"Not checked: {missing.reason}" for missing in self.not_recorded[:_MAX_HITS_SHOWN]]
        if self.earlier_jobs:
            lines.append(f"Earlier jobs in the folder, which are not judged here: {self.earlier_jobs}.")
        return "\n".join(lines + self.notes)


def describe_place(place: Place) -> str:
    op = " at ".join(filter(None, (place.op_type, place.source)))
    return f"step {place.step}" + (f", in {place.tensor}" if place.tensor else "") + (f" ({op})" if op else "")


def check_report_of(fields: tuple[Any, ...]) -> CheckReport:
    hit_count, steps, finished, rules, hits, notes, triggers, unchecked, ending, replaced_steps, earlier_jobs = fields
    return CheckReport(
        hit_count,
        steps,
        finished,
        [RuleCount(*rule) for rule in rules],
        [hit_of(*hit) for hit in hits],
        notes,
        [trigger_of(*trigger) for trigger in triggers],
        [_unchecked(*item) for item in unchecked],
        Ending(*ending),
        replaced_steps,
        earlier_jobs,
    )


def hit_of(
    place: tuple[Any, ...],
    rule: str,
    condition: str,
    error_code: int,
    params: list[tuple[Any, ...]],
    message: str,
    cause: str = "",
) -> Hit:
    fields: tuple[Any, ...] = (
        *place[1:],
        rule,
        condition,
        error_code,
        tuple(Param(*param) for param in params),
        message,
        cause or None,
    )
    return Hit(step_number(place[0]), *fields)


def step_of(number: StepNumber, fields: dict[str, Any]) -> Step:
    fields.update(tags=dict(fields["tags"]), ops=[_op(op) for op in fields["ops"]])
    return Step(number, **fields)


def _op(fields: dict[str, Any]) -> Op:
    if collective := fields["collective"]:
        fields["collective"] = Collective(**collective | {"ranks": _native.parse_ranks(collective["ranks"])})
    fields["meaning"] = Meaning(**fields["meaning"])
    fields["fused"] = tuple(FusedOp(*op) for op in fields["fused"])
    return Op(**fields)


def attempt_of(fields: tuple[Any, ...]) -> Attempt:
    number, state, steps, run_id, world_size, environment, options, threads, job, outcome = fields
    positions = [_position(*thread) for thread in threads]
    return Attempt(
        number, state, steps, run_id, world_size or None, dict(environment), dict(options), positions, job, outcome
    )


def _unchecked(rule: str, tensor: str, rank: int | None, step: int | None, steps: int, reason: str) -> Unchecked:
    return Unchecked(rule or None, tensor or None, rank, None if step is None else step_number(step), steps, reason)


def trigger_of(
    reason: str, step: int, tensor: str, attempt: int, rank: int | None, op_type: str = "", source: str = ""
) -> Trigger:
    return Trigger(reason, step_number(step), tensor or None, attempt, rank, op_type or None, source or None)


def event_of(step: int, kind: str, *rest: Any) -> Event:
    return Event(step_number(step), "dropped" if kind == "loss" else kind, *rest)


def gap_of(file: str, offset: int, size: int, steps: list[int], cause: str, message: str) -> Gap:
    return Gap(file, offset, size, [step_number(step) for step in steps], cause, message)


def _position(step: int, where: Any, op: str, op_type: str, phase: Phase, source: str) -> Position:
    if where in ("inside_op", "after_op"):
        return Position(step_number(step), where, op, op_type, phase, source)
    return Position(step_number(step), where, None, None, None, None)
