"""Writes the report of a comparison, as tools/present/comparison.h describes it."""

from collections.abc import Iterator
from typing import Any

from .._rerun.kernel_check import Outcome
from .constants import Differing
from .excuses import own_draws
from .faults import Faulty, faults_of
from .feeders import feeders_of, suspects_of
from .flow import Origin
from .harm import error_sources, harm_in
from .layers import Profile
from .measure import SAME, name_of
from .pairing import Pairing
from .profile_fields import profile_fields
from .side import Side
from .verdict import Verdict
from .words import counted, figure, listed, named

_ROUNDED_CONSTANT = 1e-6
_MOST_RESULTS = 100


def report_of(sides: tuple[Side, Side], pairing: Pairing, verdict: Verdict, profile: Profile) -> dict[str, Any]:
    pairs = pairing.pairs
    errors = [pair.error(sides[0].results, sides[1].results) for pair in pairs]
    gap, error = max((pair.gap for pair in pairs), default=None), max(errors, default=None)
    faults = [fault for side in sides for fault in faults_of(side)]
    harm = [] if faults else harm_in(sides, pairs)
    names = [side.name.lower() for side in sides]
    suspects = [suspects_of(side, window) for side, window in zip(sides, verdict.windows, strict=True)]
    for side, places, _ in reversed(faults):
        suspects[side.number][:0] = [{**vars(place), "arguments": ""} for place in places]
    headline, *details = _headline(sides, verdict, faults, gap or 0.0, error or 0.0)
    if harm and verdict.verdict == "equivalent":
        headline, details = f"Precision does harm: {harm[0].sentence}", [headline, *details]
    details += [f"Precision does harm: {each.sentence}" for each in harm if each.sentence not in headline]
    if verdict.first:
        details += _evidence(sides, verdict)
    details += [*(note for side in sides for note in _notes(side, verdict, pairing)), *pairing.notes]
    return {
        "verdict": "different" if faults else verdict.verdict,
        "message": headline,
        "details": details,
        "executed": True,
        "reason": None if faults else verdict.reason,
        "steps": {name: side.run.steps for name, side in zip(names, sides, strict=True)},
        "gap": gap,
        "error": error,
        "resolution": verdict.resolution,
        "results": [
            {"name": pair.name, "gap": pair.gap, "error": each} for pair, each in zip(pairs, errors, strict=True)
        ][:_MOST_RESULTS],
        "suspects": dict(zip(names, suspects, strict=True)),
        "fed_by": dict(zip(names, map(feeders_of, sides, verdict.windows), strict=True)),
        "constants": [_constant_fields(each) for each in verdict.constants],
        "harm": [
            {**vars(side.place_of(node)), "side": names[side.number], "message": text} for side, node, text in harm
        ],
        "error_sources": [] if verdict.verdict == "different" or faults else [*_error_sources(sides)],
        **profile_fields(sides[1], verdict, profile.rows()),
    }


def _headline(
    sides: tuple[Side, Side], verdict: Verdict, faults: list[Faulty], gap: float, error: float
) -> Iterator[str]:
    if faults:
        yield f"The runs are different. {faults[0].sentence}"
        yield from (fault.sentence for fault in faults[1:])
        if verdict.verdict == "equivalent":
            yield f"The ops themselves agree to {figure(gap)} in float64. The recorded results differ by {figure(error)}."
    elif verdict.verdict == "equivalent":
        yield (
            f"The runs are equivalent on these inputs. They agree to {figure(gap)} in float64, and differ by "
            f"{figure(error)} in their own dtypes."
        )
    elif verdict.verdict == "undecided":
        yield f"It is undecided whether the runs differ. {verdict.sentence}"
    if first := verdict.first:
        where = [
            named(side, window.suspects[0])
            for side, window in zip(sides, verdict.windows, strict=True)
            if window.suspects
        ]
        lead = "The runs are different. " if verdict.verdict == "different" and not faults else ""
        yield f"{lead}They differ by {figure(first.gap)} in float64, in {first.name}."
        yield f"They part at {' and '.join(where)}."


def _evidence(sides: tuple[Side, Side], verdict: Verdict) -> Iterator[str]:
    for pair in verdict.constants:
        have = [f"{side.name} has {each}" for side, each in zip(sides, pair, strict=True) if each]
        if len(have) == 1:
            yield f"Only {have[0]} there."
        else:
            is_rounded = pair.gap < _ROUNDED_CONSTANT
            yield f"{have[0]}, and {have[1]}." + " One is the other, rounded." * is_rounded
    own_inputs = [*_own_inputs(sides, verdict)]
    yield from own_inputs
    firsts = {window.suspects[0].label if window.suspects else None for window in verdict.windows}
    if len(firsts) == 1 and not (own_inputs or verdict.constants or verdict.reason):
        near = (
            (side, node)
            for side, window in zip(sides, verdict.windows, strict=True)
            for node in (*window.suspects[:1], *window.last)
        )
        weights = [
            named(side, side.flow[each])
            for side, node in near
            for each in sorted(node.parents)
            if side.flow[each].origin is Origin.WEIGHT and side.number
        ]
        yield (
            "Both run the same op there, so it gets other numbers, or the same ones in other places. Look at the views "
            f"and indices that feed it{', and at the layout of ' + listed(weights) if weights else ''}."
        )


def _own_inputs(sides: tuple[Side, Side], verdict: Verdict) -> Iterator[str]:
    for side, other, window in zip(sides, sides[::-1], verdict.windows, strict=True):
        first_inputs = side.flow.ancestors([node.index for node in window.suspects[:1]])
        if own := [node for node in side.unpaired() if node in window.selectors and node.index in first_inputs]:
            yield f"{other.name} does not have the numbers of {listed(named(side, node) for node in own)}."
        if draws := own_draws(side, other, window):
            yield f"{named(side, draws[0])} draws random numbers that {other.name} does not."


def _notes(side: Side, verdict: Verdict, pairing: Pairing) -> Iterator[str]:
    audit, run = side.audit, side.run
    if rounded := [(node, dtype) for node, dtype in audit.rounded if node.index in side.cone]:
        effect = max((pair.error_of(side.number, side.results) for pair in pairing.pairs), default=0.0)
        rounder = "AB"[1 - side.number]
        buffers = listed(node.name for node, _ in rounded if node.origin is Origin.BUFFER)
        yield (
            f"{counted(len({node.name for node, _ in rounded}), 'input')} of {side.name} {'was' if len(rounded) == 1 else 'were'} rounded to {name_of(rounded[0][1])}, "
            f"as {rounder} has them. That and {side.name}'s own rounding move its results by {figure(effect)}."
        ) + f" Among them are buffers, which may need their precision: {buffers}." * bool(buffers)
    if twins := [side.flow[index].name for index, each in audit.treatments.items() if each.twin and index in side.cone]:
        yield f"{side.name} computed {listed(twins)} in another way, which changes only the last bits, so both use B's."
    if verdict.verdict == "equivalent" and (verdict.resolution or 0) > SAME and (own := side.unpaired()):
        yield (
            f"Only {side.name} has {listed(node.name for node in own)}. The rounding in those hides a difference "
            f"below {figure(verdict.resolution or 0)}."
        )
    if verdict.reason != "decision" and (flips := [node for node in side.decisions.flips if node.index in side.cone]):
        yield f"Rounding flips a decision in {named(side, flips[0])}. In float64 each run makes its own."
    if other := sorted(audit.other_bits & side.cone):
        yield (
            f"This machine gives other bits than the run did, first in {named(side, side.flow[other[0]])}. The recorded "
            "results were checked by their summaries, and the errors in the runs' own dtypes are this machine's."
        )
    unverified = next((check.first_unverified for check in audit.kernels if check.counts[Outcome.UNVERIFIED]), "")
    if unverified and not any(check.wrong for check in audit.kernels):
        yield f"Not all of {side.name}'s compiled kernels could be checked. {unverified}"
    if len(run.steps) < len(run.offered):
        yield f"This covers the first {len(run.steps)} of {side.name}'s {len(run.offered)} rerunnable steps. --steps picks others."


def _constant_fields(pair: Differing) -> dict[str, Any]:
    name = next((each.name for each in reversed(pair) if each and each.name), "")
    return {"name": name, "a": pair.a and repr(pair.a.value), "b": pair.b and repr(pair.b.value)}


def _error_sources(sides: tuple[Side, Side]) -> Iterator[dict[str, Any]]:
    for side, node in error_sources(sides):
        figures = {"added": side.audit.added[node.index], "error": side.audit.error[node.index]}
        yield {**vars(side.place_of(node)), "side": side.name.lower(), "dtype": name_of(node.dtype), **figures}
