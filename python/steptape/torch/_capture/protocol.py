"""What a level records. When to do so is the recording's business."""

from __future__ import annotations

from collections.abc import Collection
from typing import Protocol

from ... import _native
from .._model.names import NamedModule
from .._model.optimizers import KnownOptimizer


class Capture(Protocol):
    def initial_state(self) -> None: ...

    def begin_step(self, number: int, *, just_recorded: bool) -> StepCapture:
        """`just_recorded` promises that nothing has run since the last step recorded its held tensors."""

    def begin_unrecorded(self) -> StepCapture | None:
        """For a step that is only counted. It records nothing, but can watch for an update by hand."""

    def begin_graphs(self) -> StepCapture:
        """It takes the place of a step while CUDA graphs are captured."""

    def follow_members(self) -> None:
        """Lets go of the parameters that are no longer the models'."""

    def watch(self, on: bool) -> None:
        """Whether a backward pass outside any step must be noticed."""

    def leave_steps(self) -> None:
        """The calling thread's next calls belong to no step."""

    def close(self) -> None: ...


class StepCapture(Protocol):
    def join(self, graph: str = "") -> None:
        """The calling thread's next calls belong to this step, and to this pass."""

    def listen(self, on: bool) -> None:
        """While it is off, the ops of the step's threads are not recorded."""

    def follow_members(self) -> None:
        """Takes note of parameters that are new since the step began."""

    def add_to_state(self, earlier: Collection[str]) -> None:
        """A rerunnable step takes the weights and buffers that are not named in `earlier` into its starting state."""

    def inputs(self, args: tuple[object, ...], kwargs: object) -> None: ...

    def enter(self, named: NamedModule) -> None: ...

    def leave(
        self, named: NamedModule, args: tuple[object, ...], output: object, training: bool | None, is_outermost: bool
    ) -> None:
        """`training` is the module's mode, or None if its output is not to be recorded."""

    def begin_tentative(self) -> bool:
        """See Recorder::BeginTentative. False if a stretch is open already."""

    def end_tentative(self, graph: str | None, calls: int = 0) -> None:
        """Without a graph, it keeps the stretch."""

    def carried_gradients(self) -> None:
        """Records the sharded gradients that an update has used, and that a backward pass is about to add to."""

    def reduced_gradients(self) -> None:
        """Records the gradients that ranks share, once a backward pass has reduced them."""

    def watch(self, how: int) -> None:
        """From now on, writes to the parameters are noticed. See Probe::watch."""

    def record_update(self, number: int, optimizer: KnownOptimizer | None) -> None:
        """Records the gradients that it is about to use, and then the update. One by hand has the number -1."""

    def enter_optimizer(self, name: str) -> None: ...

    def keep_for_trigger(self) -> None:
        """Keeps what a trigger wants from before the update."""

    def leave_optimizer(self) -> None: ...

    def held_tensors(self, *, in_model_call: bool = True, early: bool = False) -> None:
        """Records those that it has not yet. See Probe::record_members."""

    def end_graph(self) -> _native.GraphWrites | None:
        """For the result of `begin_graphs`, just before a capture ends. Returns what `note_replay` takes."""

    def note_replay(self, writes: _native.GraphWrites | None) -> None: ...

    def close(self) -> None: ...
