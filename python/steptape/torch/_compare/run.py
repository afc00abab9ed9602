"""One of the two runs: its steps, what enters them, and the places of its ops."""

import glob
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import torch

from ... import _native
from ..._read.tensor import Tensor
from ..._records import Op, Place, place_of, step_of
from .._rerun.execution import Watcher
from .._rerun.recipe import (
    Call,
    Changed,
    Check,
    Graph,
    Key,
    Load,
    Recipe,
    State,
    plan_rerun,
    recorded_key,
    values_of,
    views_in,
)
from .._rerun.session import Progress, Session
from .carry import carried_by_key, results_from_outside
from .flow import INPUTS, Node
from .steps import Steps

_NODES_PER_BUFFER = 4  # A guess at how much a compiled kernel fuses.
_HAVE_BETA = frozenset({"aten::addmm", "aten::addmv", "aten::addr", "aten::addbmm", "aten::baddbmm"})


class Input(NamedTuple):
    key: Key
    read: Callable[[], torch.Tensor]
    may_be_table: bool  # It was there before the first step, so none of the compared ops made it.


class Run:
    def __init__(
        self, trace: _native.Trace, steps: Steps, checkpoint: Mapping[Key, torch.Tensor], progress: Progress
    ) -> None:
        self.trace = trace
        self.recipes, self.trains, self.notes, self.failure = steps
        self._checkpoint = checkpoint
        self._progress = progress
        self.ops_of = cache(self._ops_of)

    @property
    def steps(self) -> list[int]:
        return [recipe.step for recipe in self.recipes]

    def execute(self, watchers: Sequence[Watcher]) -> None:
        session = self._session()
        for done, step in enumerate(self.steps):
            self._progress(done, len(self.recipes))
            session.run(step, watchers)

    def count_numbers(self) -> int:
        """About how many its ops compute."""
        count = 0
        for instruction in (each for recipe in self.recipes for each in recipe.instructions):
            if isinstance(instruction, Call):
                count += sum(torch.Size(view.shape).numel() for view in instruction.outputs())
            elif isinstance(instruction, Graph):
                count += _NODES_PER_BUFFER * sum(each.key.numbers for each in instruction.tensors if each.key)
        return count

    def inputs(self) -> Iterator[Input]:
        """The floats that come from outside its steps."""
        names: set[str] = set()
        carried, read = carried_by_key(self.recipes), self._state_in(lambda call: call.arguments)
        for before, recipe in zip([None, *self.recipes], self.recipes, strict=False):
            if before is None or before.step != recipe.step - 1:
                names.clear()
            new = [each for each in recipe.instructions if isinstance(each, State) and each.name not in names]
            names.update(state.name for state in new)
            yield from self._states(
                [state for state in new if _is_float(state.view.dtype) and state.name in read], recipe.step
            )
            results, scratch = results_from_outside(recipe), set(_scratch_loads(recipe))
            for earlier, load in itertools.pairwise([None, *recipe.instructions]):
                if isinstance(load, Load) and _is_float(load.view.dtype) and load not in results:
                    key = recorded_key(load.recorded)
                    if key not in carried:
                        may_be_table = before is None and not isinstance(earlier, Changed) and load not in scratch
                        yield Input(key, partial(values_of, load.recorded), may_be_table)

    def written_state(self) -> set[str]:
        """The names of the weights and buffers that it writes to, or replaces."""
        names = self._state_in(lambda call: call.written)
        for recipe in self.recipes:
            states = {each.name: each.view.storage for each in recipe.instructions if isinstance(each, State)}
            checks = (each for each in recipe.instructions if isinstance(each, Check) and each.name in states)
            names |= {check.name for check in checks if check.view.storage != states[check.name]}
        return names

    def weights_with_gradients(self, step: int) -> set[str]:
        gradients = map(Tensor, self.trace.tensors(step, "gradients"))
        meanings = (each.meaning for each in gradients if not each.has_summary or each.summary.count)
        return {meaning.owner for meaning in meanings if meaning.owner}

    def empty_outputs(self) -> set[str]:
        ops = (op for op in self.ops_of(self.steps[0]) if op.meaning.role == "model_output")
        tensors = (Tensor(tensor) for op in ops for tensor in self.trace.tensors(self.steps[0], glob.escape(op.name)))
        return {tensor.name for tensor in tensors if tensor.has_summary and not tensor.summary.count}

    def place_of(self, node: Node) -> Place:
        if node.recorded is not None and node.inner is None:
            return place_of(node.recorded.place())
        if (nearest := node.recorded or node.near) is not None:
            place = replace(place_of(nearest.place()), op_type=node.name)
        else:
            attempt = next(recipe.attempt for recipe in self.recipes if recipe.step == node.step)
            tensor, op_type = (node.name, "") if node.origin in INPUTS else ("", node.name)
            place = Place(node.step, attempt, self.trace.rank, tensor, 0, op_type, "", "forward", "", "", "", "", "")
        return self.place_inside(place, *node.inner) if node.inner else place

    def place_inside(self, place: Place, scope: str, source: str) -> Place:
        """For an op that the kernel at `place` has fused."""
        if source in ("", place.source):
            return place
        fused = (each for op in self.ops_of(int(place.step)) for each in op.fused)
        text = next((each.source_text for each in fused if each.source == source), "")
        return replace(place, scope=scope, source=source, source_text=text, user_source="", user_source_text="")

    def _state_in(self, operands_of: Callable[[Call | Graph], list[Any]]) -> set[str]:
        names = set()
        for recipe in self.recipes:
            calls = (each for each in recipe.instructions if isinstance(each, Call | Graph))
            used = {view.storage for call in calls for view in views_in(operands_of(call))}
            names |= {
                each.name for each in recipe.instructions if isinstance(each, State) and each.view.storage in used
            }
        return names

    def _ops_of(self, step: int) -> list[Op]:
        return step_of(step, self.trace.step(step)).ops

    def _session(self) -> Session:
        return Session(self.trace, self._checkpoint, lambda *_: None)

    def _states(self, states: list[State], step: int) -> Iterator[Input]:
        kept = plan_rerun(self.trace, step, [*self._checkpoint]).kept if states else {}
        session, is_first = self._session(), step == self.steps[0]
        for state in states:
            if state.key in kept:
                yield Input(state.key, partial(values_of, kept[state.key]), is_first)
                continue
            if session.at_hand(state.key) is None:
                session.run(step, [], save=True)
            if (values := session.at_hand(state.key)) is not None:
                yield Input(state.key, values.cpu().reshape(state.view.shape).detach, is_first)


def _scratch_loads(recipe: Recipe) -> Iterator[Load]:
    """Those that an op writes to or ignores. Such memory may be from `empty`, and still hold a freed result."""
    waiting: list[Load] = []
    for each in recipe.instructions:
        if isinstance(each, Load):
            waiting.append(each)
        elif isinstance(each, Call):
            ignored = each.arguments[:1] if each.op_type in _HAVE_BETA and each.arguments[3] == 0 else []
            yield from (load for load in waiting if load.view in [*each.written, *ignored])
            waiting.clear()


def _is_float(dtype: str) -> bool:
    return dtype in ("float16", "bfloat16", "float32", "float64", "complex64", "complex128")
