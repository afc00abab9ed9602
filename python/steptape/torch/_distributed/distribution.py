"""Follows what torch.distributed does with a recording's models."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ... import _native
from ..._placement import Placement
from .. import _compat
from .._model.names import ModelNames
from .._model.parts import Local, is_dtensor, local_of
from .._model.tensors import tensors_in


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def ranks_of_group(name: str, peer: int) -> str:
    """Those of a process group, or with a `peer` in it, that one and this. "" if the group is not known."""
    try:
        ranks = dist.get_process_group_ranks(_compat.process_group_named(name))
        return _native.rank_text(ranks if peer < 0 else sorted({ranks[peer], dist.get_rank()}))
    except (RuntimeError, LookupError, ValueError):
        return ""


def _state_of(tensor: torch.Tensor) -> tuple[int, int]:
    return id(tensor), _compat.version_of(tensor)


class Distribution:
    """Gives tensors their placements. A DTensor has its own, and DDP makes its parameters copies."""

    def __init__(self, names: ModelNames) -> None:
        self.active = False
        self._names = names
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._copies: dict[str, tuple[str, weakref.ref[DistributedDataParallel]]] = {}  # By parameter.
        self._before_backward: dict[str, tuple[int, int]] = {}  # Each copy's gradient, and its version.
        self._reduced: dict[str, tuple[weakref.ref[torch.Tensor], int]] = {}  # The same, as they were last recorded.
        self._used: dict[str, weakref.ref[torch.Tensor]] = {}  # Those of them that the last update has used.
        self._last_backward = -1
        self.refresh()

    def refresh(self) -> None:
        if not self.active and is_distributed():
            self.active = True
            self._names.follow_sharding()
            for module in self._names.modules():
                self._take_in(module)

    def before_call(self, model: nn.Module) -> None:
        """The recording may have been given only what DDP wraps."""
        self._take_in(model)
        self._take_in(_compat.active_ddp_module())

    def around_backward_of(self, output: object, first: Callable[[], None], then: Callable[[], None]) -> None:
        """Calls `first` as a backward pass reaches `output`, and `then` once it and its reductions have ended."""
        queue = _compat.after_this_backward_pass

        @_compat.uncompiled
        def hook(gradients: object) -> None:
            if self._last_backward != (backward := _compat.backward_pass_id()):
                self._last_backward = backward
                self._before_backward = {
                    name: _state_of(parameter.grad)
                    for name, _, parameter in (self._names.parameters() if self._copies else ())
                    if parameter.is_leaf and parameter.grad is not None
                }
                if self._used:
                    first()
                queue(lambda: queue(then))  # Theirs are queued later than this, but before the pass ends.

        for _, tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(hook)

    def part(self, name: str, tensor: torch.Tensor) -> torch.Tensor | Local:
        """Of a buffer, or of a parameter, its reduced gradient or its optimizer state."""
        if not self.active:
            return tensor
        local = local_of(tensor)
        copies = self._copies.get(name)
        return local._replace(placement=copies[0]) if copies and not local.placement and copies[1]() else local

    def reduced_gradients(self, *, of_dtensors: bool) -> Iterator[tuple[str, str, Local]]:
        """Each with its parameter's name and scope."""
        for name, scope, parameter in self._names.parameters():
            if not parameter.is_leaf or (gradient := parameter.grad) is None:
                continue
            if is_dtensor(gradient) or self._was_reduced_by_ddp(name, gradient):
                self._reduced[name] = weakref.ref(gradient), _compat.version_of(gradient)
                if of_dtensors or not is_dtensor(gradient):
                    yield (
                        name,
                        scope,
                        local_of(gradient) if is_dtensor(gradient) else Local(gradient, self._copies[name][0]),
                    )

    def note_update(self) -> None:
        self._used = {name: reference for name, (reference, _) in self._reduced.items() if is_dtensor(reference())}

    def carried_gradients(self) -> Iterator[tuple[str, str, Local]]:
        """FSDP adds to its shards after autograd is done, so the probe does not see that."""
        self._used = {name: reference for name, reference in self._used.items() if reference() is not None}
        for name, scope, parameter in self._names.parameters() if self._used else ():
            if name in self._used and (gradient := parameter.grad) is not None and self._used[name]() is gradient:
                yield name, scope, local_of(gradient)

    def has_changed_since_reduction(self, name: str, gradient: torch.Tensor) -> bool | None:
        """None if this is no gradient that `reduced_gradients` has given."""
        reduced, version = self._reduced.get(name, (None, 0))
        return version != _compat.version_of(gradient) if reduced and reduced() is gradient else None

    def _was_reduced_by_ddp(self, name: str, gradient: torch.Tensor) -> bool:
        if name not in self._copies or self._before_backward.get(name) == _state_of(gradient):
            return False
        return _compat.ddp_reduces_this_call(self._copies[name][1]())

    def _take_in(self, module: Any) -> None:
        if not isinstance(module, DistributedDataParallel) or module in self._wrappers:
            return
        self._wrappers.add(module)
        text = Placement("B", dist.get_process_group_ranks(module.process_group)).text
        ignored = module.parameters_to_ignore
        shared = {id(parameter) for name, parameter in module.module.named_parameters() if name not in ignored}
        for name, _, parameter in self._names.parameters():
            if id(parameter) in shared:
                self._copies[name] = (text, weakref.ref(module))
