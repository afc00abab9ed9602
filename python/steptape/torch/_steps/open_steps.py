"""Opens and closes the steps of a PyTorch run as its trackers say, and knows which one a call belongs to."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Mapping

from ..._write.recorder import BaseRecorder
from ..._write.step_tracker import Move, StepTracker
from .._capture.protocol import Capture, StepCapture
from .._distributed.distribution import Distribution
from .heap import HeapCare
from .memory_watch import MemoryWatch
from .numbers import Numbers
from .thinning import Thinning
from .tracks import Step, ThreadState, Track

tags: contextvars.ContextVar[Mapping[str, object] | None] = contextvars.ContextVar("steptape.tags", default=None)

PutAside = tuple[Step | None, StepTracker]


class OpenSteps:
    def __init__(
        self,
        recorder: BaseRecorder,
        capture: Capture,
        distribution: Distribution,
        numbers: Numbers,
        thinning: Thinning,
        heap: HeapCare,
        memory: MemoryWatch,
        *,
        trains: bool,
        full_calls: int,
        first_number: Callable[[], int | None],
    ) -> None:
        self.capture = capture
        self.numbers = numbers
        self.thinning = thinning
        self.heap = heap
        self._memory = memory
        self.thread = ThreadState()
        self.paused = False
        self._full_calls = full_calls
        self.training = Track(self._new_tracker(trains=True)) if trains else None
        self._first_number: Callable[[], int | None] | None = first_number
        self._newest: Step | None = None
        self._recorder = recorder
        self._distribution = distribution
        self._tracks: list[Track] = []
        # Graphs that are captured in a row share it, so that a backward graph knows the ops of its forward graph.
        self._graph_ops: StepCapture | None = None

    def track(self) -> Track:
        if track := self.training or self.thread.track:
            return track
        track = self.thread.track = Track(self._new_tracker(trains=False), threading.current_thread())
        self._tracks.append(track)
        return track

    def all_tracks(self) -> list[Track]:
        return [self.training] if self.training else list(self._tracks)

    def capture_of(self, step: Step | None) -> StepCapture | None:
        """None unless the step is being recorded now."""
        return None if step is None or (self.paused and step.handle) else step.capture

    def follow(self, track: Track, move: Move, *, in_model_call: bool = False) -> Step:
        """Call it with the track's lock, for a move that leaves a step open."""
        last = track.step
        if last is not None and (not move.closes or last.handle is None):  # All that a graph holds goes into one step.
            return last
        just_recorded = last is not None and last.wants_held and not last.has_read_held and track is self.training
        self._finish(track, in_model_call=in_model_call)
        return self._open(track, just_recorded=just_recorded and in_model_call)

    def of_backward(self) -> Step | None:
        """On an accelerator the backward pass runs on a thread of autograd's, which has no steps of its own."""
        if track := self.training:
            with track.lock:
                return self.follow(track, track.tracker.backward_begins())
        track = self.track_of_backward()
        return track.step if track else None

    def track_of_backward(self) -> Track | None:
        own = self.training or self.thread.track
        return (
            own
            if own and (own.step or self.training)
            else next((t for t in self._tracks if t.step is self._newest), None)
        )

    def of_update(self, optimizer: int, *, has_closure: bool = False) -> Step:
        track = self.track()
        with track.lock:
            return self.follow(track, track.tracker.update_begins(optimizer, has_closure=has_closure))

    def set_paused(self, paused: bool) -> None:
        self.paused = paused
        for track in self.all_tracks():
            if (step := track.step) and step.capture:
                step.capture.listen(not paused and not track.tracker.ending)
        self.update_watch()

    def update_watch(self) -> None:
        between_steps = self.training is not None and (not self.training.step or self.training.tracker.ending)
        self.capture.watch(between_steps and not self.paused)

    def close(self, track: Track, *, interrupted: bool = False) -> None:
        with track.lock:
            if track.step is None or track.step.handle is None:
                return
            was_cut_short = (
                interrupted and not track.tracker.updated and (track.tracker.trains or track.step.running_calls > 0)
            )
            track.tracker.close()
            self._finish(track, interrupted=was_cut_short)
        self.update_watch()

    def read_held(self, step: Step, *, early: bool = False) -> None:
        """Ahead of the step's end, before an evaluation or a write."""
        if step.wants_held and step.handle and (capture := self.capture_of(step)):
            self.thinning.settle(step, keeps_loose_ops=False)
            step.has_read_held = True
            capture.held_tensors(early=early)

    def begin_stand_in(self, *, records: bool) -> tuple[Step, PutAside]:
        """For the capture of a CUDA graph, or its warm-up. Returns the stand-in, and what it has put aside."""
        if records and not self._graph_ops:
            self._graph_ops = self.capture.begin_graphs()
        stand_in, track = Step(None, self._graph_ops if records else None), self.track()
        put_aside = self._swap(track, stand_in, self._new_tracker(trains=track.tracker.trains))
        self._newest = stand_in
        return stand_in, put_aside

    def end_stand_in(self, put_aside: PutAside) -> None:
        self._swap(self.track(), *put_aside)
        self._newest = put_aside[0] or self._newest

    def forget_graph_ops(self) -> None:
        ops, self._graph_ops = self._graph_ops, None
        if ops:
            ops.close()

    def _new_tracker(self, *, trains: bool) -> StepTracker:
        return StepTracker(trains=trains, full_calls=self._full_calls)

    def _swap(self, track: Track, step: Step | None, tracker: StepTracker) -> PutAside:
        with track.lock:
            if track.step:
                self.thinning.settle(track.step, keeps_loose_ops=True)
            earlier, track.step, track.tracker = (track.step, track.tracker), step, tracker
        if earlier[0] and earlier[0].capture:
            earlier[0].capture.listen(False)
        if capture := self.capture_of(step):
            is_in_call = bool(self.thread.calls or self.thread.in_graph)  # Inductor captures its graphs there.
            capture.join(self.thread.graph if is_in_call else "")
            for named in self.thread.calls:
                capture.enter(named)
            capture.listen(is_in_call or not tracker.ending)
        else:
            self.capture.leave_steps()
        self.update_watch()
        return earlier

    def _finish(self, track: Track, *, interrupted: bool = False, in_model_call: bool = False) -> None:
        step, track.step = track.step, None
        if step is None or step.handle is None:
            return
        with contextlib.ExitStack() as last_first:
            last_first.callback(self.heap.step_ends)
            last_first.callback(step.handle.end, interrupted=interrupted)
            if capture := step.capture or (step.hand_watch and step.hand_watch.capture):
                last_first.callback(capture.close)
            last_first.callback(setattr, step, "capture", None)
            # The recorder would take another thread's tensors for those of the newest step.
            if track.thread is None or track is self.thread.track or len(self._recorder._open_steps) == 1:
                self.thinning.settle(step, keeps_loose_ops=interrupted)
                self.numbers.close(step)
                if step.capture and step.wants_held and not self.paused:
                    step.capture.held_tensors(in_model_call=in_model_call)
                if step.capture:
                    self._memory.step_ends(step.handle.number)

    def _open(self, track: Track, *, just_recorded: bool = False) -> Step:
        if track is not self.training:
            self._close_steps_of_ended_threads()
        if self._graph_ops:
            self.forget_graph_ops()
        self._distribution.refresh()
        first_number, self._first_number = self._first_number, None
        handle = self._recorder._begin_step(first_number() if first_number else None, tags.get())
        step = self._newest = track.step = Step(handle, None)
        if handle.recorded:
            step.capture = self.capture.begin_step(handle.number, just_recorded=just_recorded)
        self.update_watch()
        return step

    def _close_steps_of_ended_threads(self) -> None:
        for track in self.all_tracks():
            if track.thread is not None and not track.thread.is_alive():
                with contextlib.suppress(ValueError):  # Another thread saw it first.
                    self._tracks.remove(track)
                    self.close(track)
