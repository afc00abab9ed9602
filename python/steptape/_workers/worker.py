"""The process that does for native code what needs Python. replayer/worker/worker.h has its protocol."""

import contextlib
import json
import math
import os
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any

from .. import _extras, _native, errors

Progress = Callable[[int, int], None]

_ANSWER, _PROGRESS = -1, -2


def main() -> None:
    with socket.socket(fileno=0) as parent, parent.makefile("rb") as requests, contextlib.suppress(ConnectionError):

        def reply(kind: int, payload: Any) -> None:
            parent.sendall(struct.pack("<qQ", kind, len(payload)))
            parent.sendall(payload)

        def progress(done: int, total: int) -> None:
            reply(_PROGRESS, struct.pack("<QQ", done, total))

        services: dict[str, Any] = {}
        while head := requests.read(8):
            verb, *fields = requests.read(*struct.unpack("<Q", head)).decode(errors="surrogateescape").split("\0")[:-1]
            try:
                family, _, method = verb.rpartition("_")
                if (verb, *fields) == ("cluster_open", "local"):  # Ray reads this on import, and then binds loopback.
                    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
                if family not in services:
                    services[family] = _service(family, sys.argv[1], sys.argv[2:], progress)
                answer = getattr(services[family], method)(*fields)
            except Exception as error:
                reply(_code_of(error), _describe(error).encode(errors="replace"))
            else:
                reply(_ANSWER, json.dumps(_for_json(answer)).encode() if isinstance(answer, dict) else answer)


class _Exporter:
    def __init__(self, trace: str, progress: Progress) -> None:
        self._trace = os.fsencode(trace)
        self._progress = progress

    def parquet(self, output: str, rank: str, attempt: str, steps: str) -> dict[str, Any]:
        with _extras.needing("parquet", "writing Parquet takes pyarrow"):
            from .._read import parquet as _parquet
        source = _native.Source(self._trace, int(rank) if rank else None, int(attempt) if attempt else None)
        return _parquet.write(source, output, steps, self._progress)


def _service(family: str, trace: str, checkpoints: list[str], progress: Progress) -> object:
    """A request's verb is FAMILY_METHOD. Those that execute steps have no family."""
    if family == "export":
        return _Exporter(trace, progress)
    if family == "cluster":
        with _extras.needing("ray", "running on a cluster takes Ray"):
            from .cluster import Cluster
        return Cluster(trace, progress)
    with _extras.needing("torch", "executing steps takes PyTorch"):
        from ..torch._compare.service import Service as Comparer
        from ..torch._rerun.service import Service
    return (Comparer if family == "compare" else Service)(trace, checkpoints, progress)


def _code_of(error: Exception) -> int:
    kinds = (kind for kind in type(error).__mro__ if kind in errors.BY_CODE)
    return errors.BY_CODE.index(next(kinds, errors.Error))


def _describe(error: Exception) -> str:
    return str(error) if isinstance(error, errors.Error) else f"{type(error).__name__}: {error}".partition("\n")[0]


def _for_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _for_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_for_json(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
