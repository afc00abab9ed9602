"""Lists the results that two runs share, in the order in which they arise."""

import math
from functools import partial

import torch

from .flow import Origin
from .measure import SAME, distance
from .outputs import OutputPairs
from .pair import Pair
from .results import BUCKETS, Results, Sketch
from .run import Run


class Pairing:
    def __init__(self, runs: tuple[Run, Run], results: tuple[Results, Results]) -> None:
        self.pairs: list[Pair] = []
        self.notes: list[str] = []
        self.partly: list[str] = []  # The results that agree only where both runs have the same weights.
        self._results = results
        a, b = runs
        if a.trains and b.trains:
            for steps in zip(a.steps, b.steps, strict=True):
                self._add_outputs([steps[0]], [steps[1]])
                for what in ("gradients", "weights", "buffers"):
                    self._add_sketches(what, steps)
        else:
            self._add_outputs(a.steps, b.steps)
        if a.trains != b.trains:
            self.notes.append(f"Only {'A' if a.trains else 'B'} computes gradients, so only outputs are compared.")
        self.notes = [*dict.fromkeys(self.notes)]

    def _add_outputs(self, steps_a: list[int], steps_b: list[int]) -> None:
        found = OutputPairs(*self._results, steps_a, steps_b)
        self.pairs += found.pairs
        self.notes += found.notes

    def _add_sketches(self, what: str, steps: tuple[int, int]) -> None:
        found = [results.sketch(what, step) for results, step in zip(self._results, steps, strict=True)]
        if not (all(found) if what == "buffers" else any(found)):
            return
        a, b = (sketch or Sketch() for sketch in found)
        sums, squares = torch.maximum(a.wide.norm(dim=1), b.wide.norm(dim=1)).nan_to_num(0.0, 0.0).tolist()
        weights = torch.tensor([[1.0], [sums / squares if squares else 0.0]], dtype=torch.float64).expand(2, BUCKETS)
        least_norm = math.sqrt(max(a.squares, b.squares))
        gap = distance(a.wide * weights, b.wide * weights, least_norm)
        counts = [each.counts[Origin.BUFFER if what == "buffers" else Origin.WEIGHT] for each in self._results]
        if gap > SAME and not torch.equal(*counts):
            weights = weights * (counts[0] == counts[1])
            gap = distance(a.wide * weights, b.wide * weights, least_norm)
            self.partly.append(what)
        takes = [partial(_take, what, step, weights) for step in steps]
        name = f"the {what} of step {steps[1]}" if what == "gradients" else f"the {what} after step {steps[1]}"
        self.pairs.append(Pair(name, steps[1], (takes[0], takes[1]), (a.nodes, b.nodes), least_norm, gap))


def _take(what: str, step: int, weights: torch.Tensor, results: Results, in_float64: bool) -> torch.Tensor:
    sketch = results.sketch(what, step) or Sketch()
    return (sketch.wide if in_float64 else sketch.native) * weights
