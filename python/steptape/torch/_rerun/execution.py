"""Executes one recipe."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ...errors import UnsupportedTrace
from .. import _numerics
from . import ops, recipe
from .enums import DTYPES
from .graph import StoredGraph
from .memory import Memory, device_for, write
from .recipe import Call, Changed, Check, Graph, Instruction, Key, Load, Mode, Raise, Recipe, Seed, Skip, State, View

_AUTOCAST_DTYPES = {code: getattr(torch, name) for code, name in DTYPES.items() if name in ("float16", "bfloat16")}


class Watcher:
    """Is told what an execution does. It must not change the memory."""

    def begin(self, step: Recipe, memory: Memory) -> None:
        pass

    def began_with(self, name: str, key: Key, view: View) -> None:
        self.loaded(view)

    def before_load(self, load: Load) -> None:
        pass

    def loaded(self, view: View) -> None:
        pass

    def changed(self, name: str) -> None:
        """Something that is no op wrote to this tensor, or to an input of this op."""

    def before_call(self, call: Call, op: ops.Op, arguments: list[Any]) -> None:
        pass

    def after_call(self, call: Call, op: ops.Op) -> None:
        pass

    def check(self, name: str, check: Check, tensor: torch.Tensor) -> None:
        pass

    def executes_graphs(self) -> bool:
        """The trace has a compiled graph's results, so the rest of the step does without executing it."""
        return False

    def graph(self, graph: StoredGraph, memory: Memory) -> None:
        pass

    def freed(self, storage: int) -> None:
        """No later instruction uses it. It still has its values."""

    def bridged(self, op_type: str, reason: str) -> None:
        pass

    def raised(self, op_type: str, message: str | None) -> None:
        """The run's op raised an exception. `message` is that of this one's, if it did so too."""

    def failed(self, call: Call, reason: str) -> None:
        pass


# Fills a view with the values that a held tensor, given by its name and key, begins the step with.
Restore = Callable[[Memory, View, str, Key], None]


def execute(step: Recipe, restore: Restore, watchers: Sequence[Watcher]) -> None:
    if step.framework != "torch":
        raise UnsupportedTrace(f"step {step.step} was recorded from {step.framework!r}, which cannot be rerun")
    _numerics.apply(dict(step.settings))
    memory = Memory(step.storage_sizes)
    for watcher in watchers:
        watcher.begin(step, memory)
    try:
        for instruction, finished in zip(step.instructions, step.finished, strict=True):
            _follow(instruction, memory, restore, watchers)
            for storage in finished:
                for watcher in watchers:
                    watcher.freed(storage)
                memory.free(storage)
    finally:
        _set_mode(Mode())


def _follow(instruction: Instruction, memory: Memory, restore: Restore, watchers: Sequence[Watcher]) -> None:
    match instruction:
        case Call():
            _call(instruction, memory, watchers)
        case Check(name=name, view=view):
            for watcher in watchers:
                watcher.check(name, instruction, memory.tensor(view))
        case State(name=name, view=view, key=key):
            restore(memory, view, name, key)
            for watcher in watchers:
                watcher.began_with(name, key, view)
        case Load(view=view, recorded=recorded):
            for watcher in watchers:
                watcher.before_load(instruction)
            write(memory.tensor(view), recipe.values_of(recorded))
            for watcher in watchers:
                watcher.loaded(view)
        case Skip(op_type=op_type, reason=reason):
            for watcher in watchers:
                watcher.bridged(op_type, reason)
        case Changed(name=name):
            for watcher in watchers:
                watcher.changed(name)
        case Raise(op=op, arguments=arguments):
            call = Call(op, arguments, results=[], written=[])
            message = _message_of(call, memory)
            for watcher in watchers:
                watcher.raised(call.op_type, message)
        case Graph():
            _graph(instruction, memory, [watcher for watcher in watchers if watcher.executes_graphs()])
        case Seed():
            _seed(instruction)
        case Mode():
            _set_mode(instruction)


def _call(call: Call, memory: Memory, watchers: Sequence[Watcher]) -> None:
    try:
        op = ops.find(call.op)
        arguments = op.bind(call.arguments, memory.tensor)
        for watcher in watchers:
            watcher.before_call(call, op, arguments)
        for view, tensor in pair_results(call, op(arguments)):
            memory.take(view, tensor)
    except (ops.Refused, RuntimeError, IndexError, TypeError, ValueError) as error:
        reason = str(error) if isinstance(error, ops.Refused) else "it raised: " + str(error).partition("\n")[0]
        for watcher in watchers:
            watcher.failed(call, reason)
        for view in recipe.views_in(call.results):
            memory.tensor(view).zero_()
    else:
        for watcher in watchers:
            watcher.after_call(call, op)


def _graph(instruction: Graph, memory: Memory, watchers: Sequence[Watcher]) -> None:
    if not watchers:
        return
    graph = StoredGraph(instruction)
    with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.autocast(graph.device.type, enabled=False):
        for watcher in watchers:
            watcher.graph(graph, memory)


def _message_of(call: Call, memory: Memory) -> str | None:
    try:
        op = ops.find(call.op)
        op(op.bind(call.arguments, memory.tensor))
    except ops.Refused:
        pass
    except Exception as error:
        return f"{type(error).__name__}: {error}".partition("\n")[0]
    return None


def pair_results(call: Call, results: Sequence[Any]) -> list[tuple[View, torch.Tensor]]:
    pairs: list[tuple[Any, Any]] = []
    for views, result in zip(call.results, results, strict=True):
        pairs += zip(views, result, strict=True) if type(views) is list else [(views, result)]
    return [(view, tensor) for view, tensor in pairs if view is not None and isinstance(tensor, torch.Tensor)]


def _seed(seed: Seed) -> None:
    state = torch.from_numpy(np.array(seed.words, np.int64).view(np.uint8)[: seed.size])
    device = device_for(seed.device)
    if seed.device == "cpu":
        torch.set_rng_state(state)
    elif device.type != "cpu":
        getattr(torch, device.type).set_rng_state(state, device)


def _set_mode(mode: Mode) -> None:
    """No tensor here requires a gradient, but a few kernels look at these switches."""
    torch.set_grad_enabled(mode.grad)
    for device, dtype in (("cpu", mode.cpu_autocast), ("cuda", mode.cuda_autocast)):
        torch.set_autocast_enabled(device, dtype in _AUTOCAST_DTYPES)
        if dtype in _AUTOCAST_DTYPES:
            torch.set_autocast_dtype(device, _AUTOCAST_DTYPES[dtype])
