"""What only the compiler knows about a graph. It is kept in Steptape's cache, for runs that hit Inductor's."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import fx

from ..._cache import cache_directory
from .. import _compat
from .dynamo_graph import DynamoGraph, NodeKey, key_of

_MOST_NUMBERS = 8  # Inductor writes constants up to this size into its kernels, and its cache then lacks them.


class Notes(NamedTuple):
    """Nodes go by their names."""

    origins: Mapping[str, int] = {}
    buffers: Mapping[str, str] = {}
    constants: Mapping[str, Any] = {}


class FreshNotes:
    """Of a graph that this process has compiled."""

    def __init__(self, module: fx.GraphModule, buffers: Mapping[str, str]) -> None:
        self._keys: dict[str, NodeKey] = {
            node.name: key_of(node.meta) for node in module.graph.nodes if node.op == "call_function"
        }
        self._buffers = buffers
        held = {node.name: getattr(module, node.target, None) for node in module.graph.find_nodes(op="get_attr")}
        self._constants = {name: _compat.numbers_of(value, _MOST_NUMBERS) for name, value in held.items()}

    def resolve(self, script: DynamoGraph | None) -> Notes:
        known = script.by_key if script else {}
        origins = {name: known[key] for name, key in self._keys.items() if key[0] and key in known}
        return Notes(origins, self._buffers, {k: v for k, v in self._constants.items() if v is not None})


def load(texts: list[str], script: DynamoGraph | None, fresh: FreshNotes | None) -> Notes:
    """`texts` tell the graph from all others. Notes hold no name and no line of the script, so none can go stale."""
    digest = hashlib.sha256(repr([texts, script and script.signature()]).encode()).hexdigest()
    file = cache_directory() / "graphs" / f"{digest[:32]}.json"
    if fresh:
        notes = fresh.resolve(script)
        _store(notes, file)
        return notes
    try:
        return Notes(**json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError):
        return Notes()


def _store(notes: Notes, file: Path) -> None:
    with contextlib.suppress(OSError):  # A later run then works without them.
        file.parent.mkdir(parents=True, exist_ok=True)
        own = file.with_suffix(f".{os.getpid()}")  # Other ranks write the same file.
        own.write_text(json.dumps(notes._asdict()))
        own.replace(file)
