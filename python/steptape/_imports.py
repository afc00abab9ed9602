"""Calls a function once the script has imported a module that is too slow for Steptape to import itself."""

import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType


def after_import(name: str, callback: Callable[[], None]) -> None:
    """Calls it now if the module is there already."""
    if name in sys.modules:
        importlib.import_module(name)  # Another thread may be in the middle of it.
        callback()
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    """It stays in `sys.meta_path`, which other threads may be iterating over."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name = name
        self._callback = callback

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name != self._name:
            return None
        self._name = ""  # So that the other finders answer.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._name = name
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_call(module: ModuleType) -> None:
                execute(module)
                self._callback()

            spec.loader.exec_module = execute_and_call  # type: ignore[method-assign]
        return spec
