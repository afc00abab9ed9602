"""Records MindSpore runs: `SteptapeCallback` for `Model.train` and `Model.fit`, `record` for a loop of your own."""

import mindspore

try:
    from ._callback import SteptapeCallback
    from ._recording import Recording, record
except ImportError as error:
    raise ImportError(
        f"steptape.mindspore is made for MindSpore 2.10, and does not fit {mindspore.__version__} ({error}). "
        "With this release, write a dump and use `steptape import`"
    ) from error

__all__ = ["Recording", "SteptapeCallback", "record"]
