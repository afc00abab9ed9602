"""The summarizer for devices that have no kernel of Steptape's: ROCm and XPU. It is made of torch ops.

It never waits for the device. Each result is copied to pinned memory, and a flag is copied after it. A thread looks at
those flags and makes no call to the device, so a result that has arrived is recorded even if the device fails later.
"""

import collections
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy.typing as npt
import torch

from ... import _native
from ..._arrays import failed
from ..._messages import warn_once
from ..._signals import raise_if_from_handler
from ...errors import RecordingError
from .._hidden import hidden
from .._model.tensors import stream_of, torch_memory
from . import portable_summary

Receipt = tuple[int, int, int]  # Step, row, and what is owed: nothing, a summary or values.

_OWES_VALUES = 2
_MOST_BYTES_UNDER_WAY = 256 << 20  # They lie in pinned memory.
_LONGEST_WAIT_FOR_ROOM = 30.0
_POLL_SECONDS = 0.002


class _Transfer(NamedTuple):
    arrived: npt.NDArray[Any]  # One flag.
    size: int
    supply: Callable[[], None]


class PortableSummarizer:
    """Thread-safe."""

    def __init__(self, native: _native.Recorder) -> None:
        self._native = native
        self._changed = threading.Condition()
        self._under_way: dict[object, collections.deque[_Transfer]] = {}  # By stream.
        self._bytes = 0
        self._thread: threading.Thread | None = None
        self._closed = False
        self._error: RecordingError | None = None  # What a strict recorder has raised on the thread.

    def start(self, tensor: torch.Tensor, receipt: Receipt) -> None:
        """Queues the work on the current stream, behind the op that writes the tensor."""
        warn_once(
            f"{tensor.device.type} tensors are summarised by about 45 torch ops for each million numbers, which can "
            "make a step many times slower. `every` divides that cost"
        )
        try:
            with hidden(), _on(tensor.device):
                if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
                    raise RuntimeError("a graph is being captured")
                stream = stream_id(tensor.device)
                transfer = self._launch(tensor.detach(), receipt, stream)
        except BaseException as error:  # Such as a device that is out of memory, or a signal handler's exit.
            # The recorder waits for every receipt when it closes, so answer this one before any exception goes on.
            self._native.supply_values(receipt, memory := failed(error))
            if not isinstance(error, Exception):
                raise
            raise_if_from_handler(error)
            self._native.report_fault(f"a tensor on {tensor.device} is not recorded: {memory[4].splitlines()[0]}")
            return
        with self._changed:
            self._under_way.setdefault((tensor.device, stream), collections.deque()).append(transfer)
            self._bytes += transfer.size
            if self._thread is None:
                self._thread = threading.Thread(target=self._collect, name="steptape-portable", daemon=True)
                self._thread.start()
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._bytes <= _MOST_BYTES_UNDER_WAY, _LONGEST_WAIT_FOR_ROOM)
        self._raise_if_failed()

    def close(self) -> None:
        """Call it once the recorder has been closed, which waits for what is under way."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _launch(self, tensor: torch.Tensor, receipt: Receipt, stream: int) -> _Transfer:
        if receipt[2] == _OWES_VALUES:
            values = _to_host(tensor)
            memory = torch_memory(values)
            return _Transfer(_flag_after(tensor), values.nbytes, lambda: self._native.supply_values(receipt, memory))
        parts = portable_summary.summary_rows(tensor, stream)
        if where := self._native.slice_of(receipt):
            parts.append(portable_summary.share_row(tensor, *where, stream))
        rows = _to_host(torch.stack(parts)).numpy()

        def supply() -> None:
            share = int(rows[-1].view("u8")[0]) if where else None
            self._native.supply_summary(receipt, *portable_summary.merge(rows[:-1] if where else rows), share)

        return _Transfer(_flag_after(tensor), rows.nbytes, supply)

    def _collect(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or any(self._under_way.values()))
                if self._closed:
                    return
                arrived = []
                for queue in self._under_way.values():
                    while queue and queue[0].arrived[0]:
                        arrived.append(queue.popleft())
            for transfer in arrived:
                try:
                    transfer.supply()
                except RecordingError as error:
                    self._error = error
            with self._changed:
                self._bytes -= sum(transfer.size for transfer in arrived)
                self._changed.notify_all()
            time.sleep(_POLL_SECONDS)


def stream_id(device: torch.device) -> int:
    return getattr(stream_of(device), "stream_id", 0) & 0x7FFFFFFF


def _on(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Without this, a process that has never set its device would get a context on the first one."""
    return contextlib.nullcontext() if device.type == "cpu" else torch.get_device_module(device).device(device)


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    # Signs and strides are settled on the device: the host would do that before the copy has arrived.
    source = tensor.resolve_conj().resolve_neg().contiguous()
    return torch.empty(source.shape, dtype=source.dtype, device="cpu", pin_memory=not tensor.is_cpu).copy_(
        source, non_blocking=True
    )


def _flag_after(tensor: torch.Tensor) -> npt.NDArray[Any]:
    flag = torch.zeros(1, dtype=torch.uint8, device="cpu", pin_memory=not tensor.is_cpu)
    return flag.copy_(torch.ones_like(flag, device=tensor.device), non_blocking=True).numpy()
