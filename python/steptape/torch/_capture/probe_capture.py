"""Both levels, through the probe. Python tells it about modules and optimizers, and names the parameters.

At level "ops" the probe also hears of every op. At level "modules" it does so only in a distributed run, to find the
collectives.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection
from typing import Any

import torch

from ... import _native
from ..._kinds import Keep, Kind, ScopeKind
from ..._messages import warn_once
from ..._write.recorder import RecorderStats
from .._compiled import regions
from .._compiled.calls import Caller, GraphCalls
from .._distributed.distribution import Distribution
from .._model.members import Member, Members
from .._model.names import NamedModule
from .._model.optimizers import KnownOptimizer, describe_update
from .._model.parts import local_of
from .._model.tensors import named_inputs, tensors_in
from . import probe_library
from .custom_ops import CustomOps
from .rerunnable import RerunPolicy
from .sink import Sink

_Listed = tuple[_native.MemberNames, list[object]]
_owners = itertools.count()


class _Listener:
    """Torch calls the probe only while one of these is on."""

    def __init__(self) -> None:
        self._ops = self._backward = False

    def switch(self, *, ops: bool, backward: bool) -> None:
        if ops != self._ops or backward != self._backward:
            _native.add_probe_listeners(ops - self._ops, backward - self._backward)
            self._ops, self._backward = ops, backward


class _Listing:
    """Some members, as the probe takes them. It runs in every step, so it lists them anew only if they have changed."""

    def __init__(self, members: Members, find: Callable[[], list[Member]], *, with_optimizer_state: bool) -> None:
        self._members = members
        self._find = find
        self._with_optimizer_state = with_optimizer_state
        self._identities = [-1]
        self._names: _native.MemberNames | None = None

    @property
    def is_plain(self) -> bool:
        """As of the last `now`. Otherwise they are sharded or lazy, and change in place, so nothing is remembered."""
        return self._names is not None

    def now(self) -> _Listed:
        names = self._members.names
        values = names.held_values(with_optimizer_state=self._with_optimizer_state)
        identities = [*map(id, values), names.version, self._members.is_distributed]
        if self._names is None or identities != self._identities:
            self._identities, self._names = identities, None
            if not self._members.are_plain():
                return _listed(self._find())
            places = {id(value): index for index, value in enumerate(values)}
            self._names = _native.MemberNames([(facts, places[id(tensor)]) for facts, tensor in self._find()])
        return self._names, values


def _listed(members: list[Member]) -> _Listed:
    return _native.MemberNames([(facts, index) for index, (facts, _) in enumerate(members)]), [m[1] for m in members]


class ProbeCapture:
    def __init__(
        self,
        sink: Sink,
        members: Members,
        distribution: Distribution,
        rerun: RerunPolicy | None,
        caller: Caller,
        *,
        records_ops: bool,
        optimizer_temporaries: bool,
    ) -> None:
        self.sink = sink
        self.members = members
        self.distribution = distribution
        self.rerun = rerun
        self.records_ops = records_ops
        owner = next(_owners)
        probe_library.sinks[owner] = sink
        self.session = _native.ProbeSession(
            sink.native, owner, sink.summarizers["cpu"], sink.summarizers["cuda"], records_ops
        )
        self.optimizer_temporaries = optimizer_temporaries and records_ops
        self.read_by_ops, self.held = (
            _Listing(members, functools.partial(find, with_optimizer_state=with_state), with_optimizer_state=with_state)
            for find, with_state in ((members.read_by_ops, self.optimizer_temporaries), (members.held, records_ops))
        )
        self._watcher = _Listener()
        self._custom_ops = CustomOps()
        graphs = GraphCalls(members.names, caller, records_ops=records_ops)
        self._detach_from_graphs = regions.attach(graphs)

    def initial_state(self) -> None:
        with contextlib.closing(ProbeStep(self)) as step:
            step.held_tensors()

    def begin_step(self, number: int, *, just_recorded: bool) -> ProbeStep:
        self._refresh()
        if self.rerun is None:
            return ProbeStep(self)
        return ProbeStep(self, self.rerun.begin_step(number, self.stats(), just_recorded=just_recorded))

    def begin_unrecorded(self) -> ProbeStep:
        step = ProbeStep(self)
        step.listen(False)
        return step

    def begin_graphs(self) -> ProbeStep:
        self._refresh()
        return ProbeStep(self, is_capture=True)

    def _refresh(self) -> None:
        if self.records_ops:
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
        _native.join_step(None, "")

    def close(self) -> None:
        self._watcher.switch(ops=False, backward=False)
        self.session.follow_ranks(False)
        self._custom_ops.restore()
        self._detach_from_graphs()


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
        self._updated = self._watching = False
        self._listening = True
        if self._state and rerun_request:
            names, values = self._state
            self._step.begin_recipe(names, values, *rerun_request)
            self._settings = rerun_request[-1]
        self._listener.switch(ops=self._records_ops, backward=True)

    def join(self, graph: str = "") -> None:
        _native.join_step(self._step, graph)

    def listen(self, on: bool) -> None:
        self._step.listen(on)
        self._listening = on
        self._listener.switch(ops=(on and self._records_ops) or self._watching or self._state is not None, backward=on)

    def follow_members(self) -> None:
        self._began_with = self._capture.read_by_ops.now()
        self._step.declare(*self._began_with)

    def add_to_state(self, earlier: Collection[str]) -> None:
        if not self._state or self._updated:
            return
        held = self._capture.members.held(with_optimizer_state=False)
        new = [(facts, tensor) for facts, tensor in held if (facts.owner or facts.name) not in earlier]
        self._step.begin_recipe(*_listed(new), Keep.ALL, Keep.ALL, False, self._settings)

    def inputs(self, args: tuple[object, ...], kwargs: object) -> None:
        for name, tensor in named_inputs(args, kwargs):
            _native.record_tensor(
                Kind.INPUT, name, "", local_of(tensor) if self._distribution.active else tensor, tensor
            )

    def enter(self, named: NamedModule) -> None:
        _native.enter_scope(ScopeKind.MODULE, named.name, named.path, named.type)

    def leave(
        self, named: NamedModule, args: tuple[object, ...], output: object, training: bool | None, is_outermost: bool
    ) -> None:
        if training is None:
            return _native.leave_scope(ScopeKind.MODULE)
        results: list[Any] = [output] if type(output) is torch.Tensor else [t for _, t in tensors_in(output)]
        parts = [*map(local_of, results)] if self._distribution.active else results
        arguments = None if self._records_ops else args
        return _native.leave_module(
            named.name,
            named.type,
            named.path,
            named.is_plain_layer,
            training,
            is_outermost,
            results,
            parts,
            arguments,
            named.parameters,
        )

    def carried_gradients(self) -> None:
        for name, scope, part in self._distribution.carried_gradients():
            _native.record_carried(name, scope, part)

    def reduced_gradients(self) -> None:
        for name, scope, part in self._distribution.reduced_gradients(of_dtensors=True):
            _native.record_tensor(Kind.GRADIENT, name, scope, part, part)

    def begin_tentative(self) -> bool:
        return self._step.begin_tentative()

    def end_tentative(self, graph: str | None, calls: int = 0) -> None:
        self._step.keep_tentative() if graph is None else self._step.drop_tentative(graph, calls)

    def watch(self, how: int) -> None:
        is_plain = self._capture.read_by_ops.is_plain
        self._step.watch(*(self._began_with if is_plain else _listed(self._capture.members.weights())), how)
        self._watching = True
        self.listen(self._listening)

    def record_update(self, number: int, optimizer: KnownOptimizer | None) -> None:
        is_plain = self._capture.read_by_ops.is_plain
        members = self._began_with if is_plain else _listed(self._capture.members.gradients(number))
        self._step.record_update(*members, number, *describe_update(number, optimizer))

    def enter_optimizer(self, name: str) -> None:
        self.listen(self._capture.optimizer_temporaries)
        self.join()
        _native.enter_scope(ScopeKind.OPTIMIZER, name, "", "")

    def keep_for_trigger(self) -> None:
        if self._snapshot_for_trigger():
            return
        self._step.record_members(*_listed(self._capture.members.before_update()), False, False)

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

    def held_tensors(self, *, in_model_call: bool = True, early: bool = False) -> None:
        if self._state and not self._updated and self._capture.sink.native.wants_parameters_before:
            self._snapshot_for_trigger()
        self._step.record_members(*self._capture.held.now(), in_model_call, early)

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
