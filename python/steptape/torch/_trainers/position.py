"""Asks the trainer that is calling for the number of its step, and tells which trainer that is."""

import sys
import traceback
from types import FrameType
from typing import Any

from .._model import zero
from .._model.optimizers import KnownOptimizer
from .._model.variables import locals_of


def step_of_lightning(trainer: Any) -> int:
    """Its `global_step` counts the steps of each optimizer."""
    return int(trainer.global_step) // max(len(trainer.optimizers), 1)


def is_in_lightning() -> bool:
    return any(_is_fit(frame) for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_fit(frame: FrameType) -> bool:
    modules = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")
    return frame.f_code.co_name == "fit" and frame.f_globals.get("__name__") in modules


def step_of_trainer(optimizers: list[KnownOptimizer]) -> int:
    """How many steps Hugging Face's trainer, Lightning's or DeepSpeed's engine has behind it. Without any it is 0."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == ("transformers.trainer", "train"):
            trainer: Any = locals_of(frame)["self"]
            return int(trainer.state.global_step)
        if _is_fit(frame):
            return step_of_lightning(locals_of(frame)["self"])
    return max((int(engine.global_steps) for engine in zero.Engines(optimizers).all().values()), default=0)
