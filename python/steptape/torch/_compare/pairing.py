"""Lists the results that two runs share, in the order in which they arise."""

from .outputs import OutputPairs
from .pair import Excuse, Pair
from .side import Side
from .state import StatePairs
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
                self._add(StatePairs(sides, steps))
        elif a.trains or b.trains:
            self._add_outputs(a.steps, b.steps)
            self.notes.append(f"Only {'A' if a.trains else 'B'} computes gradients, so only outputs are compared.")
            self._doubt_lack_of_gradients(sides[b.trains], sides[a.trains])
        else:
            self._add_outputs(a.steps, b.steps)
            self._add(StatePairs(sides, (a.steps[-1], b.steps[-1])))
        self._doubt_empty_outputs()
        if self.pairs:
            self.doubts += [Excuse("ended_early", run.failure) for run in (a, b) if run.failure]
        self.notes = [*dict.fromkeys(self.notes)]

    def _add_outputs(self, steps_a: list[int], steps_b: list[int]) -> None:
        self._add(OutputPairs((self._sides[0].results.returned, self._sides[1].results.returned), (steps_a, steps_b)))

    def _add(self, found: OutputPairs | StatePairs) -> None:
        self.pairs += found.pairs
        self.notes += found.notes
        self.doubts += found.doubts

    def _doubt_lack_of_gradients(self, trainer: Side, other: Side) -> None:
        """`other` gave no weight a gradient. That is right if the gradients are among what the runs return."""
        if not (_returns_gradients(trainer) or _returns_gradients(other)):
            has_backward = any(op.phase == "backward" for op in other.run.ops_of(other.run.steps[0]))
            lack = "runs a backward pass too, but none of its weights gets one" if has_backward else "does not"
            sentence = f"The outputs agree, but {trainer.name} computes gradients, and {other.name} {lack}."
            self.doubts.append(Excuse("other_weights", sentence))

    def _doubt_empty_outputs(self) -> None:
        for side, other in (self._sides, self._sides[::-1]):
            full = {output.name for output in other.results.returned.outputs}
            own = {output.name for output in side.results.returned.outputs}
            if names := listed(sorted(side.run.empty_outputs() & full - own)):
                self.doubts.append(
                    Excuse("other_outputs", f"{names} is empty in {side.name}, and not in {other.name}.")
                )


def _returns_gradients(side: Side) -> bool:
    nodes = (side.flow[index] for index in side.cone_of_outputs)
    return any(node.recorded and side.place_of(node).phase == "backward" for node in nodes)
