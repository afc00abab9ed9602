"""Notices updates that no known optimizer makes, such as `p -= lr * p.grad`, and ends the step there."""

from ..._kinds import Watch
from .. import _hooks
from .._model.changes import Gradients, Weights, sample_of
from .._model.names import ModelNames
from .open_steps import OpenSteps
from .tracks import HandWatch, Step, Track
from .updates import Updates


class HandUpdates:
    """It looks only until a known optimizer has stepped. A write counts only once the step has gradients."""

    def __init__(self, steps: OpenSteps, names: ModelNames, updates: Updates) -> None:
        self._steps = steps
        self._names = names
        self._updates = updates

    def watch(self, step: Step) -> None:
        """At a call in training mode."""
        if step.hand_watch or step.handle is None or not self._updates.may_be_by_hand():
            return
        step.wants_held = True
        if sample := sample_of(parameter for _, _, parameter in self._names.parameters()):
            capture = step.capture or self._steps.capture.begin_unrecorded()
            step.hand_watch = HandWatch(capture, Gradients(sample), Weights(sample))
            if capture:
                capture.watch(Watch.FOR_UPDATE)

    def look_back(self, track: Track) -> None:
        """Before a call, it tells the tracker what has happened since the last. That needs no probe."""
        watch = track.step and track.step.hand_watch
        if not watch or track.tracker.updated or self._updates.have_a_maker:
            return
        if watch.gradients.have_grown():
            watch.has_gradients = True
            track.tracker.gradients_accumulated()
        # The script may have cleared the gradients by now. An optimizer's model may be written to for other reasons.
        if (watch.has_gradients or self._steps.training is None) and watch.weights.have_changed():
            track.tracker.update_ends(None)

    def before_write(self, track: Track, step: Step) -> None:
        watch = step.hand_watch
        if watch is None or watch.capture is None or self._updates.have_a_maker:
            return
        watch.has_gradients |= watch.gradients.have_grown() or _hooks.in_backward()
        if not watch.has_gradients:  # Such as a copy into a target network.
            watch.capture.watch(Watch.FOR_UPDATE)
            return
        track.tracker.update_ends(None)
        if self._steps.training is None:  # Otherwise its optimizer may well be about to step.
            self._updates.record_by_hand(step)
