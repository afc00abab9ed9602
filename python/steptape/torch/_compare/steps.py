"""Chooses which steps of two runs are compared."""

from collections.abc import Sequence
from typing import NamedTuple

from ... import _native
from ..._records import attempt_of
from ...errors import NotRecorded
from .._rerun.recipe import Recipe, read_recipe

_MOST_TRAINING_STEPS, _MOST_CALLS = 32, 1024
_MOST_BYTES = 16 << 30  # That the tensors of the steps take, together.
_FAILURES = {"exception": "raised an exception", "died": "died", "stalled": "stalled", "exited": "exited with an error"}


class Steps(NamedTuple):
    recipes: list[Recipe]
    trains: bool
    notes: list[str]  # On the steps that are left out.
    failure: str = ""  # A sentence, if the run failed before it had all the steps that would be compared.


def choose_steps(traces: Sequence[_native.Trace], offered: Sequence[list[int]], *, are_named: bool) -> list[Steps]:
    """`offered` has each run's rerunnable steps. If the user has named those, all are taken, and paired in order."""
    notes: list[list[str]] = [[], []]
    whole = [_uninterrupted(*each) for each in zip("AB", traces, offered, notes, strict=True)]
    trains = [
        any(trace.tensors(step, "gradients") for step in steps[:_MOST_TRAINING_STEPS])
        for trace, steps in zip(traces, whole, strict=True)
    ]
    if all(trains) and not are_named and (shared := sorted({*whole[0]} & {*whole[1]})):
        whole = [shared, shared]
    # After an update, only a run that has had the same updates can be compared.
    most = 1 if trains[0] != trains[1] else None if are_named else _MOST_TRAINING_STEPS
    recipes = [
        _read(trace, steps[: most if does_train else None if are_named else _MOST_CALLS], has_limit=not are_named)
        for trace, steps, does_train in zip(traces, whole, trains, strict=True)
    ]
    if all(trains):
        recipes = [each[: min(map(len, recipes))] for each in recipes]
    for side, taken, steps, own in zip("AB", recipes, offered, notes, strict=True):
        if len(taken) + len(own) < len(steps):
            covered = f"{len(taken)} of {side}'s {len(steps)} rerunnable steps, from step {taken[0].step} on"
            own.append(f"This covers {covered}. --steps picks others.")
    if are_named:
        return [*map(Steps, recipes, trains, notes)]
    return [*map(Steps, recipes, trains, notes, map(_failure, "AB", traces, recipes))]


def _failure(side: str, trace: _native.Trace, taken: list[Recipe]) -> str:
    first, last = taken[0], taken[-1]
    if any(step > last.step and not trace.step(step)["interrupted"] for step in trace.steps()[-2:]):
        return ""
    outcome = next(each.outcome for each in map(attempt_of, trace.attempts()) if each.number == last.attempt)
    if outcome not in _FAILURES:
        return ""
    steps = f"{first.step}-{last.step}" if first.step < last.step else last.step
    return (
        f"{side} {_FAILURES[outcome]} after step {last.step}, and steptape check says more. The runs agree until then. "
        f"--steps {steps} asks about those steps alone."
    )


def _uninterrupted(side: str, trace: _native.Trace, steps: list[int], notes: list[str]) -> list[int]:
    """An exception ends a run, so only its last step is looked at."""
    if not trace.step(steps[-1])["interrupted"]:
        return steps
    if len(steps) == 1:
        raise NotRecorded(f"an exception cut step {steps[0]} of {side} short, so there is no step to compare")
    notes.append(f"An exception cut step {steps[-1]} of {side} short, so that step is left out.")
    return steps[:-1]


def _read(trace: _native.Trace, steps: list[int], *, has_limit: bool) -> list[Recipe]:
    recipes, size = [], 0
    for step in steps:
        recipes.append(read_recipe(trace, step))
        size += sum(recipes[-1].storage_sizes)
        if has_limit and size > _MOST_BYTES:
            break
    return recipes
