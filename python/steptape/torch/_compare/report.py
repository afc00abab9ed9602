"""Writes the report of a comparison, whose fields docs/compare.md lists."""

from typing import Any

from .constants import Differing
from .faults import faults_of
from .feeders import feeders_of, suspects_of
from .flow import Node
from .harm import error_sources, harm_in
from .layers import Profile
from .measure import name_of
from .pairing import Pairing
from .profile_fields import profile_fields
from .sentences import sentences_of
from .side import Side
from .verdict import Verdict

_MOST_RESULTS = 100


def report_of(sides: tuple[Side, Side], pairing: Pairing, verdict: Verdict, profile: Profile) -> dict[str, Any]:
    pairs = pairing.pairs
    errors = [pair.error(sides[0].results, sides[1].results) for pair in pairs]
    gap, error = max((pair.gap for pair in pairs), default=None), max(errors, default=None)
    faults = [fault for side in sides for fault in faults_of(side)]
    sources = [] if faults else error_sources(sides)
    harm = [] if faults else harm_in(sides, pairs, sources)
    names = [side.name.lower() for side in sides]
    suspects = [suspects_of(side, window) for side, window in zip(sides, verdict.windows, strict=True)]
    for side, places, _ in reversed(faults):
        suspects[side.number][:0] = [{**vars(place), "arguments": ""} for place in places]
    headline, *details = sentences_of(sides, pairing, verdict, faults, harm, error or 0.0)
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
        "error_sources": [] if verdict.verdict == "different" else [_source_fields(*each) for each in sources],
        **profile_fields(sides[1], verdict, profile.rows()),
    }


def _constant_fields(pair: Differing) -> dict[str, Any]:
    name = next((each.name for each in reversed(pair) if each and each.name), "")
    return {"name": name, "a": pair.a and repr(pair.a.value), "b": pair.b and repr(pair.b.value)}


def _source_fields(side: Side, node: Node) -> dict[str, Any]:
    figures = {"added": side.audit.added[node.index], "error": side.audit.error[node.index]}
    return {**vars(side.place_of(node)), "side": side.name.lower(), "dtype": name_of(node.dtype), **figures}
