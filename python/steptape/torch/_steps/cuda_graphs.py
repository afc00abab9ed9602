"""Follows CUDA graphs. A capture runs the hooks but no kernel, and a replay runs the kernels but no hook.

So during a capture, a stand-in takes the place of the step, and notes what the hooks report. The recorder meanwhile
puts the ops and their summaries into the graph. Each replay then acts on the steps as those hooks would have.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from ... import _native
from ..._kinds import ScopeKind
from ..._messages import warn_once
from ..._write.step_tracker import NO_GRAD, Call
from .. import _compat, _hooks
from .._capture.protocol import StepCapture
from .._capture.sink import Sink
from .._compiled import regions
from .._hidden import hidden
from .guard import Guard
from .open_steps import OpenSteps, PutAside
from .passes import Passes
from .tracks import Step
from .updates import Updates


@dataclass
class _Graph:
    device: torch.device
    stand_in: Step
    id: int = 0
    writes: _native.GraphWrites | None = None

    @property
    def calls_model(self) -> bool:
        return bool(self.stand_in.graphs)


@dataclass
class _Replay:
    graph: _Graph
    capture: StepCapture | None = None  # None if it is not recorded.
    launched: bool = False


@dataclass
class _Capture:
    graph: _Graph | None  # None if it is not looked into.
    put_aside: PutAside | None = None


class CudaGraphs:
    def __init__(self, steps: OpenSteps, passes: Passes, updates: Updates, sink: Sink, guard: Guard) -> None:
        self._steps = steps
        self._passes = passes
        self._updates = updates
        self._sink = sink
        self._guard = guard
        self._known: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, _Graph | None] = weakref.WeakKeyDictionary()
        self._dropped: list[int] = []
        self._capture: _Capture | None = None

    def begin_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        self._known.pop(graph, None)
        # With mode="reduce-overhead", Inductor captures inside a call. Its optimizer's ops are not wanted.
        is_inductors = regions.is_in_graph() and not _native.is_hidden() and self._steps.thread.update is None
        device = self._sink.graph_device() if is_inductors or not self._is_inside_call() else None
        if device is None and self._is_inside_call():  # The call is recorded whole.
            if not _compat.is_called_by_inductor():
                warn_once("a CUDA graph is captured inside a module's call, so the ops in it are not recorded")
            self._capture = _Capture(None)
            _native.enter_scope(ScopeKind.OPAQUE, "", "", "")
        elif device:
            while self._dropped:
                self._sink.native.drop_graph(self._dropped.pop())
            stand_in, put_aside = self._steps.begin_stand_in(records=True)
            self._capture = _Capture(_Graph(device, stand_in), put_aside)
            self._sink.native.begin_capture()

    def end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        capture, self._capture = self._capture, None
        if capture is None:
            return
        if (captured := capture.graph) is None or capture.put_aside is None:
            _native.leave_scope(ScopeKind.OPAQUE)
        else:
            try:
                captured.writes = captured.stand_in.capture.end_graph() if captured.stand_in.capture else None
            finally:
                self._steps.end_stand_in(capture.put_aside)
                captured.stand_in.capture = None
                captured.id = self._sink.native.end_capture()
            weakref.finalize(captured, self._dropped.append, captured.id)
        self._known[graph] = captured

    def replay(self, graph: torch.cuda.CUDAGraph, launch: Callable[[], object]) -> None:
        if (known := self._known.get(graph)) is None:
            if graph not in self._known:
                self._guard.run(self._note_unknown, graph)
            launch()
            return
        replay = _Replay(known)
        is_outermost = known.calls_model and not self._steps.thread.calls
        try:
            self._guard.run(self._enter, replay, is_outermost)
            if is_outermost:
                self._updates.deliver_earlier_triggers(update_is_captured=bool(known.stand_in.stepped))
            elif known.stand_in.stepped:
                self._guard.deliver_triggers()
            self._guard.run(self._begin, replay)
            with hidden():  # PyTorch fills in the graph's seeds with ops.
                launch()
            replay.launched = True
        finally:
            self._guard.run(self._end, replay, is_outermost)

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """The calls inside belong to no step. They run on dummy inputs, ahead of a capture."""
        with contextlib.ExitStack() as stack:

            def begin() -> None:
                put_aside = self._steps.begin_stand_in(records=False)[1]
                stack.callback(self._guard.run, self._steps.end_stand_in, put_aside)

            self._guard.run(begin)
            yield

    def _is_inside_call(self) -> bool:
        thread = self._steps.thread
        return bool(
            thread.calls or thread.in_graph or regions.is_in_graph() or _native.is_hidden() or _hooks.in_backward()
        )

    def _note_unknown(self, graph: torch.cuda.CUDAGraph) -> None:
        if _compat.is_called_by_inductor():  # Compiled code is recorded by its inputs and outputs.
            self._known[graph] = None
            return
        reason = "that needs an NVIDIA GPU" if torch.version.hip else "it was captured before the recording began"
        self._sink.native.report_fault(f"a CUDA graph is replayed, and its ops are not recorded: {reason}")

    def _enter(self, replay: _Replay, is_outermost: bool) -> None:
        captured = replay.graph.stand_in
        if is_outermost:
            graph = min(captured.graphs)  # The training pass, if it has one.
            self._passes.enter_forward(0, None, None, Call(replay.graph.id, graph, graph == NO_GRAD, may_train=False))
            replay.capture = self._steps.thread.capture
        elif captured.stepped:
            step: Step | None = self._steps.of_update(captured.stepped[0])
            replay.capture = self._steps.capture_of(step)
            if step and replay.capture:
                self._updates.prepare(step)
        else:
            step = self._steps.of_backward() if _hooks.in_backward() else self._steps.track().step
            replay.capture = self._steps.capture_of(step)

    def _begin(self, replay: _Replay) -> None:
        if replay.capture:
            replay.capture.note_replay(replay.graph.writes)
            self._sink.begin_replay(replay.graph.id, replay.graph.device)

    def _end(self, replay: _Replay, is_outermost: bool) -> None:
        try:
            self._sink.native.end_replay(replay.graph.id, replay.launched)
        finally:
            for number in replay.graph.stand_in.stepped if replay.launched else ():
                self._updates.note_stepped(number)
            if is_outermost:
                self._passes.leave_forward()
