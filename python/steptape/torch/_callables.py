"""Records one call of any function as one rerunnable step, with the models that it uses."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .._write.settings import TorchOptions
from . import _compat, _hooks
from ._autorecord import discovery
from ._model.optimizers import OptimizerList
from ._recording import Recording
from ._steps.follower import RunFollower

# Nothing of the one step may be dropped, however large it is and however slow the disk.
_OPTIONS: TorchOptions = {"rerunnable": True, "strict": True, "budget": "1024GiB", "max_stall": math.inf}


class Call(nn.Module):
    """Makes what a function returns the output of a model."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = [function]  # A module among its attributes would become a child.

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._function[0](*args, **kwargs)


class _ModelFinder(_hooks.Listener):
    """Each model begins without gradients, because the other function may have left some in it."""

    def __init__(self) -> None:
        self.follower: RunFollower | None = None

    def before_call(self, module: nn.Module, args: tuple[object, ...]) -> None:
        follower = self.follower
        is_new = follower and follower.in_call() and not follower.knows(module) and not _compat.is_tracing()
        if follower and is_new and [*module.parameters(), *module.buffers()]:
            _add(follower, module)

    def before_graph(self, inputs: Sequence[object]) -> None:
        """A model that a compiled function calls passes no hook, but the graph takes its parameters."""
        follower = self.follower
        for parameter in (each for each in inputs if isinstance(each, nn.Parameter)):
            is_new = follower and follower.in_call() and not follower.names.has_any_parameter([parameter])
            if follower and is_new and (owner := discovery.owner_of([parameter])) is not None:
                _add(follower, discovery.roots_of(owner, [])[0])


def _add(follower: RunFollower, model: nn.Module) -> None:
    known = {id(parameter) for _, _, parameter in follower.names.parameters()}
    for parameter in model.parameters():
        if id(parameter) not in known:
            parameter.grad = None
    follower.add_models([model])


def _own_copy(value: Any) -> Any:
    """A function may write to a tensor that it is given, and a backward pass to its gradient."""
    return value.detach().clone().requires_grad_(value.requires_grad) if type(value) is torch.Tensor else value


def record_call(
    path: str | os.PathLike[str], function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> None:
    """Leaves the random number generators as they were. STEPTAPE_* variables and steptape.toml do not apply."""
    copies = {id(value): _own_copy(value) for value in (*args, *kwargs.values())}
    args, kwargs = [copies[id(value)] for value in args], {name: copies[id(value)] for name, value in kwargs.items()}
    call, finder = Call(function), _ModelFinder()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    _hooks.add(finder)  # Before the recording's own listener, which then knows the model when its call begins.
    try:
        with torch.random.fork_rng(devices), Recording(path, call, OptimizerList(None), _OPTIONS.copy()) as recording:
            finder.follower = recording._follower
            call(*args, **kwargs)
    finally:
        _hooks.remove(finder)
