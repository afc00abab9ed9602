"""Finds the step at which a resumed script goes on, from the weights with which it starts."""

import os
from typing import NamedTuple

import torch

from .. import _arrays, _native
from .._kinds import Flag, Role
from .._read.trace import Trace
from ..errors import Error
from ._distributed.distribution import Distribution
from ._hidden import hidden
from ._model.members import Members
from ._model.names import ModelNames
from ._model.optimizers import KnownOptimizer
from ._model.parts import Local

# Enough tensors to tell one step from the next. Each is copied to the host once.
_MAX_TENSORS = 16
_MAX_BYTES_OF_TENSOR = 256 << 20

_Tensors = list[tuple[str, torch.Tensor]]


class Resume(NamedTuple):
    start_step: int
    attempt: int | None  # The one that it resumes, if this rank has it.


def find(path: str | os.PathLike[str], rank: int, names: ModelNames, optimizers: list[KnownOptimizer]) -> Resume | None:
    """Looks in this rank's own steps, and then in the lowest rank's: a replica has the same weights."""
    if not optimizers or not os.path.isdir(path):
        return None
    held = Members(names, optimizers, Distribution(names)).held(with_optimizer_state=True)
    tensors = [(facts, part.tensor if isinstance(part, Local) else part) for facts, part in held]
    parameters = [(f.name, t) for f, t in tensors if f.optimizer >= 0 and (f.trainable == Flag.YES or t.requires_grad)]
    state = [(f.name, t) for f, t in tensors if f.owner and f.role != Role.MASTER_WEIGHT]
    fingerprints = None
    for wanted in (rank, None):
        try:
            trace = Trace(path, rank=wanted)
        except Error:
            continue
        if wanted is None and trace._native.rank == rank:
            continue
        fingerprints = fingerprints or (_fingerprints(parameters), _fingerprints(state))
        found = trace._native.find_step_with_state(*fingerprints) or _by_update_count(trace, state)
        if found:
            return Resume(found[1] + 1, found[0] if wanted == rank else None)
    return None


def _fingerprints(members: _Tensors) -> dict[str, int]:
    usable = [
        (name, tensor)
        for name, tensor in members
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not tensor.is_meta
        and 0 < tensor.numel() * tensor.itemsize <= _MAX_BYTES_OF_TENSOR
    ]
    sample = usable[:: -(-len(usable) // _MAX_TENSORS) or 1]
    with hidden():
        return {name: _native.fingerprint(_arrays.memory_of(tensor.detach().cpu())) for name, tensor in sample}


def _by_update_count(trace: Trace, state: _Tensors) -> tuple[int, int] | None:
    """A script that is killed just after it saves a checkpoint never writes that step.

    An optimizer that counts its updates, as Adam does, then shows that it is one ahead of the last written step.
    Any other shows by its state that the run is resumed, and the journal has the step of the last update.
    """
    last = trace.attempts[-1]
    if last.state != "died" or not last.steps or not last.threads or not state:
        return None
    counter = next((member for member in state if member[0].endswith(".opt.step") and member[1].numel() == 1), None)
    if counter is None:
        step, position = last.steps[-1] + 1, last.threads[0]
        has_every_step = last.steps == list(range(last.steps[0], step)) and not trace.evicted
        return (
            (last.number, step) if has_every_step and (position.step, position.phase) == (step, "optimizer") else None
        )
    try:
        recorded = trace.tensor(counter[0], last.steps[-1], rank=trace._native.rank).summary.max
    except Error:
        return None
    with hidden():
        step = last.steps[-1] + int(counter[1].item() - recorded)
    reached = last.threads[0].step
    return (last.number, step) if isinstance(reached, int) and last.steps[-1] < step <= reached else None
