"""Level "modules" through Python hooks alone, for where the probe cannot be had."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Collection

import torch
from torch.utils.hooks import RemovableHandle

from ... import _native
from ..._kinds import Effect, Flag, Kind, Phase, Role
from .. import _compat, _hooks
from .._distributed.distribution import Distribution
from .._model.members import Member, Members
from .._model.names import NamedModule
from .._model.optimizers import KnownOptimizer, describe_update
from .._model.parts import Local
from .._model.tensors import named_inputs, tensors_in
from .dataflow import Dataflow
from .sink import Meaning, Sink

_LATEST_CALL = -1


class FallbackCapture:
    """`before_gradient` makes sure of a step, and says whether it is recorded. `guarded` keeps errors from the run."""

    def __init__(
        self,
        sink: Sink,
        members: Members,
        distribution: Distribution,
        before_gradient: Callable[[], bool],
        guarded: Callable[..., None],
    ) -> None:
        self.sink = sink
        self.members = members
        self.distribution = distribution
        self.gradients_seen: dict[str, tuple[weakref.ref[torch.Tensor], int]] = {}  # Each with its version.
        self._before_gradient = before_gradient
        self._guarded = _compat.uncompiled(functools.partial(guarded))  # Torch cannot mark a bound method.
        self._gradient_hooks: dict[int, tuple[torch.Tensor, RemovableHandle]] = {}
        self._lock = threading.Lock()

    def initial_state(self) -> None:
        self.follow_parameters()
        self.held_tensors()

    def begin_step(self, number: int, *, just_recorded: bool) -> FallbackStep:
        self.gradients_seen.clear()
        return FallbackStep(self)

    def begin_unrecorded(self) -> None:
        return None

    def begin_graphs(self) -> FallbackStep:
        return FallbackStep(self)

    def follow_members(self) -> None:
        self.follow_parameters()

    def watch(self, on: bool) -> None:
        pass

    def leave_steps(self) -> None:
        pass

    def close(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.popitem()[1][1].remove()

    def follow_parameters(self) -> list[tuple[str, str, torch.Tensor]]:
        """Moves the hooks to parameters that were replaced, unfrozen or lazily made since the last call."""
        holdings, hooks = self.members.holdings.all(), self._gradient_hooks
        parameters = [held[:3] for held in holdings if held.weight is held.parameter or held.is_master]
        with self._lock:
            for name, scope, parameter in parameters:
                if (
                    id(parameter) not in hooks
                    and parameter.requires_grad
                    and parameter.is_leaf
                    and not torch.nn.parameter.is_lazy(parameter)
                ):
                    hook = functools.partial(self._guarded, self._on_gradient, name, scope)
                    hooks[id(parameter)] = (parameter, parameter.register_post_accumulate_grad_hook(hook))
            for gone in hooks.keys() - {id(parameter) for _, _, parameter in parameters}:
                hooks.pop(gone)[1].remove()
        return parameters

    def held_tensors(self) -> None:
        self.record_members(self.members.held(with_optimizer_state=False))

    def record_members(self, members: list[Member]) -> None:
        for facts, part in members:
            trainable = facts.trainable
            if facts.kind == Kind.PARAMETER and isinstance(part, torch.Tensor):
                trainable = Flag.YES if part.requires_grad else Flag.NO
            meaning = Meaning(0, facts.role, trainable, optimizer=facts.optimizer, group=facts.group, owner=facts.owner)
            phase = "optimizer" if facts.phase == Phase.OPTIMIZER else "forward"
            self.sink.record(facts.name, [part], facts.kind, phase, scope=facts.scope, meaning=meaning)

    def gradient(self, name: str, scope: str, gradient: torch.Tensor | Local, meaning: Meaning | None = None) -> None:
        tensor = gradient.tensor if isinstance(gradient, Local) else gradient
        self.gradients_seen[name] = weakref.ref(tensor), _compat.version_of(tensor)
        self.sink.record(
            f"{name}.grad",
            [gradient],
            Kind.GRADIENT,
            "optimizer" if meaning else "backward",
            inputs=[(name, _LATEST_CALL)],
            forward=(scope, _LATEST_CALL),  # A module is recorded under its path, and lends its source line.
            scope=scope,
            meaning=meaning,
        )

    def gradients_for(self, optimizer: int) -> None:
        for facts, part in self.members.gradients(optimizer):
            name, tensor = facts.name, part.tensor if isinstance(part, Local) else part
            if facts.role:
                self.gradient(name, facts.scope, part, Meaning(facts.effects, facts.role))
            elif (seen := self.gradients_seen.get(name)) is None:
                self.gradient(name, facts.scope, part)
            elif not (is_same := seen[0]() is tensor) or seen[1] != _compat.version_of(tensor):
                self.gradient(name, facts.scope, part, Meaning(Effect.IN_PLACE * is_same, Role.APPLIED_GRADIENT))

    def _on_gradient(self, name: str, scope: str, parameter: torch.Tensor) -> None:
        if self._before_gradient() and parameter.grad is not None:
            self.gradient(name, scope, parameter.grad)


class FallbackStep:
    def __init__(self, capture: FallbackCapture) -> None:
        self._capture = capture
        self._graph = ""
        self._has_held_tensors = False
        self._calls_at_mark: dict[str, int] | None = None
        self._parameter_names: dict[int, str] = {}
        self._flow = Dataflow(self._parameter_names)
        self.follow_members()

    def join(self, graph: str = "") -> None:
        self._graph = graph

    def listen(self, on: bool) -> None:
        pass

    def follow_members(self) -> None:
        self._parameter_names.update({id(tensor): name for name, _, tensor in self._capture.follow_parameters()})

    def add_to_state(self, earlier: Collection[str]) -> None:
        pass

    def inputs(self, args: tuple[object, ...], kwargs: object) -> None:
        for name, tensor in named_inputs(args, kwargs):
            self._capture.sink.record(name, [tensor], Kind.INPUT, graph=self._graph)
            self._flow.add(name, [tensor])

    def enter(self, named: NamedModule) -> None:
        self._capture.sink.native.begin_op(
            named.name, named.type, "recompute" if _hooks.in_backward() else "forward", ""
        )

    def leave(
        self, named: NamedModule, args: tuple[object, ...], output: object, training: bool | None, is_outermost: bool
    ) -> None:
        if training is None or not self._capture.sink.native.active or _compat.is_tracing():
            return
        tensors = [output] if isinstance(output, torch.Tensor) else [tensor for _, tensor in tensors_in(output)]
        self._capture.sink.record(
            named.name,
            tensors,
            Kind.OUTPUT,
            "recompute" if _hooks.in_backward() else "forward",
            type=named.type,
            inputs=self._flow.sources(tensors, args, named.parameters.values(), named.is_plain_layer),
            scope=named.path,
            lines=_native.source_lines(),
            graph="" if _hooks.in_backward() else self._graph,
            meaning=Meaning(
                Effect.MODULE, Role.MODEL_OUTPUT * is_outermost, training=Flag.YES if training else Flag.NO
            ),
        )
        self._flow.add(named.name, tensors)

    def carried_gradients(self) -> None:
        """Only the probe looks for those."""

    def reduced_gradients(self) -> None:
        """That of a DTensor has been reduced by the time of its hook."""
        for name, scope, part in self._capture.distribution.reduced_gradients(of_dtensors=False):
            self._capture.gradient(name, scope, part)

    def begin_tentative(self) -> bool:
        if self._calls_at_mark is not None:
            return False
        self._calls_at_mark = self._flow.calls.copy()
        self._capture.sink.native.begin_tentative()
        return True

    def end_tentative(self, graph: str | None, calls: int = 0) -> None:
        calls_at_mark, self._calls_at_mark = self._calls_at_mark, None
        if graph is None or calls_at_mark is None:
            self._capture.sink.native.keep_tentative()
        elif self._capture.sink.native.drop_tentative(graph, calls):
            self._flow.rewind(calls_at_mark)

    def watch(self, how: int) -> None:
        pass

    def record_update(self, number: int, optimizer: KnownOptimizer | None) -> None:
        self._capture.gradients_for(number)
        name, kind, settings = describe_update(number, optimizer)
        meaning, lines = Meaning(Effect.UPDATE, optimizer=number), _native.source_lines()
        self._capture.sink.record(
            name, [], phase="optimizer", type=kind, lines=lines, arguments=settings, meaning=meaning
        )

    def enter_optimizer(self, name: str) -> None:
        pass

    def keep_for_trigger(self) -> None:
        self._capture.record_members(self._capture.members.before_update())

    def leave_optimizer(self) -> None:
        pass

    def held_tensors(self, *, in_model_call: bool = True, early: bool = False) -> None:
        if not self._has_held_tensors:
            self._has_held_tensors = True
            self._capture.held_tensors()

    def end_graph(self) -> None:
        return None

    def note_replay(self, writes: object) -> None:
        pass

    def close(self) -> None:
        pass
