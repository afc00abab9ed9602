"""What a run is judged by, in one execution."""

from .observer import Observer
from .returned import Returned
from .run import Run
from .updates import Updates


class Results:
    def __init__(self, run: Run) -> None:
        self.returned, self.updates = Returned(), Updates(run.written_state(), trains=run.trains)

    @property
    def observers(self) -> list[Observer]:
        return [self.returned, self.updates]

    def nodes(self) -> set[int]:
        return self.updates.nodes().union(*(output.nodes for output in self.returned.outputs))
