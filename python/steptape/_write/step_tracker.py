"""Decides where the steps of a training loop begin and end. It knows no framework and no recorder.

A step begins with a call of a model. It is *ending* once its parameters are updated, and closes when the next step
begins, so that what is logged or evaluated in between belongs to it.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

TRAINING, EVALUATION, GENERATION, ROLLOUT, NO_GRAD = "", "evaluation", "generation", "rollout", "no_grad"

# A loop that has accumulated this many batches without any update only computes gradients.
_MOST_BATCHES_BEFORE_FIRST_UPDATE = 64


class Call(NamedTuple):
    """An outermost call of a model."""

    model: Hashable
    graph: str = TRAINING  # Any other is a pass without gradients.
    leads: bool = False  # Such a pass prepares the next update, as a rollout or a teacher does.
    may_train: bool = True  # The model is in training mode, and an update by hand would be noticed.


class Move(NamedTuple):
    """What the recorder must do before the event, in this order."""

    closes: bool = False
    opens: bool = False
    graph: str = TRAINING
    thins: bool = False  # The call stays in the trace only if it has a new NaN or Inf.


_STAY, _OPEN, _NEXT = Move(), Move(opens=True), Move(closes=True, opens=True)


class StepTracker:
    """Until it knows of an optimizer or has seen an update, it takes each call for a step of inference."""

    _backward_passes: int
    _passes_at_last_call: int

    def __init__(self, *, trains: bool, full_calls: int) -> None:
        """`full_calls` is how many calls of each model a pass without gradients keeps in full."""
        self.trains = trains
        self.is_open = self.has_opened = False
        self._full_calls = full_calls
        self._only_differentiates = False
        self._begin()

    @property
    def ending(self) -> bool:
        """Whether the open step has all that it is sure to get."""
        return self.is_open and (self.updated or not self.trains)

    def call(self, call: Call) -> Move:
        model, graph, leads, _ = call
        if not self.trains and not (graph and self.is_open and self._backward_passes):
            graph, move = TRAINING, self._move(needs_new=not self._continues_without_optimizer(call))
        else:
            move = self._move(needs_new=self.updated and (leads or not graph))
        if not graph:
            self.training_calls += 1
            self._trained_models.add(model)
            self._side_calls.clear()
            return move
        self._side_calls[graph, model] += 1
        return move._replace(graph=graph, thins=self._side_calls[graph, model] > self._full_calls)

    def backward_begins(self) -> Move:
        """Where the forward pass cannot be seen, a step begins here."""
        return self._move(needs_new=self.updated and not self.training_calls)

    def gradients_accumulated(self) -> None:
        self._backward_passes += 1

    def update_begins(self, optimizer: int, *, has_closure: bool = False) -> Move:
        """A closure runs the forward pass, so it belongs to a new step."""
        is_repeat = has_closure or not self.training_calls or optimizer in self.stepped
        return self._move(needs_new=self.updated and is_repeat)

    def update_ends(self, optimizer: int | None, *, last: bool = True) -> None:
        """`optimizer` is None for an update by hand, and for a trainer's word that the step is done."""
        if self.is_open:
            self.trains = True
            self.updated |= last
            self.stepped += [] if optimizer is None else [optimizer]

    def close(self) -> Move:
        was_open, self.is_open = self.is_open, False
        self._begin()
        return Move(closes=was_open)

    def _continues_without_optimizer(self, call: Call) -> bool:
        """Whether it may be another part of the model, or another batch, ahead of a first update by hand."""
        self._only_differentiates |= self._backward_passes >= _MOST_BATCHES_BEFORE_FIRST_UPDATE
        if call.graph or not call.may_train or self._only_differentiates:
            return False
        if self._backward_passes > self._passes_at_last_call:
            self._passes_at_last_call = self._backward_passes
            self._trained_models.clear()
        return call.model not in self._trained_models

    def _move(self, *, needs_new: bool) -> Move:
        if self.is_open and not needs_new:
            return _STAY
        move = _NEXT if self.is_open else _OPEN
        self.is_open = self.has_opened = True
        self._begin()
        return move

    def _begin(self) -> None:
        self.updated = False
        self.training_calls = 0
        self.stepped: list[int] = []
        self._backward_passes = self._passes_at_last_call = 0
        self._trained_models: set[Hashable] = set()
        self._side_calls: dict[tuple[str, Hashable], int] = defaultdict(int)
