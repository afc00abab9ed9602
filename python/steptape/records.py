"""The plain values that reading a trace gives."""

from dataclasses import dataclass
from typing import Literal

StepNumber = int | Literal["initial"]


@dataclass(frozen=True)
class Summary:
    """A tensor's statistics. A complex element counts as two numbers.

    From `min` to `l2` they cover the finite numbers, and are NaN if there are none. `std` is the sample deviation.
    """

    count: int
    nan: int
    positive_inf: int
    negative_inf: int
    zero: int
    negative: int
    min: float
    max: float
    mean: float
    abs_mean: float
    std: float
    l2: float
    fingerprint: int


@dataclass(frozen=True)
class Change:
    """The mean and the largest distance of a parameter's numbers from their values one step earlier."""

    abs_mean: float
    abs_max: float


@dataclass(frozen=True)
class Place:
    step: StepNumber
    attempt: int
    rank: int
    tensor: str
    call: int
    op_type: str
    scope: str
    phase: str
    source: str


@dataclass(frozen=True)
class Op:
    name: str
    call: int
    type: str
    kind: str
    scope: str
    phase: str
    source: str
    graph: str
    device: str
    stream: int | None
    task: int | None
    inputs: tuple[str, ...]
    outputs: int
    overflowed: bool
    forward: str | None  # The op that a backward op differentiates.


@dataclass(frozen=True)
class Step:
    """`ops` is in execution order, and includes inputs, gradients and logged values. Times are since the Unix epoch."""

    number: StepNumber
    attempt: int
    begin_ns: int
    end_ns: int
    interrupted: bool
    tags: dict[str, str]
    ops: list[Op]
    loss_scale: float | None  # That of a gradient scaler, if there is one.
    skipped: bool  # Whether it skipped the update.


@dataclass(frozen=True)
class Event:
    """A logged "scalar" or "tensor", a device "overflow", or a "loss" of `count` things called `name`."""

    step: StepNumber
    kind: str
    name: str
    value: float
    stream: int
    task: int
    count: int
    detail: str


@dataclass(frozen=True)
class Attempt:
    """One process's recording. `steps` includes those that a later attempt replaced."""

    number: int
    finished: bool
    steps: list[int]
    run_id: str
    world_size: int
    environment: dict[str, str]
    options: dict[str, str]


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


@dataclass(frozen=True)
class Unchecked:
    """Something that a check could not look at, in `steps` steps from `step` on."""

    rule: str | None
    tensor: str | None
    rank: int
    step: StepNumber | None
    steps: int
    reason: str


@dataclass(frozen=True)
class CheckReport:
    hit_count: int
    hits: list[Hit]
    not_recorded: list[Unchecked]
    notes: list[str]  # On what may look like trouble, and is none.
