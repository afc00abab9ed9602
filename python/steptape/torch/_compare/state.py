"""Pairs the gradients of two runs, and what they leave in their weights and buffers."""

import math
from functools import partial

import torch

from .flow import Origin
from .measure import SAME, distance
from .pair import Excuse, Pair
from .results import Results
from .side import Side
from .sketches import BUCKETS, What
from .words import listed, named

_NAMES: dict[What, str] = {
    "gradients": "the gradients of",
    "weights": "the weights after",
    "statistics": "the buffers after",
    "buffers": "the buffers after",
    "averages": "the averages of the weights after",
}


class StatePairs:
    """For one step of each run."""

    def __init__(self, sides: tuple[Side, Side], steps: tuple[int, int]) -> None:
        self.pairs: list[Pair] = []
        self.notes: list[str] = []
        self.doubts: list[Excuse] = []
        self._each = [*zip(sides, steps, strict=True)]
        if all(side.run.trains for side in sides) and self._sees_all_gradients():
            self._add("gradients")
        self._add("weights")
        self._add("statistics")
        if self._have_more_than_caches():
            self._add("buffers")
        if self._follows_averages():
            self._add("averages")

    def _add(self, what: What) -> None:
        if not any(side.results.sketches.parts(what, step) for side, step in self._each):
            return
        a, b = (side.results.sketches.total(what, step) for side, step in self._each)
        sums, squares = torch.maximum(a.wide.norm(dim=1), b.wide.norm(dim=1)).nan_to_num(0.0, 0.0).tolist()
        weights = torch.tensor([[1.0], [sums / squares if squares else 0.0]], dtype=torch.float64).expand(2, BUCKETS)
        least_norm = math.sqrt(max(a.squares, b.squares))
        gap = distance(a.wide * weights, b.wide * weights, least_norm)
        if gap > SAME:
            ours, theirs = (side.results.sketches.counts(what, step, side.cone) for side, step in self._each)
            if not torch.equal(ours, theirs):
                weights = weights * (ours == theirs)
                gap = distance(a.wide * weights, b.wide * weights, least_norm)
                self._doubt_own_state(what)
        take_a, take_b = (partial(_take, what, step, weights) for _, step in self._each)
        name = f"{_NAMES[what]} step {self._each[1][1]}"
        self.pairs.append(Pair(name, (take_a, take_b), (a.nodes, b.nodes), least_norm, gap))

    def _have_more_than_caches(self) -> bool:
        """A cache shows in the outputs that read it. An unread one begins empty, and the other run lacks it."""
        parts = [(side, side.results.sketches.parts("buffers", step)) for side, step in self._each]
        unread = [
            (side, name)
            for side, sketches in parts
            for name, sketch in sketches.items()
            if max(sketch.nodes) not in side.cone_of_outputs
        ]
        if all(each for _, each in parts) or any(side.results.sketches.starts[n].buckets.any() for side, n in unread):
            return bool(unread)
        if unread:
            names = listed(name for _, name in unread)
            self.notes.append(f"Only {unread[0][0].name} fills {names}, so that is not compared.")
        return False

    def _follows_averages(self) -> bool:
        """Between steps, a trace has only the ops that read a weight. It lacks the `mul_` of `mul_(d).add_(weight)`."""
        parts = [(side, side.results.sketches.parts("averages", step)) for side, step in self._each]
        are_paired = all(
            side.audit.treatments[side.results.sketches.starts[name].node.index].is_paired
            for side, sketches in parts
            for name in sketches
        )
        if are_paired and all(sketches for _, sketches in parts):
            return True
        if any(sketches for _, sketches in parts):
            self._doubt_own_state("averages")
        return False

    def _doubt_own_state(self, what: What) -> None:
        parts = [(side, side.results.sketches.parts(what, step)) for side, step in self._each]
        if what in ("gradients", "weights"):
            sentence = "One run trains weights that the other lacks or has tied"
            own = [f"{s.name}'s {node.name}" for s, _ in parts for node in s.unpaired() if node.origin is Origin.WEIGHT]
        elif what == "averages":
            sentence = "The runs keep other averages of their weights, or update them with ops that no step records"
            own = [named(side, side.flow[each.nodes[0]]) for side, found in parts for each in [*found.values()][:1]]
        else:
            sentence = "The runs do not update the same buffers"
            own = [f"{side.name}'s {name}" for side, found in parts for name in found]
        names = listed(own)
        self.doubts.append(Excuse("other_weights", f"{sentence}{': ' + names if names else ''}. All else agrees."))

    def _sees_all_gradients(self) -> bool:
        for side, step in self._each:
            seen = side.results.sketches.parts("gradients", step)
            if names := listed(sorted(side.run.weights_with_gradients(step).difference(seen))):
                sentence = f"{side.name}'s gradients of {names} cannot be read, as sparse and sharded ones cannot."
                self.doubts.append(Excuse("not_executed", sentence))
                return False
        return True


def _take(what: What, step: int, weights: torch.Tensor, results: Results, in_float64: bool) -> torch.Tensor:
    sketch = results.sketches.total(what, step)
    return (sketch.wide if in_float64 else sketch.native) * weights
