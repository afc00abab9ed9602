"""Records the runs of Hugging Face's Trainer."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from .._write import settings as _settings
from .._write.settings import TorchOptions
from . import _losses
from ._model.optimizers import OptimizerList
from ._recording import Recording

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["SteptapeCallback"]


class SteptapeCallback(TrainerCallback):
    """Takes the options of `steptape.torch.record`. Step k is the one after which `global_step` is k + 1."""

    def __init__(self, path: str | os.PathLike[str], **options: Unpack[TorchOptions]) -> None:
        self._path = path
        self._options = _settings.resolve(options)[0]
        self.recording: Recording | None = None  # While it trains.

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close()  # The trainer calls nothing when a run ends in an exception.
        options: TorchOptions = {"start_step": state.global_step, **self._options}
        optimizer = kwargs["optimizer"]
        _losses.watch(getattr(optimizer, "scaler", None))
        self.recording = Recording(self._path, kwargs["model"], OptimizerList(optimizer), options, finds_losses=True)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if self.recording is not None:
            self.recording._end_step()

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        for name, value in (kwargs.get("logs") or {}).items():
            if self.recording is None or not isinstance(value, int | float) or name == "train_loss":
                continue
            if name == "grad_norm":
                self.recording._end_step(grad_norm=float(value))
            else:  # Its "loss" is a mean over ranks and over the steps since the last log.
                self.recording.log("loss_mean" if name == "loss" else name, value)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._close()

    def _close(self) -> None:
        recording, self.recording = self.recording, None
        if recording is not None:
            recording.close()
