"""Keeps glibc's heap from growing while the recorder meets a run's ops for the first time.

For each new op the recorder allocates a few small blocks that last. They land beside the op's result. When that tensor
is freed, its gap is a little too small for the next aligned block of its size, so the heap grows by every tensor of the
step. Meanwhile, then, malloc is told to map large blocks on their own.
"""

import ctypes
import os
from collections import Counter

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_FIRST_THRESHOLD, _HIGHEST_THRESHOLD = 128 << 10, 32 << 20  # Between these glibc raises it by itself.
_STEPS_TO_LEARN = 2  # The probe names an op in the first, and registers it in the second.
_USERS_SETTINGS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "GLIBC_TUNABLES")


class _Malloc:
    def __init__(self) -> None:
        self._is_learning = False
        os.register_at_fork(after_in_child=lambda: self.set_learning(False))

    def set_learning(self, on: bool) -> None:
        if on == self._is_learning or any(name in os.environ for name in _USERS_SETTINGS):
            return
        self._is_learning = on
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, _FIRST_THRESHOLD if on else _HIGHEST_THRESHOLD)
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _HIGHEST_THRESHOLD)


_malloc = _Malloc()


class HeapCare:
    def __init__(self, *, records_ops: bool) -> None:
        self._records_ops = records_ops
        self._steps_by_pass: Counter[str] = Counter()

    def pass_begins(self, graph: str) -> None:
        """Once for each pass of a recorded step."""
        self._steps_by_pass[graph] += 1
        if self._records_ops and self._steps_by_pass[graph] <= _STEPS_TO_LEARN:
            _malloc.set_learning(True)

    def step_ends(self) -> None:
        _malloc.set_learning(False)
