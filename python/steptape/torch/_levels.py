"""Chooses a recording's level, and what it stores about PyTorch."""

from typing import Literal

import torch

from .._options import RecorderOptions
from . import _probe, _settings
from ._messages import warn_once
from ._names import ModelNames
from ._optimizers import OptimizerList

Level = Literal["ops", "modules"]


def choose(wanted: Level | None, names: ModelNames, *, probe_taken: bool) -> Level:
    on_accelerator = any(not (tensor.is_cpu or tensor.is_meta) for _, _, tensor in names.parameters())
    if wanted == "modules" or (wanted is None and on_accelerator):
        return "modules"
    if probe_taken:
        warn_once("recording modules, not ops: another recording is taking the ops. Close it, or give it both models")
        return "modules"
    if error := _probe.load():
        warn_once(
            f"recording modules, not ops: {error}. Install g++, or run 'python -m steptape.torch build' where there is "
            "one. level='modules' silences this"
        )
        return "modules"
    return "ops"


def recorder_options(given: _settings.TorchOptions, level: Level, optimizers: OptimizerList) -> RecorderOptions:
    options = _settings.recorder_options(given)
    options["environment"] = {
        "torch": torch.__version__,
        "torch.level": level,
        "torch.optimizers": " ".join(type(optimizer).__name__ for optimizer in optimizers.items),
        "torch.threads": torch.get_num_threads(),
        "torch.cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "torch.deterministic": torch.are_deterministic_algorithms_enabled(),
        "torch.default_dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        **options.get("environment", {}),
    }
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        options.setdefault("rank", torch.distributed.get_rank())
        options.setdefault("world_size", torch.distributed.get_world_size())
    return options
