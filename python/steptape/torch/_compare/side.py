"""One run once it has been executed in float64, with all that the observers saw."""

from collections.abc import Sequence
from functools import cached_property

from ..._records import Place
from .audit import Audit
from .decisions import Decisions
from .flow import INPUTS, Flow, Node, Origin
from .inputs import Inputs
from .jitter import is_folded_constant, is_rounded_draw
from .numbers import Sampler
from .observer import Observer
from .results import Results
from .run import Run
from .shadow import Shadow


class Side:
    def __init__(self, number: int, run: Run, inputs: Inputs, rate: int, profile: Observer) -> None:
        self.number, self.name = number, "AB"[number]
        self.run = run
        self.flow = Flow()
        self.audit, self.decisions = Audit(self.flow), Decisions(self.flow)
        self.results, self.sampler = Results(run), Sampler(rate)
        self._inputs = inputs
        observers = [self.audit, self.decisions, *self.results.observers, self.sampler, profile]
        run.execute([Shadow(run.recipes, inputs, self.flow, observers)])
        self.results.finish(self.flow)

    def execute_again(self, observers: Sequence[Observer]) -> None:
        """Its nodes get the same numbers."""
        self.run.execute([Shadow(self.run.recipes, self._inputs, Flow(), observers)])

    def results_with(self, jitter: Observer) -> Results:
        results = Results(self.run)
        self.execute_again([jitter, *results.observers])
        results.finish(self.flow)
        return results

    @cached_property
    def cone(self) -> set[int]:
        """The nodes that its results depend on."""
        return self.flow.ancestors(self.results.nodes())

    @cached_property
    def cone_of_outputs(self) -> set[int]:
        return self.flow.ancestors(node for output in self.results.returned.outputs for node in output.nodes)

    @cached_property
    def unexecuted(self) -> list[Node]:
        return [node for node in self.flow.nodes if node.origin is Origin.UNEXECUTED and node.index in self.cone]

    def unpaired(self) -> list[Node]:
        """What its results depend on, and the other run lacks in these bits: inputs, constants and 16-bit draws."""
        return [
            node
            for node in map(self.flow.__getitem__, sorted(self.cone))
            if (node.origin in INPUTS and node.numel > 1 and not self.audit.treatments[node.index].is_paired)
            or (node.origin is Origin.RANDOM and is_rounded_draw(node))
            or is_folded_constant(node)
        ]

    def place_of(self, node: Node) -> Place:
        return self.run.place_of(node)
