"""Hands tensors to the recorder from Python, wherever they lie: logged ones, and all of them without the probe."""

import os
from collections.abc import Sequence
from typing import NamedTuple

import torch

from ... import _native
from ..._kinds import Flag, Kind, Role, Summarizer
from ..._write.recorder import name_to_log
from .._model.parts import Local, local_of
from .._model.tensors import memory_of_part, stream_handle
from .portable import PortableSummarizer, stream_id

_NO_ID = -1
_NO_FORWARD = ("", -1)
_NO_LINES = ("", "", "", "")


class Meaning(NamedTuple):
    """python/bindings/recorder.cc takes these fields in this order."""

    effects: int = 0
    role: int = Role.NONE
    trainable: int = Flag.UNKNOWN
    training: int = Flag.UNKNOWN
    optimizer: int = -1
    group: int = 0
    owner: str = ""


class Sink:
    def __init__(self, native: _native.Recorder, *, force_device_path: bool) -> None:
        self.native = native
        self.portable = PortableSummarizer(native)
        # A stand-in for NVIDIA's driver takes host memory for the GPU's.
        forced = Summarizer.CUDA if os.environ.get("STEPTAPE_CUDA_DRIVER") else Summarizer.PORTABLE
        self.summarizers = {
            "cpu": forced if force_device_path else Summarizer.HOST,
            "cuda": Summarizer.PORTABLE if torch.version.hip else Summarizer.CUDA,
            "xpu": Summarizer.PORTABLE,
        }

    def summarizer_of(self, tensor: torch.Tensor) -> int:
        """A tensor on any other device is copied to the host."""
        return self.summarizers["cpu"] if tensor.is_cpu else self.summarizers.get(tensor.device.type, Summarizer.HOST)

    def graph_device(self) -> torch.device | None:
        """The current device, if the CUDA graphs that run on it can be recorded."""
        if self.summarizers["cpu"] == Summarizer.CUDA:
            return torch.device("cpu")
        return None if torch.version.hip else torch.device("cuda", torch.cuda.current_device())

    def begin_replay(self, graph: int, device: torch.device) -> None:
        self.native.begin_replay(graph, stream_handle(device))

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
        lines: tuple[str, str, str, str] = _NO_LINES,
        graph: str = "",
        arguments: str = "",
        meaning: Meaning | None = None,
    ) -> None:
        parts = [given if isinstance(given, Local) else local_of(given) for given in tensors]
        memories = [memory_of_part(part, self.summarizer_of(part.tensor)) for part in parts]
        if kind == Kind.LOGGED:
            name = name_to_log(name, memories[0])
        on_devices = [part.tensor.device for part, memory in zip(parts, memories, strict=True) if memory[8]]
        stream = stream_id(on_devices[0]) if on_devices else _NO_ID
        device = str(on_devices[0] if on_devices else parts[0].tensor.device) if parts and kind != Kind.LOGGED else ""
        receipts = self.native.op(
            name,
            type,
            inputs,
            memories,
            stream,
            _NO_ID,
            phase,
            forward,
            (scope, lines[0], graph, device),
            kind,
            arguments,
            meaning=meaning,
            lines=lines[1:],
        )
        for part, receipt in zip(parts, receipts, strict=False):
            if receipt[2]:
                self.portable.start(part.tensor, receipt)
