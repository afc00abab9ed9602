"""Walks back from the first result that differs, to the ops where two runs part."""

from dataclasses import dataclass, field

import numpy as np

from .flow import Flow, Node
from .numbers import Numbers
from .pair import Pair
from .side import Side

_WITNESS = 8  # The numbers that a match needs in order to clear the ops before it.
_SOME = 0.1
_MOST_SUSPECTS = 48
_MOST_FEEDERS = 64


@dataclass
class Window:
    """Where one run leaves the other."""

    suspects: list[Node] = field(default_factory=list)  # In the order in which they ran.
    selectors: list[Node] = field(default_factory=list)  # The inputs, copies, masks and indices that fed them,
    last: list[Node] = field(default_factory=list)  # and behind those, the last results that both runs have.
    has_right_numbers: bool = False  # The suspects are the result's own ops. Only the choice among numbers is wrong.
    share_found: float = 0.0  # Of the numbers of all ops like the first suspect, those that the other run has.


def locate(sides: tuple[Side, Side], pair: Pair, close: tuple[set[int], set[int]]) -> tuple[Window, Window]:
    """`close` has the nodes that agree within the noise of inputs that only one run has, so not number by number."""
    numbers = [Numbers(side.sampler, len(side.flow.nodes)) for side in sides]
    numbers[0].look_up(numbers[1])
    numbers[1].look_up(numbers[0])
    matched = [each.matched() | near for each, near in zip(numbers, close, strict=True)]
    # A padded or uncached run has numbers that the other never computes, so the run that is more contained leads.
    shares = [len(found) / max((each.born > 0).sum(), 1) for found, each in zip(matched, numbers, strict=True)]
    lead = int(shares[1] > shares[0])
    windows, partners = {}, set[int]()
    for number in (lead, 1 - lead):
        side, born = sides[number], numbers[number].born
        with_numbers = {*np.flatnonzero(born).tolist(), *(node.index for node in side.unexecuted)}
        cone = side.flow.ancestors(pair.nodes[number])
        agreed = (matched[number] | partners) & cone
        # A norm's mean is right whatever its epsilon, so only an op's first result vouches for the op.
        firsts = (index for index in agreed if index not in side.flow[index].siblings[1:])
        witnesses = {index for index in firsts if born[index] >= _WITNESS or index in close[number]}
        wrong_gradients = {index for index in side.results.updates.gradient_nodes - agreed if born[index]}
        open_nodes = (cone - _cleared(side, witnesses, wrong_gradients) - agreed - side.audit.of_zero) & with_numbers
        if partners:  # What is partly found, and does not follow the other run's last match, has rows of its own.
            apart = open_nodes - side.flow.descendants(partners)
            open_nodes -= {index for index in apart if numbers[number].found[index] > _SOME * born[index]}
        window = windows[number] = _window(side.flow, open_nodes, pair.nodes[number], with_numbers)
        window.share_found = _share_found(side, numbers[number], window)
        partners = numbers[number].partners_of({node.index for node in window.last})
    return windows[0], windows[1]


def _cleared(side: Side, witnesses: set[int], wrong_gradients: set[int]) -> set[int]:
    """All ops before a match, with their other results, such as what a norm saves for its backward pass.

    An update clears no gradient, because Adam's first one keeps little more than its sign.
    """
    cleared, waiting = set(witnesses), [*witnesses]
    while waiting:
        node = side.flow[waiting.pop()]
        fresh = node.parents - cleared
        fresh -= set() if node.index in side.results.updates.gradient_nodes else wrong_gradients
        cleared |= fresh
        waiting += fresh
    return cleared | {sibling for index in cleared for sibling in side.flow[index].siblings}


def _window(flow: Flow, open_nodes: set[int], bad: list[int], with_numbers: set[int]) -> Window:
    window = Window(has_right_numbers=not open_nodes)
    for node in (flow[index] for index in sorted(open_nodes or bad)[:_MOST_SUSPECTS]):
        window.suspects.append(node)
        # All after the next layer is only its consequence. An optimizer's op writes to the weight, and is no layer.
        if not node.holds_weight and any(flow[each].holds_weight for each in node.parents):
            break
    seen = {node.index for node in window.suspects}
    for suspect in window.suspects:
        level = [suspect]
        while level and len(window.selectors) < _MOST_FEEDERS:
            parents = sorted(set().union(*(node.parents for node in level)) - seen, reverse=True)
            seen.update(parents)
            window.last += [flow[index] for index in parents if index in with_numbers]
            level = [flow[index] for index in parents if index not in with_numbers]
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
