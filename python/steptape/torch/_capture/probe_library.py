"""Loads the probe, and passes on what it asks of Python."""

import functools
import os
import weakref

import torch

from ... import _native
from ...errors import FileError
from .. import _compat, _hooks
from .._distributed.distribution import ranks_of_group
from .build import ProbeUnavailable, probe_path
from .sink import Sink

sinks: weakref.WeakValueDictionary[int, Sink] = weakref.WeakValueDictionary()  # By the probe's `owner`.


@functools.cache
def load() -> str | None:
    """Returns why it cannot be loaded, or None. It tries once in a process."""
    if not _compat.has_tensor_handles:
        return "this release of PyTorch does not give the addresses of its tensors"
    try:
        try:
            _load(rebuild=False)
        except FileError:  # The cached file is damaged, or comes from another system.
            _load(rebuild=True)
    except OSError as error:
        return f"the probe cannot be loaded: {error}"
    except ProbeUnavailable as error:
        return str(error)
    return None


def _load(*, rebuild: bool) -> None:
    path = os.fsencode(probe_path(rebuild=rebuild))
    _native.load_probe(
        path, torch.Tensor, _defer, _hooks.backward_begins, _hooks.before_write, _compat.uncompiled(ranks_of_group)
    )


@_compat.uncompiled
def _defer(owner: int, handle: int, step: int, row: int, owed: int) -> None:
    if sink := sinks.get(owner):
        sink.portable.start(_compat.tensor_of_capsule(_native.tensor_capsule(handle)), (step, row, owed))
