"""Sends the ops of torch.library.custom_op through the dispatcher while a recording lasts.

Newer PyTorch has a short cut for them, which calls the same kernels but no RecordFunction.
"""

import weakref
from typing import Any

from torch._library.custom_ops import OPDEFS


class CustomOps:
    def __init__(self) -> None:
        self._seen: weakref.WeakSet[Any] = weakref.WeakSet()
        self._diverted: list[Any] = []

    def refresh(self) -> None:
        """Takes in those that were defined since the last call."""
        if len(OPDEFS) == len(self._seen):
            return
        self._seen = weakref.WeakSet(OPDEFS.values())
        for definition in self._seen:
            op = getattr(definition, "_opoverload", None)
            if getattr(op, "_pyobj_dispatcher", None) is not None:
                self._diverted.append(op)
                self._diverted[-1]._enable_pyobj_dispatch(False)

    def restore(self) -> None:
        while self._diverted:
            self._diverted.pop()._enable_pyobj_dispatch(True)
