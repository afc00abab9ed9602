"""Records PyTorch runs. docs/pytorch.md says what is recorded, and when a step begins and ends."""

from .._write.settings import TorchOptions
from ._autorecord.watcher import start_if_asked as _start_if_asked
from ._compiled.regions import install as _watch_the_compiler
from ._recording import Recording, record

__all__ = ["Recording", "TorchOptions", "record"]

_watch_the_compiler()
_start_if_asked()
