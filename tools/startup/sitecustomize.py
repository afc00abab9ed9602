"""`steptape record` puts this on Python's path. It starts recording once the script has imported torch.

Until then it imports nothing of Steptape's, or NumPy would load before the script has set its variables.
"""

from __future__ import annotations

import atexit
import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType


class _AfterTorch:
    """A finder that finds nothing itself. It only makes the import of torch end in `_start`."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != "torch" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_start(module: ModuleType) -> None:
                execute(module)
                if self in sys.meta_path:
                    sys.meta_path.remove(self)
                    _start()

            spec.loader.exec_module = execute_and_start  # type: ignore[method-assign]
        return spec


def _start() -> None:
    atexit.unregister(_say_if_torch_never_came)
    # If the script's own `import steptape.torch` is what imports torch, that package starts it when it is ready.
    if "steptape.torch" in sys.modules:
        return
    try:
        importlib.import_module("steptape.torch")
    except ImportError as error:
        cause = f"{sys.executable} cannot import steptape ({error}). Install it with pip"
        if _is_the_command():
            sys.stderr.write(f"steptape: {cause}\n")
            raise SystemExit(2) from None
        sys.stderr.write(f"steptape: process {os.getpid()} is not recorded: {cause}\n")


def _is_the_command() -> bool:
    return os.environ.get("STEPTAPE_RECORD", "").startswith(f"{os.getpid()}:")


def _say_if_torch_never_came() -> None:
    if "torch" not in sys.modules and _is_the_command():
        sys.stderr.write("steptape: this process never imported torch, so only its children can have been recorded\n")


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    spec = importlib.machinery.PathFinder.find_spec(__name__, [p for p in sys.path if os.path.abspath(p) != here])
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("STEPTAPE_RECORD"):
    sys.meta_path.insert(0, _AfterTorch())
    atexit.register(_say_if_torch_never_came)
_run_the_one_that_this_hides()
