"""What `why`, `diff`, `rerun`, `extract` and `export` give. docs/reproducing.md explains the fields."""

from dataclasses import dataclass, field
from typing import Any, Literal

from .._records import Ending, FusedOp, Place, describe_place, place_of


@dataclass(frozen=True)
class Link(Place):
    kind: str
    evidence: str
    inferred: bool  # No recorded edge leads here from the link before, only the order of the step.


@dataclass(frozen=True)
class MovedLayer:
    name: str
    step: int  # The first in which its output was unusual.
    factor: float  # Its root mean square then, over the usual one.


@dataclass(frozen=True)
class Token:
    sample: int
    position: int
    label: int | None  # What the model should have predicted there.
    loss: float | None


@dataclass(frozen=True)
class Explanation:
    """Without an origin, nothing is wrong as far as the trace shows, and `message` says so."""

    origin: Place | None
    chain: list[Link]  # The bad value first, and its origin last.
    symptom: str | None
    forward: Place | None  # The op whose backward the origin is part of.
    outside: Literal["input", "initial", "not_recorded"] | None
    message: str
    not_recorded: bool  # It found no origin, but could not look at everything.
    ending: Ending = field(default_factory=lambda: Ending("finished", ""))
    layers: list[MovedLayer] = field(default_factory=list)  # For a spike, in the order in which they moved.
    samples: list[int] = field(default_factory=list)  # The rows of the batch that are to blame, worst first.
    tokens: list[Token] = field(default_factory=list)

    def __str__(self) -> str:
        if self.origin is None:
            return f"{self.ending} {self.message}"
        return f"{self.ending} {self.symptom} from {describe_place(self.origin)}. {self.message}"


@dataclass(frozen=True)
class Closeness:
    """The errors and the cosine cover the numbers that are finite in both runs."""

    count: int
    mismatches: int
    max_abs_error: float
    max_rel_error: float
    cosine: float
    rtol: float
    atol: float

    def __str__(self) -> str:
        return (
            f"{self.mismatches} of {self.count} numbers differ by more than rtol {self.rtol:g} and atol {self.atol:g}. "
            f"The largest error is {self.max_abs_error:.3g}, or relatively {self.max_rel_error:.3g}, "
            f"and the cosine is {self.cosine:.9g}."
        )


@dataclass(frozen=True)
class Farthest(Place):
    """Of the tensors that differ within the tolerance, the one that differs most."""

    closeness: Closeness


@dataclass(frozen=True)
class NotClose(Place):
    """A tensor of B that is beyond the tolerance."""

    error: float  # The norm of its difference from A's, over the larger norm.
    closeness: Closeness


@dataclass(frozen=True)
class Difference:
    """A fact of the environment that is not the same in two runs."""

    key: str
    a: str
    b: str


@dataclass(frozen=True)
class DiffReport:
    equal: bool | None  # None if no divergence is proven, but something could not be compared.
    first: Place | None  # `b`, or `a` if only that run has it.
    cause: Literal["input", "rng", "state", "program", "kernel", "unknown"] | None
    message: str | None
    evidence: str | None
    a: Place | None
    b: Place | None
    closeness: Closeness | None
    farthest: Farthest | None
    steps: int
    tensors: int
    not_recorded: int
    why_not_recorded: str | None
    alike: int  # Those of `not_recorded` that lack values, and whose summaries are within the tolerance.
    environment: list[Difference]
    notes: list[str]
    # Between the ranks of one run: the most that agree, whether they are over half, and the rest.
    agreeing: list[int]
    by_majority: bool
    outliers: list[int]
    # With a tolerance: how many tensors of the diverging step are beyond it, and the worst of those that have values.
    not_close: int = 0
    ranking: list[NotClose] = field(default_factory=list)

    def __str__(self) -> str:
        lines = [f"No divergence in {self.tensors} tensors of {self.steps} steps."]
        if self.first:
            who = f"Ranks {self.outliers} diverge from {self.agreeing}" if self.outliers else "The runs diverge"
            lines = [f"{who} in {describe_place(self.first)}. Cause: {self.cause}.", str(self.message)]
            lines += [str(line) for line in (self.evidence, self.closeness) if line]
        if self.not_close > 1 and self.ranking:
            worst = ", ".join(f"{tensor.tensor} ({tensor.error:.2e})" for tensor in self.ranking[:3])
            lines.append(f"{self.not_close} tensors are not close. The largest relative errors are in {worst}.")
        if self.not_recorded:
            lines.append(f"{self.not_recorded} could not be compared. First: {self.why_not_recorded}")
        lines += [f"{fact.key} is {fact.a!r} in A, and {fact.b!r} in B." for fact in self.environment]
        return "\n".join(lines + self.notes)


@dataclass(frozen=True)
class UnsupportedOp:
    op_type: str
    count: int
    reason: str
    bridged: bool  # Whether its recorded outputs stood in for it.


@dataclass(frozen=True)
class Raised:
    """An op that raised an exception in the run."""

    step: int
    op_type: str
    message: str | None  # That of the rerun's exception, if it raised one too.


@dataclass(frozen=True)
class OpError(Place):
    dtype: str
    added: float
    error: float


@dataclass(frozen=True)
class WrongKernel(Place):
    """A compiled kernel whose result is further from float64 than rounding explains."""

    kernel: str
    error: float  # Relative. It is infinite if only one of the two has NaN or Inf.
    tolerance: float
    compared: Literal["values", "summary"]
    fused: list[FusedOp]


@dataclass(frozen=True)
class RerunReport:
    steps: list[int]
    from_step: int  # The first that was executed.
    verified: int
    mismatched: int
    unverified: int
    unsupported: int
    unsupported_ops: list[UnsupportedOp]
    written_without_op: dict[str, int]  # What was taken from the trace for that, by its name or the op that read it.
    raised: list[Raised]
    interrupted: list[int]  # The steps that an exception cut short.
    first: Place | None
    same_environment: bool
    repeatable: bool | None  # Whether a second rerun gave the first mismatch the same bits.
    message: str | None
    environment: list[Difference]  # `a` is as recorded, and `b` as it is here.
    errors: list[OpError] | None  # With dtype="float64": the ops, by the error that each adds.
    without_float64: list[str]  # The types of the ops that are left out of those.
    close: int = 0  # The outputs of compiled kernels that have other bits, and are close to float64.
    unchecked: int = 0  # Those that there is nothing to compare with.
    wrong_kernels: list[WrongKernel] = field(default_factory=list)


@dataclass(frozen=True)
class Extraction:
    output: str
    steps: list[int]
    bytes: int
    rerunnable: bool
    why_not_rerunnable: str | None
    discloses: list[str]


@dataclass(frozen=True)
class Export:
    output: str
    rows: int  # Or tensors, or events, as the format has them.
    ranks: list[int]
    not_recorded: list[str]  # What the file lacks.


@dataclass(frozen=True)
class OpScript:
    script: str
    inputs: str
    verified: bool  # Whether the op gave its recorded result when the files were made.
    discloses: list[str]


def explanation_of(fields: tuple[Any, ...]) -> Explanation:
    links, symptom, forward, outside, message, not_recorded, ending, layers, samples, tokens = fields
    chain = [Link(*vars(place_of(place)).values(), *more) for place, *more in links]
    origin = place_of(links[-1][0]) if links else None
    return Explanation(
        origin,
        chain,
        symptom or None,
        forward and place_of(forward),
        outside or None,
        message,
        not_recorded,
        Ending(*ending),
        [MovedLayer(*layer) for layer in layers],
        samples,
        [Token(*token) for token in tokens],
    )


def diff_report_of(fields: tuple[Any, ...]) -> DiffReport:
    equal, first, farthest, steps, tensors, undecided, why, alike, environment, notes, not_close, ranking = fields
    a, b, cause, message, evidence, closeness, outliers, agreeing, by_majority = first or [*[None] * 6, [], [], False]
    a, b = a and place_of(a), b and place_of(b)
    if farthest:
        farthest = Farthest(**vars(place_of(farthest[0])), closeness=Closeness(*farthest[1]))
    return DiffReport(
        *(equal, b or a, cause, message, evidence, a, b, closeness and Closeness(*closeness)),
        farthest=farthest,
        steps=steps,
        tensors=tensors,
        not_recorded=undecided,
        why_not_recorded=why or None,
        alike=alike,
        environment=[Difference(*fact) for fact in environment],
        notes=notes,
        agreeing=agreeing,
        by_majority=by_majority,
        outliers=outliers,
        not_close=not_close,
        ranking=[NotClose(**vars(place_of(at)), error=error, closeness=Closeness(*c)) for at, error, c in ranking],
    )


def rerun_report_of(answer: dict[str, Any]) -> RerunReport:
    answer["unsupported_ops"] = [UnsupportedOp(**op) for op in answer["unsupported_ops"]]
    answer["raised"] = [Raised(**op) for op in answer["raised"]]
    for kernel in answer["wrong_kernels"]:
        kernel |= {"error": float(kernel["error"]), "fused": [FusedOp(**op, source_text="") for op in kernel["fused"]]}
    answer["wrong_kernels"] = [WrongKernel(**kernel) for kernel in answer["wrong_kernels"]]
    answer["first"] = answer["first"] and Place(**answer["first"])
    answer["environment"] = [Difference(**fact) for fact in answer["environment"]]
    for op in answer["errors"] or ():
        op.update(added=float(op["added"]), error=float(op["error"]))
    answer["errors"] = answer["errors"] and [OpError(**op) for op in answer["errors"]]
    return RerunReport(**answer)
