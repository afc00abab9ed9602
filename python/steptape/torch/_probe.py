"""Loads the probe, and passes on what it asks of Python."""

import functools
import os
import weakref

import torch

from .. import _native
from ..errors import FileError
from . import _hooks
from ._build import ProbeUnavailable, probe_path
from ._distribution import ranks_of_group
from ._sink import Sink

sinks: weakref.WeakValueDictionary[int, Sink] = weakref.WeakValueDictionary()  # By the probe's `owner`.


@functools.cache
def load() -> str | None:
    """Returns why it cannot be loaded, or None. It tries once in a process."""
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
    _native.load_probe(path, _defer, _hooks.backward_begins, _hooks.uncompiled(ranks_of_group))


@_hooks.uncompiled
def _defer(owner: int, handle: int, step: int, row: int, owed: int) -> None:
    if sink := sinks.get(owner):
        sink.transfers.start(torch._C._wrap_tensor_impl(_native.tensor_capsule(handle)), (step, row, owed))  # type: ignore[attr-defined]
