"""Records MindSpore runs: `SteptapeCallback` for `Model.train` and `Model.fit`, `record` for a loop of your own."""

from ._callback import SteptapeCallback
from ._recording import Recording, record

__all__ = ["Recording", "SteptapeCallback", "record"]
