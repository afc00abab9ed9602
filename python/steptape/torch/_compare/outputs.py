"""Pairs the outputs of two runs, which may differ in number, in shape and in how the rows are shared among calls."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch

from . import layouts
from .group import Arrangement, Group
from .measure import SAME, distance, norm
from .pair import Excuse, Pair
from .returned import Returned

# An output that is this small beside the largest should be zero. It is measured against a share of that one.
_NOISE, _SHARE_OF_THE_LARGEST = 1e-10, 0.1


class OutputPairs:
    def __init__(self, returned: tuple[Returned, Returned], steps: tuple[Sequence[int], Sequence[int]]) -> None:
        self.pairs: list[Pair] = []
        self.notes: list[str] = []
        self.doubts: list[Excuse] = []
        self._returned = returned
        ours, theirs = map(_in_steps, returned, steps)
        floats = (x for x in (*ours.wide, *theirs.wide) if x.is_floating_point())
        self._largest_size = max((norm(x) / math.sqrt(x.numel()) for x in floats), default=0.0)
        if ours.shapes == theirs.shapes:
            self._pair_in_order(ours, theirs)
        else:
            self._pair_by_width(ours, theirs)

    def _pair_by_width(self, ours: Group, theirs: Group) -> None:
        groups_a, groups_b = _by_width(ours), _by_width(theirs)
        shared = [(width, width) for width in groups_a if width in groups_b]
        for width_a, width_b in (*shared, *itertools.product(groups_a, groups_b)):
            if width_a in groups_a and width_b in groups_b and self._pair(groups_a[width_a], groups_b[width_b]):
                del groups_a[width_a], groups_b[width_b]
        left = [
            f"{side} returns {each.describe()}"
            for side, groups in (("A", groups_a), ("B", groups_b))
            for each in [*groups.values()][:1]
        ]
        is_no_extra = len(left) == 2 or (left and len(ours.places) == len(theirs.places))
        # A cache has another shape in a run that calls its model otherwise.
        if is_no_extra and not (self.pairs and layouts.have_other_inputs(self._returned)):
            self._doubt(f"The shapes of the outputs do not fit: {', and '.join(left)}.")
        for side, groups in (("A", groups_a), ("B", groups_b)):
            self.notes += [f"Only {side} returns {group.describe()}. It is not compared." for group in groups.values()]

    def _pair_in_order(self, ours: Group, theirs: Group) -> None:
        for number in range(len(ours.places)):
            x, y = (Group([group.places[number]], [group.outputs[number]]) for group in (ours, theirs))
            if best := self._best(x, y, layouts.in_place(x.outputs[0], y.outputs[0])):
                self._add(x, y, *best)

    def _pair(self, x: Group, y: Group) -> bool:
        if x.shapes == y.shapes:
            self._pair_in_order(x, y)
            return True
        best = self._best(x, y, layouts.in_other_shapes(x, y, self._returned))
        if best and best[1] > SAME and x.is_of_scalars and y.is_of_scalars and _calls(x) != _calls(y):
            self.notes.append(f"{y.name} is one number for each call, and the calls differ, so it is not compared.")
        elif best:
            self._add(x, y, *best)
        return best is not None

    def _best(self, x: Group, y: Group, ways: Iterator[Arrangement]) -> tuple[Arrangement, float] | None:
        best: tuple[Arrangement, float] | None = None
        for way in ways:
            ours, theirs = way.a(x.wide), way.b(y.wide)
            gap = distance(ours, theirs, self._least_norm(ours, theirs))
            if gap <= SAME and not way.doubt:
                return way, gap
            # Fewer numbers may agree a little better by chance. Rows that are looked up say which call is wrong.
            if (
                best is None
                or gap < best[1] / 2
                or (way.blamed != (None, None) and best[0].blamed == (None, None) and gap < 2 * best[1])
            ):
                best = way, gap
        return best

    def _least_norm(self, *values: torch.Tensor) -> float:
        largest = self._largest_size * math.sqrt(values[0].numel())
        is_noise = all(each.is_floating_point() and norm(each) < _NOISE * largest for each in values)
        return _SHARE_OF_THE_LARGEST * largest if is_noise else 0.0

    def _add(self, x: Group, y: Group, way: Arrangement, gap: float) -> None:
        blamed = [
            each.outputs if at is None else [each.outputs[at]] for each, at in zip((x, y), way.blamed, strict=True)
        ]
        nodes_a, nodes_b = ([node for output in outputs for node in output.nodes] for outputs in blamed)
        takes, least_norm = (x.take(way.a), y.take(way.b)), self._least_norm(way.a(x.wide), way.b(y.wide))
        self.pairs.append(Pair(f"output {y.name}", takes, (nodes_a, nodes_b), least_norm, gap))
        if way.doubt:
            self._doubt(way.doubt)
        elif way.note and gap <= SAME:
            self.notes.append(way.note)

    def _doubt(self, sentence: str) -> None:
        self.doubts.append(Excuse("other_outputs", sentence))


def _in_steps(returned: Returned, steps: Sequence[int]) -> Group:
    places = [place for place, output in enumerate(returned.outputs) if output.step in steps]
    return Group(places, [returned.outputs[place] for place in places])


def _by_width(group: Group) -> dict[tuple[bool, int], Group]:
    groups: dict[tuple[bool, int], Group] = defaultdict(lambda: Group([], []))
    for place, output in zip(group.places, group.outputs, strict=True):
        same = groups[output.wide.is_floating_point(), output.wide.shape[-1] if output.wide.dim() else 0]
        same.places.append(place)
        same.outputs.append(output)
    return dict(groups)


def _calls(group: Group) -> int:
    return sum(output.name == group.outputs[0].name for output in group.outputs)
