"""The process that executes steps, given a trace and checkpoints. replayer/rerun/worker.h has its protocol."""

import contextlib
import json
import math
import socket
import struct
import sys
from typing import TYPE_CHECKING, Any

from . import errors

if TYPE_CHECKING:
    from .torch.rerun.service import Service

_ANSWER, _PROGRESS = -1, -2


def main() -> None:
    with socket.socket(fileno=0) as parent, parent.makefile("rb") as requests, contextlib.suppress(ConnectionError):

        def reply(kind: int, payload: Any) -> None:
            parent.sendall(struct.pack("<qQ", kind, len(payload)))
            parent.sendall(payload)

        def progress(done: int, total: int) -> None:
            reply(_PROGRESS, struct.pack("<QQ", done, total))

        service: Service | None = None
        while head := requests.read(8):
            verb, *fields = requests.read(*struct.unpack("<Q", head)).decode(errors="surrogateescape").split("\0")[:-1]
            try:
                service = service or _service_class()(sys.argv[1], sys.argv[2:], progress)
                answer = getattr(service, verb)(*fields)
            except Exception as error:
                reply(_code_of(error), _describe(error).encode(errors="replace"))
            else:
                reply(_ANSWER, json.dumps(_for_json(answer)).encode() if isinstance(answer, dict) else answer)


def _service_class() -> "type[Service]":
    try:
        from .torch.rerun.service import Service
    except ImportError as error:
        raise errors.Error(f"executing steps takes PyTorch, which {sys.executable} cannot import: {error}") from None
    return Service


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
