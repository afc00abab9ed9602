"""Walks back from the first result that differs, to the ops where two runs part."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .flow import INPUTS, Flow, Node, Origin
from .layers import Row
from .numbers import Numbers
from .pair import Pair
from .side import Side

_WITNESS = 8  # The numbers that a match needs in order to clear the ops before it.
_MOST_SUSPECTS = 16
_MOST_FEEDERS = 64
_COPIES = frozenset({"_to_copy", "clone", "copy_"})


@dataclass
class Window:
    """Where one run leaves the other."""

    suspects: list[Node] = field(default_factory=list)  # In the order in which they ran.
    selectors: list[Node] = field(default_factory=list)  # The inputs, copies, masks and indices that fed them,
    last: list[Node] = field(default_factory=list)  # and behind those, the last results that both runs have.
    share_found: float = 0.0  # Of the numbers of all ops like the first suspect, those that the other run has.


def by_numbers(sides: tuple[Side, Side], pair: Pair) -> tuple[Window, Window]:
    """Where the runs agree to the last bits of float64 up to the fault."""
    numbers = [Numbers(side.sampler, len(side.flow.nodes)) for side in sides]
    numbers[0].look_up(numbers[1])
    numbers[1].look_up(numbers[0])
    matched = [each.matched() for each in numbers]
    # A padded or uncached run has numbers that the other never computes, so the run that is more contained leads.
    shares = [len(found) / max((each.born > 0).sum(), 1) for found, each in zip(matched, numbers, strict=True)]
    lead = int(shares[1] > shares[0])
    windows, partners = {}, set[int]()
    for number in (lead, 1 - lead):
        side, born = sides[number], numbers[number].born
        cone = side.flow.ancestors(pair.nodes[number])
        witnesses = {index for index in (matched[number] | partners) & cone if born[index] >= _WITNESS}
        open_nodes = cone - _cleared(side.flow, witnesses) - matched[number] - partners
        after_partners = {index for index in open_nodes & side.flow.descendants(partners) if born[index]}
        if after_partners and any(numbers[number].found[index] for index in open_nodes - after_partners):
            open_nodes = after_partners
        window = windows[number] = _window(
            side.flow, open_nodes, pair.nodes[number], set(np.flatnonzero(born).tolist()).__contains__
        )
        window.share_found = _share_found(side, numbers[number], window)
        partners = numbers[number].partners_of({node.index for node in window.last})
    return windows[0], windows[1]


def by_closeness(sides: tuple[Side, Side], pair: Pair, rows: list[Row], bound: float) -> tuple[Window, Window] | None:
    """Where an input that only one run has puts rounding noise on every number. `rows` pairs the results of ops."""
    windows = []
    for side in sides:
        agreed = {node for row in rows if row.float64_error <= bound for node in (row.a, row.b)[side.number].nodes}
        open_nodes = side.flow.ancestors(pair.nodes[side.number]) - _cleared(side.flow, agreed)
        if not open_nodes:  # Too few rows are wrong to move a median.
            return None

        def computes(index: int, flow: Flow = side.flow, agreed: set[int] = agreed) -> bool:
            node = flow[index]
            is_arithmetic = node.origin is Origin.OP and node.parents and node.label not in _COPIES
            return index in agreed or bool(node.is_float and (is_arithmetic or node.origin is Origin.UNEXECUTED))

        windows.append(_window(side.flow, open_nodes, pair.nodes[side.number], computes))
    return windows[0], windows[1]


def _cleared(flow: Flow, matches: set[int]) -> set[int]:
    """An op's other results, such as what a norm saves for its backward pass, are as right as the one that matched."""
    cleared = flow.ancestors(matches)
    return cleared | {sibling for index in cleared for sibling in flow[index].siblings}


def _window(flow: Flow, open_nodes: set[int], bad: list[int], has_numbers: Callable[[int], bool]) -> Window:
    window = Window()
    for node in (flow[index] for index in sorted(open_nodes) if has_numbers(index)):
        window.suspects.append(node)
        if len(window.suspects) == _MOST_SUSPECTS or any(flow[each].origin is Origin.WEIGHT for each in node.parents):
            break
    # Otherwise every number is right, and only their places or their choice are not.
    window.suspects = window.suspects or [flow[index] for index in sorted(bad)[:_MOST_SUSPECTS]]
    seen = {node.index for node in window.suspects}
    for suspect in window.suspects:
        level = [suspect]
        while level and len(window.selectors) < _MOST_FEEDERS:
            parents = sorted(set().union(*(node.parents for node in level)) - seen, reverse=True)
            seen.update(parents)
            window.last += [flow[index] for index in parents if has_numbers(index) and flow[index].origin not in INPUTS]
            level = [flow[index] for index in parents if flow[index] not in window.last]
            window.selectors += level
    return window


def _share_found(side: Side, numbers: Numbers, window: Window) -> float:
    if not window.suspects or (first := window.suspects[0]).recorded is None:
        return 0.0
    place = side.place_of(first)
    alike = (
        node
        for node in side.flow.nodes
        if (node.name, node.step) == (first.name, first.step) and numbers.born[node.index]
    )
    same = [
        node.index
        for node in alike
        if ((other := side.place_of(node)).source, other.scope) == (place.source, place.scope)
    ]
    return float(numbers.found[same].sum() / max(numbers.born[same].sum(), 1))
