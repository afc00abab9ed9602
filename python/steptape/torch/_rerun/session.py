"""Executes steps of one rank in turn, and carries the state from each to the next."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from ... import _native
from ...errors import NotRecorded
from .execution import Watcher, execute
from .memory import Memory, write
from .recipe import Call, Check, Key, Load, Recipe, View, key_of, plan_rerun, read_recipe, values_of

Progress = Callable[[int, int], None]


class _Held(NamedTuple):
    key: Key  # What the run had. The tensor is what this process has made of it.
    tensor: torch.Tensor


class Session(Watcher):
    def __init__(self, trace: _native.Trace, checkpoint: Mapping[Key, torch.Tensor], progress: Progress) -> None:
        self.trace = trace
        self._checkpoint = checkpoint
        self._progress = progress
        self._held: dict[str, _Held] = {}
        self._began_with: dict[str, _Held] = {}
        self._adopted: set[int] = set()
        self._written_later: set[str] = set()
        self._saved: dict[Key, torch.Tensor] = {}
        self._kept: dict[Key, _native.Tensor] = {}

    def at_hand(self, key: Key) -> torch.Tensor | None:
        return self._checkpoint.get(key, self._saved.get(key))

    def run(
        self, step: int, watchers: Sequence[Watcher], lead_up: Sequence[Watcher] = (), *, save: bool = False
    ) -> int:
        """Returns the first step that it took. With `save`, running this step again takes no other."""
        at_hand = [*self._checkpoint, *self._saved, *(held.key for held in self._held.values())]
        plan = plan_rerun(self.trace, step, at_hand)
        steps, self._kept = plan.steps, plan.kept
        if not steps:
            raise NotRecorded(plan.obstacle)
        try:
            for done, number in enumerate(steps):
                self._progress(done, len(steps))
                recipe = read_recipe(self.trace, number)
                self._began_with, self._held, self._adopted = self._held, {}, set()
                saver = _Saver()
                extra = [*watchers, *([saver] if save else [])] if number == step else lead_up
                execute(recipe, self._restore, [self, *extra])
            self._saved = saver.saved
        except BaseException:
            self._held = {}  # Some of it has been updated, and some not.
            raise
        finally:
            self._began_with = {}
            self._progress(0, 0)
        return steps[0]

    def begin(self, step: Recipe, memory: Memory) -> None:
        """An evaluation may follow the recording of the held tensors, and write to them."""
        self._written_later.clear()
        written: set[int] = set()
        for instruction in reversed(step.instructions):
            if isinstance(instruction, Call):
                written.update(view.storage for view in instruction.written)
            elif isinstance(instruction, Load):
                written.add(instruction.view.storage)
            elif isinstance(instruction, Check) and instruction.held and instruction.view.storage in written:
                self._written_later.add(instruction.name)

    def check(self, name: str, check: Check, tensor: torch.Tensor) -> None:
        if check.held and check.key:
            self._held[name] = _Held(check.key, tensor.clone() if name in self._written_later else tensor)

    def _restore(self, memory: Memory, view: View, name: str, key: Key) -> None:
        held = self._began_with.get(name)
        carried = held.tensor if held and held.key == key else None
        # What was recorded is better than what an earlier step may have got wrong.
        is_recorded = key in self._checkpoint or key in self._kept
        if carried is not None and not (is_recorded and key_of(carried) != key):
            address = carried.untyped_storage().data_ptr()
            memory.take(view, carried.clone() if address in self._adopted else carried)
            self._adopted.add(address)
        else:
            write(memory.tensor(view), self._find(name, key))
        self._held[name] = _Held(key, memory.tensor(view))

    def _find(self, name: str, key: Key) -> torch.Tensor:
        if key in self._kept:
            return values_of(self._kept[key])
        alike = (held.tensor for held in self._began_with.values() if held.key == key)
        found = self.at_hand(key)
        if found is None and (found := next(alike, None)) is None:
            raise NotRecorded(f"the values that {name} began the step with are not in the trace")
        return found


class _Saver(Watcher):
    """Copies the state that a step begins with."""

    def __init__(self) -> None:
        self.saved: dict[Key, torch.Tensor] = {}

    def begin(self, step: Recipe, memory: Memory) -> None:
        self._memory = memory

    def began_with(self, name: str, key: Key, view: View) -> None:
        self.saved[key] = self._memory.tensor(view).clone()
