"""Where a run's own dtypes do more than add noise, and which of its ops add most of that noise."""

from collections.abc import Iterator
from typing import NamedTuple

from .flow import Node, Origin
from .measure import epsilon_of, name_of
from .pair import Pair
from .side import Side
from .words import figure, named

_HARMFUL_ERROR = 0.1
_TIMES_EPSILON = 4
_MOST_SOURCES = 5


class Harmed(NamedTuple):
    side: Side
    node: Node
    sentence: str


def error_sources(sides: tuple[Side, Side]) -> list[tuple[Side, Node]]:
    """The ops that add most, each line once. A result that should be zero is all noise, and does not count."""
    ranked = [(side, side.flow[index]) for side in sides for index in side.cone if side.audit.added.get(index)]
    ranked.sort(key=lambda each: (-each[0].audit.added[each[1].index], each[0].number, each[1].index))
    sources: dict[tuple[str, str, str], tuple[Side, Node]] = {}
    for side, node in ranked:
        if node.index not in side.audit.of_zero:
            sources.setdefault((side.name, node.name, side.place_of(node).source), (side, node))
        if len(sources) == _MOST_SOURCES:
            break
    return [*sources.values()]


def harm_in(sides: tuple[Side, Side], pairs: list[Pair], sources: list[tuple[Side, Node]]) -> list[Harmed]:
    """`sources` is what `error_sources` gives."""
    errors = [max((pair.error_of(side.number, side.results) for pair in pairs), default=0.0) for side in sides]
    found = [harm for side, error in zip(sides, errors, strict=True) for harm in _specific(side, error)]
    for side, node in sources if not found else ():
        if errors[side.number] > _HARMFUL_ERROR and not side.audit.rounded:
            sentence = (
                f"In its own dtypes, {side.name} is {figure(errors[side.number])} from its own result in float64."
            )
            return [Harmed(side, node, f"{sentence} Most of that comes from {named(side, node)}.")]
    return found


def _specific(side: Side, error: float) -> Iterator[Harmed]:
    kinds = set()
    for node, what, is_overflow, may_be_mask in side.audit.harm:
        least = _HARMFUL_ERROR if may_be_mask else _TIMES_EPSILON * epsilon_of(node.dtype) * is_overflow
        if node.index in side.cone and error > least and is_overflow not in kinds:
            kinds.add(is_overflow)
            yield Harmed(side, node, f"{named(side, node)} {what}.")
    lost, updates = (sum(each) for each in zip((0, 0), *side.results.updates.not_updated.values(), strict=True))
    if lost > updates / 2:
        name = max(side.results.updates.not_updated, key=lambda name: side.results.updates.not_updated[name][0])
        node = next(node for node in side.flow.nodes if node.origin is Origin.WEIGHT and node.name == name)
        sentence = f"{side.name}'s updates are too small for {name_of(node.dtype)}, "
        sentence += f"and {lost / updates:.0%} of its weights never move."
        yield Harmed(side, node, sentence)
