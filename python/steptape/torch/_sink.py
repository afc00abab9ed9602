"""Hands tensors to the recorder from Python, wherever they lie."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch

from .. import _native
from .._kinds import Kind
from ._distribution import Distribution
from ._hidden import hidden
from ._names import Member
from ._parts import Local, local_of
from ._tensors import deferred_memory, memory_of_part, torch_memory
from ._transfers import Transfers, stream_id

_NO_ID = -1
_NO_FORWARD = ("", -1)


class Sink:
    def __init__(self, native: _native.Recorder, distribution: Distribution, *, force_device_path: bool) -> None:
        self.native = native
        self.distribution = distribution
        self.transfers = Transfers(native)
        self.defers_cpu_tensors = force_device_path
        self._devices = ("cuda", "xpu", "cpu") if force_device_path else ("cuda", "xpu")

    def defers(self, tensor: torch.Tensor) -> bool:
        """Whether it is summarised where it lies. Devices without float64 or streams are not."""
        return (self.defers_cpu_tensors or not tensor.is_cpu) and tensor.device.type in self._devices

    def parameters_before(self, parameters: Sequence[Member]) -> None:
        with hidden():
            for name, scope, parameter in parameters:
                self.record(f"{name}.before", [self.distribution.part(name, parameter)], Kind.BEFORE, scope=scope)

    def record(
        self,
        name: str,
        tensors: Sequence[torch.Tensor | Local],
        kind: int = Kind.OUTPUT,
        phase: str = "forward",
        *,
        type: str = "",
        inputs: Sequence[tuple[str, int]] = (),
        forward: tuple[str, int] = _NO_FORWARD,
        scope: str = "",
        source: str = "",
        graph: str = "",
    ) -> None:
        if len(tensors) == 1 and self._reads_plainly(tensor := tensors[0]):  # Nearly all, so it is kept short.
            where = (scope, source, graph, "cpu")
            self.native.op(name, type, inputs, (torch_memory(tensor),), _NO_ID, _NO_ID, phase, forward, where, kind)
            return
        memories, read, stream, device = [], [], _NO_ID, ""
        for given in tensors:
            part = given if isinstance(given, Local) else local_of(given) if self.distribution.active else None
            local: Any = part.tensor if part else given
            if deferred := self.defers(local):
                stream = stream_id(local.device)
            if part:
                memories.append(memory_of_part(part, deferred=deferred))
            else:
                memories.append(deferred_memory(local) if deferred else torch_memory(local))
            read.append(local)
            device = device or ("cpu" if local.is_cpu else str(local.device))
        where = (scope, source, graph, device)
        receipts = self.native.op(name, type, inputs, memories, stream, _NO_ID, phase, forward, where, kind)
        for local, receipt in zip(read, receipts, strict=False):
            if receipt[2]:
                self.transfers.start(local, receipt)

    def _reads_plainly(self, tensor: torch.Tensor | Local) -> TypeGuard[torch.Tensor]:
        return not (self.defers_cpu_tensors or self.distribution.active or isinstance(tensor, Local)) and tensor.is_cpu
