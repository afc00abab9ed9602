"""Lists the results that two runs share, in the order in which they arise."""

import math
from functools import partial

import torch

from .flow import Origin
from .measure import SAME, distance
from .outputs import OutputPairs
from .pair import Excuse, Pair
from .results import Results
from .side import Side
from .updates import BUCKETS, Sketch
from .words import listed


class Pairing:
    def __init__(self, sides: tuple[Side, Side]) -> None:
        self.pairs: list[Pair] = []
        self.notes: list[str] = []
        self.doubts: list[Excuse] = []  # Each keeps pairs that agree from making the runs equivalent.
        self._sides = sides
        a, b = (side.run for side in sides)
        if a.trains and b.trains:
            for steps in zip(a.steps, b.steps, strict=True):
                self._add_outputs([steps[0]], [steps[1]])
                if self._sees_all_gradients(steps):
                    self._add_sketches("gradients", steps)
                for what in ("weights", "statistics", "buffers"):
                    self._add_sketches(what, steps)
        elif a.trains or b.trains:
            self._add_outputs(a.steps, b.steps)
            self.notes.append(f"Only {'A' if a.trains else 'B'} computes gradients, so only outputs are compared.")
            self._doubt_idle_backward(sides[a.trains])
        else:
            self._add_outputs(a.steps, b.steps)
            for what in ("weights", "statistics"):
                self._add_sketches(what, (a.steps[-1], b.steps[-1]))
        self._doubt_empty_outputs()
        self.notes = [*dict.fromkeys(self.notes)]

    def _add_outputs(self, steps_a: list[int], steps_b: list[int]) -> None:
        found = OutputPairs((self._sides[0].results.returned, self._sides[1].results.returned), (steps_a, steps_b))
        self.pairs += found.pairs
        self.notes += found.notes
        self.doubts += found.doubts

    def _add_sketches(self, what: str, steps: tuple[int, int]) -> None:
        each_side = [(side, side.results.updates, step) for side, step in zip(self._sides, steps, strict=True)]
        found = [updates.sketch(what, step) for _, updates, step in each_side]
        if not (all(found) if what == "buffers" else any(found)):
            return
        a, b = (sketch or Sketch() for sketch in found)
        sums, squares = torch.maximum(a.wide.norm(dim=1), b.wide.norm(dim=1)).nan_to_num(0.0, 0.0).tolist()
        weights = torch.tensor([[1.0], [sums / squares if squares else 0.0]], dtype=torch.float64).expand(2, BUCKETS)
        least_norm = math.sqrt(max(a.squares, b.squares))
        gap = distance(a.wide * weights, b.wide * weights, least_norm)
        if gap > SAME:
            ours, theirs = (updates.counts(what, step, side.cone) for side, updates, step in each_side)
            if not torch.equal(ours, theirs):
                weights = weights * (ours == theirs)
                gap = distance(a.wide * weights, b.wide * weights, least_norm)
                self._doubt_own_state(what, steps)
        takes = [partial(_take, what, step, weights) for step in steps]
        name = f"the {what} {'of' if what == 'gradients' else 'after'} step {steps[1]}".replace("statistics", "buffers")
        self.pairs.append(Pair(name, (takes[0], takes[1]), (a.nodes, b.nodes), least_norm, gap))

    def _doubt_own_state(self, what: str, steps: tuple[int, int]) -> None:
        if what in ("gradients", "weights"):
            own = [
                (side, node.name) for side in self._sides for node in side.unpaired() if node.origin is Origin.WEIGHT
            ]
            sentence = "One run trains weights that the other lacks or has tied"
        else:
            pairs = zip(self._sides, steps, strict=True)
            own = [(side, name) for side, step in pairs for name in side.results.updates.names(what, step)]
            sentence = "The runs do not update the same buffers"
        names = listed(f"{side.name}'s {name}" for side, name in own)
        self.doubts.append(Excuse("other_weights", f"{sentence}{': ' + names if names else ''}. All else agrees."))

    def _sees_all_gradients(self, steps: tuple[int, int]) -> bool:
        for side, step in zip(self._sides, steps, strict=True):
            seen = side.results.updates.names("gradients", step)
            if names := listed(sorted(side.run.weights_with_gradients(step).difference(seen))):
                sentence = f"{side.name}'s gradients of {names} cannot be read, as sparse and sharded ones cannot."
                self.doubts.append(Excuse("not_executed", sentence))
                return False
        return True

    def _doubt_idle_backward(self, side: Side) -> None:
        """`side` gave no weight a gradient. It may return its gradients instead."""
        nodes = (side.flow[index] for index in side.cone)
        returns_some = any(node.recorded and side.place_of(node).phase == "backward" for node in nodes)
        if not returns_some and any(op.phase == "backward" for op in side.run.ops_of(side.run.steps[0])):
            sentence = f"{side.name} runs a backward pass too, but none of its weights gets a gradient."
            self.doubts.append(Excuse("other_weights", sentence))

    def _doubt_empty_outputs(self) -> None:
        for side, other in (self._sides, self._sides[::-1]):
            full = {output.name for output in other.results.returned.outputs}
            own = {output.name for output in side.results.returned.outputs}
            if names := listed(sorted(side.run.empty_outputs() & full - own)):
                self.doubts.append(
                    Excuse("other_outputs", f"{names} is empty in {side.name}, and not in {other.name}.")
                )


def _take(what: str, step: int, weights: torch.Tensor, results: Results, in_float64: bool) -> torch.Tensor:
    sketch = results.updates.sketch(what, step) or Sketch()
    return (sketch.wide if in_float64 else sketch.native) * weights
