"""Finds the losses of a script that logs none: they are the numbers that it calls `backward` on."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from . import _hooks
from ._hidden import hidden


def watch_losses(on_loss: Callable[[torch.Tensor], None]) -> None:
    """From now on, calls `on_loss` after each outermost backward pass from one number, with that number unscaled."""
    scalers: list[weakref.ref[torch.amp.GradScaler]] = []
    make_scaler, run_backward = torch.amp.GradScaler.__init__, torch.autograd.backward

    @functools.wraps(make_scaler)
    def init(scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
        make_scaler(scaler, *args, **kwargs)
        scalers[:] = [weakref.ref(scaler), *(older for older in scalers if older())]

    @_hooks.uncompiled
    def report(loss: object) -> None:
        if type(loss) is not torch.Tensor or loss.numel() != 1 or _hooks.in_backward():
            return
        scales = (getattr(scaler(), "_scale", None) for scaler in scalers)  # A scaler has none until it is used.
        with hidden():
            scale = next((scale for scale in scales if scale is not None and scale.device == loss.device), None)
            on_loss(loss.detach() if scale is None else loss.detach() / scale)

    def backward(tensors: Any, grad_tensors: Any = None, *args: Any, **kwargs: Any) -> None:
        run_backward(tensors, grad_tensors, *args, **kwargs)
        if grad_tensors is None:
            report(tensors)

    torch.amp.GradScaler.__init__ = init  # type: ignore[assignment,method-assign]
    # Only this frame is kept from torch.compile. Hooks that the pass runs are still compiled, if they would have been.
    torch.autograd.backward = functools.wraps(run_backward)(torch._compile._disable_dynamo(backward, recursive=False))
