"""The places of a run's suspects, and of what selected their inputs."""

from collections.abc import Iterator
from typing import Any

from ..._records import Op, Place
from .constants import describe
from .flow import INPUTS, Node, Origin
from .side import Side
from .suspects import Window

_MOST_SUSPECTS, _MOST_LINES = 16, 20


def suspects_of(side: Side, window: Window) -> list[dict[str, Any]]:
    """The first op of each line comes first, and then the rest. An op with several results comes once."""
    ops: dict[tuple[int | str, str], tuple[Node, Place]] = {}
    for node in window.suspects:
        place = side.place_of(node)
        op = node.siblings.start if node.siblings else place.tensor.rpartition(":")[0] or node.index
        ops.setdefault((op, node.name), (node, place))
    firsts: list[dict[str, Any]] = []
    rest: list[dict[str, Any]] = []
    lines = set()
    for node, place in ops.values():
        line = place.source, place.scope
        (rest if line in lines else firsts).append(_fields(place, _arguments(node)))
        lines.add(line)
    return [*firsts, *rest][:_MOST_SUSPECTS]


def feeders_of(side: Side, window: Window) -> list[dict[str, Any]]:
    """Each line once, the nearest to the suspects first. A view is no node of the flow, so it comes from the trace."""
    found: dict[tuple[str, str], dict[str, Any]] = {}
    read_weights = (side.flow[index] for node in window.last for index in sorted(node.parents))
    last = [*window.last, *(node for node in read_weights if node.origin is Origin.WEIGHT)]
    for place, arguments in _views_of(side, window.suspects[0]) if window.has_right_numbers and window.suspects else ():
        found.setdefault((place.source, ""), _fields(place, arguments))
    for node in (*window.suspects, *window.selectors, *last):
        own = [] if node in window.suspects else [(side.place_of(node), _arguments(node))]
        for place, arguments in (*own, *(_views_read_by(side, node) if node not in last else ())):
            found.setdefault(
                (place.source, place.tensor if node in last or not place.source else ""), _fields(place, arguments)
            )
    return [*found.values()][:_MOST_LINES]


def _arguments(node: Node) -> str:
    return node.note if node.origin in INPUTS else describe(node)


def _fields(place: Place, arguments: str) -> dict[str, Any]:
    return {**vars(place), "arguments": arguments}


def _views_read_by(side: Side, node: Node) -> Iterator[tuple[Place, str]]:
    """Of each tensor that it reads, the views that were taken since that was made."""
    if node.recorded is None or node.origin in INPUTS:
        return
    place, ops = side.place_of(node), side.run.ops_of(node.step)
    name = place.tensor.rpartition(":")[0] if len(node.siblings) > 1 else place.tensor
    position = next((n for n, op in enumerate(ops) if op.name in (name, place.tensor) and op.call == place.call), 0)
    wanted = set(ops[position].inputs)
    for op in reversed(ops[:position]):
        wanted -= {each for each in wanted if op.outputs and op.name in (each, each.rpartition(":")[0])}
        if not wanted:
            return
        if "view" in op.meaning.effects and "detach" not in op.meaning.effects and not wanted.isdisjoint(op.inputs):
            yield _place_of(op, place), op.arguments


def _views_of(side: Side, node: Node) -> Iterator[tuple[Place, str]]:
    place = side.place_of(node)
    views = (op for op in side.run.ops_of(node.step) if "view" in op.meaning.effects and place.tensor in op.inputs)
    return ((_place_of(op, place), op.arguments) for op in views)


def _place_of(op: Op, near: Place) -> Place:
    sources = op.source, op.source_text, op.user_source, op.user_source_text
    return Place(
        near.step, near.attempt, near.rank, op.name, op.call, op.op_type, op.scope, op.phase, *sources, op.graph
    )
