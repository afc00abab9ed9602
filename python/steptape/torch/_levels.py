"""Chooses a recording's level, and what it stores about PyTorch."""

from typing import Literal

import torch

from .. import _settings
from .._messages import warn_once
from .._options import RecorderOptions
from ..errors import InvalidArgument
from . import _numerics, _probe, _state_dict
from ._distribution import is_distributed
from ._names import ModelNames
from ._optimizers import OptimizerList, describe_settings

Level = Literal["ops", "modules"]


def choose(wanted: Level | None, names: ModelNames, *, probe_taken: bool, rerunnable: bool) -> Level:
    on_accelerator = any(not (tensor.is_cpu or tensor.is_meta) for _, _, tensor in names.parameters())
    if wanted == "modules" or (wanted is None and on_accelerator and not rerunnable):
        return "modules"
    if probe_taken:
        obstacle = "another recording is taking the ops. Close it, or give it both models"
    elif error := _probe.load():
        obstacle = error
    else:
        return "ops"
    if rerunnable:
        raise InvalidArgument(f"rerunnable needs level 'ops': {obstacle}")
    warn_once(f"recording modules, not ops: {obstacle}. level='modules' silences this")
    return "modules"


def recorder_options(
    given: _settings.TorchOptions, level: Level, names: ModelNames, optimizers: OptimizerList
) -> RecorderOptions:
    options = _settings.recorder_options(given)
    options["environment"] = {
        **_numerics.build(),
        "torch.level": level,
        "torch.optimizers": " ".join(optimizer.kind for optimizer in optimizers.items),
        "torch.optimizer_settings": "; ".join(map(describe_settings, optimizers.items)),
        **_state_dict.describe(names),
        **{f"torch.{name}": value for name, value in _numerics.settings().items()},
        **options.get("environment", {}),
    }
    if is_distributed():
        options.setdefault("rank", torch.distributed.get_rank())
        options.setdefault("world_size", torch.distributed.get_world_size())
    return options
