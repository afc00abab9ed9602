"""Records the runs of Lightning's Trainer."""

from __future__ import annotations

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .._write import settings as _settings
from .._write.settings import TorchOptions
from . import _losses
from ._model.optimizers import FoundOptimizers
from ._recording import Recording
from ._trainers.position import step_of_lightning

# Lightning comes under two names, whose classes do not mix.
if TYPE_CHECKING or "lightning" in sys.modules or ("pytorch_lightning" not in sys.modules and find_spec("lightning")):
    import lightning.pytorch as pl
else:
    import pytorch_lightning as pl

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["SteptapeCallback"]


class SteptapeCallback(pl.Callback):
    """Takes the options of `steptape.torch.record`. With one optimizer, step k is the trainer's `global_step` k."""

    def __init__(self, path: str | os.PathLike[str], **options: Unpack[TorchOptions]) -> None:
        self._path = path
        self._options = _settings.resolve(options)[0]
        self._counted = 0
        self.recording: Recording | None = None  # While it trains.

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        options: TorchOptions = {"start_step": step_of_lightning(trainer), **self._options}
        self._counted = trainer.global_step
        _losses.watch(getattr(trainer.precision_plugin, "scaler", None))
        self.recording = Recording(
            self._path, pl_module, FoundOptimizers(trainer.optimizers), options, finds_losses=True
        )

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """The trainer has counted a step, whatever made the update."""
        if self.recording is not None and len(trainer.optimizers) == 1 and trainer.global_step > self._counted:
            self._counted = trainer.global_step
            self.recording._end_step()

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._close(None)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._close(exception)

    def _close(self, exception: BaseException | None) -> None:
        recording, self.recording = self.recording, None
        if recording is not None:
            recording.__exit__(None if exception is None else type(exception), exception, None)
