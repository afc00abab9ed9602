"""Brings summaries, kept values and logged numbers from a device to the recorder, without waiting for the device."""

import collections
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from .. import _native
from .._arrays import Memory, skipped, unreadable
from . import _device_summary
from ._hidden import hidden
from ._tensors import CAPTURING, capturing_graph, torch_memory

Receipt = tuple[int, int, int]  # Step, row, and what is owed: nothing, a summary or values.
Rows = npt.NDArray[np.int64]

_OWES_VALUES = 2
_MOST_BATCHES_UNDER_WAY = 16  # A host that is further ahead of its device than this waits for it.
_MOST_KEPT_BYTES_UNDER_WAY = 256 << 20  # They lie in pinned memory.


@dataclass
class _Batch:
    """What one device owes. Each payment gets its own share of the rows."""

    device: torch.device
    rows: list[torch.Tensor] = field(default_factory=list)
    payments: list[tuple[int, Callable[[Rows], None]]] = field(default_factory=list)
    streams: dict[int, Any] = field(default_factory=dict)
    on_host: torch.Tensor | None = None
    arrived: Any = None  # An event.


class Transfers:
    """Thread-safe. A step stays open in the recorder until its batch has arrived, as a later step will notice."""

    def __init__(self, native: _native.Recorder) -> None:
        self._native = native
        self._lock = threading.RLock()
        self._gathering: dict[torch.device, _Batch] = {}
        self._under_way: collections.deque[tuple[list[_Batch], Callable[[], None]]] = collections.deque()
        self._kept_bytes = 0
        self._side_streams: dict[torch.device, Any] = {}

    def start(self, tensor: torch.Tensor, receipt: Receipt) -> None:
        """Queues the work on the current stream, behind the op that writes the tensor."""
        if (refusal := _refusal(tensor.device)) is not None:
            self._native.supply_values(receipt, refusal)
            return
        try:
            with hidden():
                if receipt[2] == _OWES_VALUES:
                    copy = tensor.detach().to("cpu", non_blocking=True, copy=True)
                    self._add(tensor.device, [], lambda _: self._pay_values(receipt, copy))
                    self._kept_bytes += copy.nbytes
                else:
                    rows = _device_summary.summary_rows(tensor.detach(), stream_id(tensor.device))
                    if where := self._native.slice_of(receipt):
                        rows.append(_device_summary.share_row(tensor.detach(), *where, stream_id(tensor.device)))
                    self._add(tensor.device, rows, functools.partial(self._pay_summary, receipt, bool(where)))
        except Exception as error:  # Such as a device that is out of memory.
            self._native.supply_values(receipt, unreadable(error))
        if self._kept_bytes > _MOST_KEPT_BYTES_UNDER_WAY:
            self.send(wait=True)

    def log(self, name: str, scalar: torch.Tensor, step: int) -> None:
        if (refusal := _refusal(scalar.device)) is not None:
            self._native.log(name, refusal)
            return
        with hidden():
            row = _device_summary.scalar_row(scalar.detach())
        self._add(scalar.device, [row], lambda rows: self._native.log_scalar(name, rows.view(float)[0, 0], step))

    def send(self, then: Callable[[], None] = lambda: None, *, wait: bool = False) -> None:
        """Starts one transfer for each device. `then` is called once they, and all before them, have been paid in."""
        with self._lock:
            if not self._gathering and not self._under_way:
                return then()
            self._under_way.append((list(self._gathering.values()), then))
            self._gathering = {}
            if capturing_graph():
                return None
            for batches, _ in self._under_way:
                for batch in batches:
                    self._launch(batch)
            return self._collect(wait=wait)

    def _add(self, device: torch.device, rows: list[torch.Tensor], pay: Callable[[Rows], None]) -> None:
        with self._lock:
            batch = self._gathering.get(device) or self._gathering.setdefault(device, _Batch(device))
            batch.rows += rows
            batch.payments.append((len(rows), pay))
            batch.streams[stream_id(device)] = torch.get_device_module(device).current_stream(device)

    def _launch(self, batch: _Batch) -> None:
        """On a stream of its own, so that none of the run's streams waits for another."""
        if batch.arrived is not None:
            return
        device = batch.device
        module = torch.get_device_module(device)
        if device not in self._side_streams:
            self._side_streams[device] = module.Stream() if device.type == "cpu" else module.Stream(device)
        side = self._side_streams[device]
        batch.arrived = module.Event()
        for stream in batch.streams.values():
            side.wait_stream(stream)
        with hidden(), module.stream(side):
            rows = (
                torch.stack(batch.rows) if batch.rows else torch.empty(0, _device_summary.ROW_SIZE, dtype=torch.int64)
            )
            batch.on_host = rows.to("cpu", non_blocking=True)
            batch.arrived.record(side)

    def _collect(self, *, wait: bool) -> None:
        while self._under_way:
            batches, then = self._under_way[0]
            must_wait = wait or len(self._under_way) > _MOST_BATCHES_UNDER_WAY
            if not must_wait and not all(batch.arrived.query() for batch in batches):
                return
            self._under_way.popleft()
            try:
                for batch in batches:
                    _pay(batch)
            finally:
                then()

    def _pay_values(self, receipt: Receipt, copy: torch.Tensor) -> None:
        self._kept_bytes -= copy.nbytes
        self._native.supply_values(receipt, torch_memory(copy))

    def _pay_summary(self, receipt: Receipt, has_share: bool, rows: Rows) -> None:
        share = int(rows[-1].view(np.uint64)[0]) if has_share else None
        self._native.supply_summary(receipt, *_device_summary.merge(rows[:-1] if has_share else rows), share)


def stream_id(device: torch.device) -> int:
    return getattr(torch.get_device_module(device).current_stream(device), "stream_id", 0) & 0x7FFFFFFF


def _pay(batch: _Batch) -> None:
    if batch.on_host is None:  # Its transfer failed, which has been reported.
        return
    batch.arrived.synchronize()
    with hidden():
        rows, first = batch.on_host.numpy(), 0
    for count, pay in batch.payments:
        pay(rows[first : first + count])
        first += count


def _refusal(device: torch.device) -> Memory | None:
    if device.type not in ("cpu", "cuda", "xpu"):
        return skipped(f"level 'ops' cannot summarise on {device.type} devices")
    return skipped(CAPTURING) if device.type == "cuda" and capturing_graph() else None
