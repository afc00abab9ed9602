"""Listens to cell calls and summary operators, and passes everything on.

`Cell.__call__` is wrapped because forward hooks will not do: the compiler of graph mode and `mindspore.jit` takes them
into the graph, where Python code can crash the process. It never looks at `__call__`.
"""

import functools
from collections.abc import Callable
from typing import Any

from mindspore import nn
from mindspore.ops.operations import debug_ops
from mindspore.train.callback import _callback


class Taps:
    """Each listener is given the function that it stands in for, and then that function's arguments."""

    def __init__(self) -> None:
        self._open = True
        self._wrapped: list[tuple[object, str, object, object]] = []

    def cell_calls(self, listener: Callable[..., Any]) -> None:
        self._wrap(nn.Cell, "__call__", listener)

    def eager_summaries(self, listener: Callable[..., Any]) -> None:
        """The arguments are the operator's type, the tag and the tensor."""
        self._wrap(debug_ops, "_cache_summary_data", listener)

    def graph_summaries(self, listener: Callable[..., Any]) -> None:
        """The argument is a list of {"name": "tag[:Kind]", "data": tensor}, when a graph has run."""
        self._wrap(_callback, "_cache_summary_tensor_data", listener)

    def close(self) -> None:
        """A wrapper that someone has wrapped in turn stays, and does nothing."""
        self._open = False
        while self._wrapped:
            owner, name, original, wrapper = self._wrapped.pop()
            if getattr(owner, name) is wrapper:
                setattr(owner, name, original)

    def _wrap(self, owner: object, name: str, listener: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return listener(original, *args, **kwargs) if self._open else original(*args, **kwargs)

        setattr(owner, name, wrapper)
        self._wrapped.append((owner, name, original, wrapper))
