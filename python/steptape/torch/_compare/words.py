"""Phrases that several of the report's sentences share."""

import math
import os
from collections.abc import Iterable

from ..._records import Place
from .flow import INPUTS, Node
from .side import Side

_MOST_NAMES = 3


def figure(distance: float) -> str:
    return "infinity" if math.isinf(distance) else f"{distance:.1e}" if distance else "0"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listed(names: Iterable[str]) -> str:
    unique = [*dict.fromkeys(names)]
    rest = len(unique) - _MOST_NAMES
    return ", ".join(unique[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def at(place: Place) -> str:
    """Like "aten::add in fc at model.py:9"."""
    where = f" in {place.scope}" if place.scope else ""
    phase = f" of the {place.phase} pass" if place.phase == "backward" else ""
    return f"{place.op_type or place.tensor}{where}{phase}" + (
        f" at {os.path.basename(place.source)}" if place.source else ""
    )


def named(side: Side, node: Node) -> str:
    """Like "B's weight fc.bias", or "B's aten::add in fc at model.py:9"."""
    if node.origin not in INPUTS:
        return f"{side.name}'s {at(side.place_of(node))}"
    source = os.path.basename(side.place_of(node).source)
    return f"{side.name}'s {node.origin.value} {node.name}" + (f" (read at {source})" if source else "")
