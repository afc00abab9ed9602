"""Keeps a long rollout or evaluation small. Its later calls are recorded, and then dropped unless they have news."""

from ..._kinds import Summarizer
from .._capture.sink import Sink
from .._model.names import ModelNames
from .tracks import Step

# Judging calls on a device takes a wait, so several share one.
_CALLS_PER_WAIT = 16


class Thinning:
    """The ops between two calls go with the later one, so that a NaN from the sampler is kept with what it feeds."""

    def __init__(self, sink: Sink, names: ModelNames) -> None:
        self._sink = sink
        self._names = names
        self._is_on_device: bool | None = None

    def before_call(self, step: Step, graph: str, *, is_thinned: bool) -> None:
        if not is_thinned or (step.tentative_calls and graph != step.tentative):
            self.settle(step, keeps_loose_ops=True)
        if is_thinned:
            self._begin(step, graph)

    def after_call(self, step: Step, graph: str, *, is_thinned: bool, is_between_steps: bool) -> None:
        step.tentative_calls += is_thinned
        if step.running_calls:
            return
        if is_thinned and (step.tentative_calls >= _CALLS_PER_WAIT or not self._waits()):
            self.settle(step, keeps_loose_ops=False)
        if is_thinned or is_between_steps:
            self._begin(step, graph)

    def settle(self, step: Step, *, keeps_loose_ops: bool) -> None:
        """Call it before anything that must stay. Loose ops are those after the last call."""
        graph, calls = step.tentative, step.tentative_calls
        if graph is None:
            return
        step.tentative, step.tentative_calls = None, 0
        if step.capture:
            if calls and self._waits():
                self._sink.native.await_devices()
            step.capture.end_tentative(None if keeps_loose_ops and not calls else graph, calls)

    def _begin(self, step: Step, graph: str) -> None:
        if step.capture and step.handle:
            step.tentative = graph
            if step.capture.begin_tentative():  # The probe may have kept the last stretch by itself.
                step.tentative_calls = 0

    def _waits(self) -> bool:
        if self._is_on_device is None:
            tensors = (tensor for _, _, tensor in self._names.parameters())
            self._is_on_device = any(self._sink.summarizer_of(tensor) != Summarizer.HOST for tensor in tensors)
        return self._is_on_device
