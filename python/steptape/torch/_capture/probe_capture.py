"""Both levels, through the probe. Python tells it about modules and optimizers, and names the parameters.

At level "ops" the probe also hears of every op. At level "modules" it does so only in a distributed run, to find the
collectives.
"""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ... import _native
from ..._kinds import Kind, Phase, ScopeKind
from ..._messages import warn_once
from ..._write.recorder import RecorderStats
from .._compiled import regions
from .._distributed.distribution import Distribution
from .._model.names import ModelNames, NamedModule
from .._model.optimizers import KnownOptimizer, describe_settings
from .._model.parts import Local, local_of
from .._model.tensors import NOT_INITIALISED, named_inputs, tensors_in
from . import probe_library
from .custom_ops import CustomOps
from .rerunnable import RerunPolicy
from .sink import Sink

_Member = tuple[str, str, torch.Tensor, int, int]  # Name, scope, tensor, kind and phase.
_owners = itertools.count()


class _Listener:
    """Torch calls the probe only while one of these is on."""

    def __init__(self) -> None:
        self._ops = self._backward = False

    def switch(self, *, ops: bool, backward: bool) -> None:
        if ops != self._ops or backward != self._backward:
            _native.add_probe_listeners(ops - self._ops, backward - self._backward)
            self._ops, self._backward = ops, backward


class _Members:
    """Finds the tensors that outlive a step. It runs in every step, so it names them anew only if they have changed."""

    def __init__(self, names: ModelNames, distribution: Distribution, *, with_optimizer_state: bool) -> None:
        self._names = names
        self._distribution = distribution
        self._with_optimizer_state = with_optimizer_state
        self._known: tuple[list[int], _native.MemberNames] = ([-1], _native.MemberNames([]))

    def now(self) -> tuple[_native.MemberNames, list[object]]:
        if self._distribution.active:
            return self._as_parts(self._all())
        values = self._names.held_values(with_optimizer_state=self._with_optimizer_state)
        identities, (known_identities, names) = [*map(id, values), self._names.version], self._known
        if identities == known_identities:
            return names, values
        members = self._all()
        if any(is_lazy(member[2]) for member in members):
            return self._as_parts(members)
        places = {id(value): index for index, value in enumerate(values)}
        names = _native.MemberNames(
            [(name, scope, places[id(t)], kind, phase) for name, scope, t, kind, phase in members]
        )
        self._known = (identities, names)
        return names, values

    def _as_parts(self, members: list[_Member]) -> tuple[_native.MemberNames, list[object]]:
        """For sharded and lazy tensors. They change in place, so nothing is remembered of them."""
        fields = [(name, scope, index, kind, phase) for index, (name, scope, _, kind, phase) in enumerate(members)]
        return _native.MemberNames(fields), [self._part(member[0], member[2]) for member in members]

    def _part(self, name: str, tensor: torch.Tensor) -> torch.Tensor | Local:
        return Local(tensor, skipped=NOT_INITIALISED) if is_lazy(tensor) else self._distribution.part(name, tensor)

    def _all(self) -> list[_Member]:
        parameters = self._names.parameters()
        groups = [(parameters, Kind.PARAMETER, Phase.OPTIMIZER), (self._names.buffers(), Kind.STATE, Phase.FORWARD)]
        if self._with_optimizer_state:
            groups.append((self._names.optimizer_state(parameters), Kind.STATE, Phase.OPTIMIZER))
        return [(*member, kind, phase) for members, kind, phase in groups for member in members]


class ProbeCapture:
    def __init__(
        self,
        sink: Sink,
        names: ModelNames,
        distribution: Distribution,
        rerun: RerunPolicy | None,
        *,
        records_ops: bool,
        optimizer_temporaries: bool,
    ) -> None:
        self.sink = sink
        self.names = names
        self.distribution = distribution
        self.rerun = rerun
        self.records_ops = records_ops
        owner = next(_owners)
        probe_library.sinks[owner] = sink
        self.session = _native.ProbeSession(
            sink.native, owner, sink.summarizers["cpu"], sink.summarizers["cuda"], records_ops
        )
        self.optimizer_temporaries = optimizer_temporaries and records_ops
        self.read_by_ops = _Members(names, distribution, with_optimizer_state=self.optimizer_temporaries)
        self.held = _Members(names, distribution, with_optimizer_state=records_ops)
        self._watcher = _Listener()
        self._custom_ops = CustomOps()
        if records_ops:
            regions.attach()

    def initial_state(self) -> None:
        with contextlib.closing(ProbeStep(self)) as step:
            step.held_tensors()

    def begin_step(self, number: int, *, just_recorded: bool) -> ProbeStep:
        self._refresh()
        if self.rerun is None:
            return ProbeStep(self)
        return ProbeStep(self, self.rerun.begin_step(number, self.stats(), just_recorded=just_recorded))

    def begin_graphs(self) -> ProbeStep:
        self._refresh()
        return ProbeStep(self, is_capture=True)

    def _refresh(self) -> None:
        if self.records_ops:
            regions.refresh()
            self._custom_ops.refresh()
        if self.distribution.active:
            self.session.follow_ranks(True)

    def stats(self) -> RecorderStats:
        return RecorderStats(*self.sink.native.stats())

    def follow_members(self) -> None:
        pass

    def watch(self, on: bool) -> None:
        # A job may hang at a collective in a step that is not recorded.
        self._watcher.switch(ops=self.distribution.active or (on and self.records_ops), backward=on)

    def leave_steps(self) -> None:
        _native.join_step(None, False)

    def close(self) -> None:
        self._watcher.switch(ops=False, backward=False)
        self.session.follow_ranks(False)
        self._custom_ops.restore()
        if self.records_ops:
            regions.detach()


class ProbeStep:
    def __init__(
        self,
        capture: ProbeCapture,
        rerun_request: tuple[int, int, bool, str] | None = None,
        *,
        is_capture: bool = False,
    ) -> None:
        self._capture = capture
        self._distribution = capture.distribution
        self._records_ops = capture.records_ops
        self._step = _native.ProbeStep(capture.session, is_capture)
        self._listener = _Listener()
        self.follow_members()
        self._state = capture.held.now() if rerun_request else None  # What a rerunnable step began with.
        self._updated = False
        if self._state and rerun_request:
            names, values = self._state
            self._step.begin_recipe(names, values, *rerun_request)
        self._listener.switch(ops=self._records_ops, backward=True)

    def join(self, *, evaluating: bool = False) -> None:
        _native.join_step(self._step, evaluating)

    def listen(self, on: bool) -> None:
        self._step.listen(on)
        self._listener.switch(ops=(on and self._records_ops) or self._state is not None, backward=on)

    def follow_members(self) -> None:
        self._began_with = self._capture.read_by_ops.now()
        self._step.declare(*self._began_with)

    def inputs(self, args: tuple[object, ...], kwargs: object) -> None:
        for name, tensor in named_inputs(args, kwargs):
            _native.record_tensor(
                Kind.INPUT, name, "", local_of(tensor) if self._distribution.active else tensor, tensor
            )

    def enter(self, named: NamedModule) -> None:
        _native.enter_scope(ScopeKind.MODULE, named.name, named.path, named.type)

    def leave(self, named: NamedModule, args: tuple[object, ...], output: object, with_output: bool) -> None:
        if not with_output:
            return _native.leave_scope(ScopeKind.MODULE)
        results: list[Any] = [output] if type(output) is torch.Tensor else [t for _, t in tensors_in(output)]
        parts = [*map(local_of, results)] if self._distribution.active else results
        arguments = None if self._records_ops else args
        return _native.leave_module(
            named.name, named.type, named.path, named.is_plain_layer, results, parts, arguments, named.parameters
        )

    def reduced_gradients(self) -> None:
        for name, scope, part in self._distribution.reduced_gradients(of_dtensors=True):
            _native.record_tensor(Kind.GRADIENT, name, scope, part, part)

    def enter_optimizer(self, name: str, optimizer: KnownOptimizer) -> None:
        settings = describe_settings(optimizer) if self._records_ops else ""
        self._step.record_update(*self._began_with, name, optimizer.kind, settings)
        self.listen(self._capture.optimizer_temporaries)
        self.join()
        _native.enter_scope(ScopeKind.OPTIMIZER, name, "", "")

    def keep_for_trigger(self) -> None:
        if self._snapshot_for_trigger():
            return
        parameters = self._capture.names.parameters()
        fields = [
            (f"{name}.before", scope, i, Kind.BEFORE, Phase.FORWARD) for i, (name, scope, _) in enumerate(parameters)
        ]
        parts = [self._distribution.part(name, parameter) for name, _, parameter in parameters]
        self._step.record_members(_native.MemberNames(fields), parts, False)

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

    def held_tensors(self, *, in_model_call: bool = True) -> None:
        if self._state and not self._updated and self._capture.sink.native.wants_parameters_before:
            self._snapshot_for_trigger()
        self._step.record_members(*self._capture.held.now(), in_model_call)

    def end_graph(self) -> _native.GraphWrites:
        return self._step.take_graph_writes()

    def note_replay(self, writes: _native.GraphWrites | None) -> None:
        if self._state:
            warn_once("a step in which a CUDA graph is replayed cannot be rerun")
            self._state = None
        self._step.note_replay(writes)

    def close(self) -> None:
        self._listener.switch(ops=False, backward=False)
        self._step.end()
