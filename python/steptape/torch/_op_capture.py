"""Level "ops". The probe records every op. Python tells it about modules and optimizers, and names the parameters."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from .. import _native
from .._kinds import Kind, Phase, ScopeKind
from .._recorder import RecorderStats
from . import _compiled, _probe
from ._custom_ops import CustomOps
from ._distribution import Distribution
from ._names import ModelNames, NamedModule
from ._optimizers import KnownOptimizer, describe_settings
from ._parts import local_of
from ._rerunnable import RerunPolicy
from ._sink import Sink
from ._tensors import named_inputs, tensors_in

_owners = itertools.count()


class _Listener:
    """Torch calls the probe only while one of these is on."""

    def __init__(self) -> None:
        self._on = False

    def switch(self, on: bool) -> None:
        was_on, self._on = self._on, on
        if on != was_on:
            _native.add_probe_listeners(1 if on else -1)


class _Members:
    """Finds the tensors that outlive a step. It runs in every step, so it names them anew only if they have changed."""

    def __init__(self, names: ModelNames, distribution: Distribution, *, with_optimizer_state: bool) -> None:
        self._names = names
        self._distribution = distribution
        self._with_optimizer_state = with_optimizer_state
        self._known: tuple[list[int], _native.MemberNames] = ([-1], _native.MemberNames([]))

    def now(self) -> tuple[_native.MemberNames, list[object]]:
        if self._distribution.active:
            members = self._all()
            fields = [(name, scope, index, kind, phase) for index, (name, scope, _, kind, phase) in enumerate(members)]
            return _native.MemberNames(fields), [self._distribution.part(member[0], member[2]) for member in members]
        values = self._names.held_values(with_optimizer_state=self._with_optimizer_state)
        identities, (known_identities, names) = [*map(id, values), self._names.version], self._known
        if identities != known_identities:
            places = {id(value): index for index, value in enumerate(values)}
            names = _native.MemberNames(
                [(name, scope, places[id(t)], kind, phase) for name, scope, t, kind, phase in self._all()]
            )
            self._known = (identities, names)
        return names, values

    def _all(self) -> list[tuple[str, str, torch.Tensor, int, int]]:
        parameters = self._names.parameters()
        groups = [(parameters, Kind.PARAMETER, Phase.OPTIMIZER), (self._names.buffers(), Kind.STATE, Phase.FORWARD)]
        if self._with_optimizer_state:
            groups.append((self._names.optimizer_state(parameters), Kind.STATE, Phase.OPTIMIZER))
        return [(*member, kind, phase) for members, kind, phase in groups for member in members]


class OpCapture:
    def __init__(
        self, sink: Sink, names: ModelNames, rerun: RerunPolicy | None, *, optimizer_temporaries: bool
    ) -> None:
        self.sink = sink
        self.names = names
        self.rerun = rerun
        owner = next(_owners)
        _probe.sinks[owner] = sink
        self.session = _native.ProbeSession(sink.native, owner, sink.defers_cpu_tensors)
        self.optimizer_temporaries = optimizer_temporaries
        self.read_by_ops = _Members(names, sink.distribution, with_optimizer_state=optimizer_temporaries)
        self.held = _Members(names, sink.distribution, with_optimizer_state=True)
        self._watcher = _Listener()
        self._custom_ops = CustomOps()
        _compiled.attach()

    def initial_state(self) -> None:
        OpStep(self, None).end(with_held=True)

    def begin_step(self, number: int, *, just_recorded: bool) -> OpStep:
        _compiled.refresh()
        self._custom_ops.refresh()
        if self.sink.distribution.active:
            self.session.follow_ranks(True)
        if self.rerun is None:
            return OpStep(self, None)
        return OpStep(self, self.rerun.begin_step(number, self.stats(), just_recorded=just_recorded))

    def stats(self) -> RecorderStats:
        return RecorderStats(*self.sink.native.stats())

    def follow_members(self) -> None:
        pass

    def watch(self, on: bool) -> None:
        self._watcher.switch(on or self.sink.distribution.active)  # A job may hang in a step that is not recorded.

    def leave_steps(self) -> None:
        _native.join_step(None, False)

    def close(self) -> None:
        self._watcher.switch(False)
        self.session.follow_ranks(False)
        self._custom_ops.restore()
        _compiled.detach()


class OpStep:
    def __init__(self, capture: OpCapture, rerun_request: tuple[int, int, bool, str] | None) -> None:
        self._capture = capture
        self._distribution = capture.sink.distribution
        self._step = _native.ProbeStep(capture.session)
        self._listener = _Listener()
        self.follow_members()
        self._state = capture.held.now() if rerun_request else None  # What a rerunnable step began with.
        self._updated = False
        if self._state and rerun_request:
            names, values = self._state
            self._step.begin_recipe(names, values, *rerun_request)
        self._listener.switch(True)

    def join(self, *, evaluating: bool = False) -> None:
        _native.join_step(self._step, evaluating)

    def listen(self, on: bool) -> None:
        self._step.listen(on)
        self._listener.switch(on or self._state is not None or self._distribution.active)

    def follow_members(self) -> None:
        self._began_with = self._capture.read_by_ops.now()
        self._step.declare(*self._began_with)

    def inputs(self, args: tuple[object, ...], kwargs: object) -> None:
        for name, tensor in named_inputs(args, kwargs):
            _native.record_tensors(
                Kind.INPUT, name, "", "", [local_of(tensor) if self._distribution.active else tensor], False
            )

    def enter(self, named: NamedModule) -> None:
        _native.enter_scope(ScopeKind.MODULE, named.name, named.path)

    def leave(self, named: NamedModule, args: tuple[object, ...], output: object, with_output: bool) -> None:
        _native.leave_scope(ScopeKind.MODULE)
        if with_output:
            tensors: list[Any] = [output] if isinstance(output, torch.Tensor) else [t for _, t in tensors_in(output)]
            if self._distribution.active:
                tensors = [*map(local_of, tensors)]
            _native.record_tensors(Kind.OUTPUT, named.name, named.type, named.path, tensors, named.is_plain_layer)

    def reduced_gradients(self) -> None:
        for name, scope, part in self._distribution.reduced_gradients(of_dtensors=True):
            _native.record_tensors(Kind.GRADIENT, f"{name}.grad", "", scope, [part], False)

    def enter_optimizer(self, name: str, optimizer: KnownOptimizer) -> None:
        self._step.record_update(*self._began_with, name, optimizer.kind, describe_settings(optimizer))
        self.listen(self._capture.optimizer_temporaries)
        self.join()
        _native.enter_scope(ScopeKind.OPTIMIZER, name, "")

    def keep_for_trigger(self) -> None:
        if not self._snapshot_for_trigger():
            self._capture.sink.parameters_before(self._capture.names.parameters())

    def _snapshot_for_trigger(self) -> bool:
        if not self._state or not self._capture.rerun or not self._capture.rerun.serves(self._capture.stats().triggers):
            return False
        self._step.keep_untouched(*self._state)
        return True

    def leave_optimizer(self) -> None:
        _native.leave_scope(ScopeKind.OPTIMIZER)
        self._updated = True
        if self._state:
            self._step.seal_parameters(*self._state)

    def held_tensors(self) -> None:
        if self._state and not self._updated and self._capture.sink.native.wants_parameters_before:
            self._snapshot_for_trigger()
        self._step.record_members(*self._capture.held.now())

    def end(self, *, with_held: bool) -> None:
        try:
            if with_held:
                self.held_tensors()
        finally:
            self._listener.switch(False)
            self._step.end()
