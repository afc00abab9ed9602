"""What a run is judged by, in one execution."""

from .averages import Averages
from .flow import Flow
from .observer import Observer
from .returned import Returned
from .run import Run
from .sketches import Sketches
from .updates import Updates


class Results:
    def __init__(self, run: Run) -> None:
        self.sketches = Sketches()
        self.returned, self.updates, self._averages = Returned(), Updates(run, self.sketches), Averages()

    @property
    def observers(self) -> list[Observer]:
        return [self.returned, self.updates, self._averages]

    def finish(self, flow: Flow) -> None:
        """Call it after the execution."""
        self._averages.add_to(self.sketches, flow, flow.ancestors(self.nodes()))

    def nodes(self) -> set[int]:
        return self.sketches.nodes().union(*(output.nodes for output in self.returned.outputs))
