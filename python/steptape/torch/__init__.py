"""Records PyTorch runs. docs/pytorch.md says what is recorded, and when a step begins and ends."""

from . import _unchanged
from ._recording import Recording, record
from ._settings import TorchOptions

__all__ = ["Recording", "TorchOptions", "record"]

_unchanged.start_if_asked()
