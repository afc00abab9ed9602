"""Finds the losses of a script that logs none: they are the numbers that its backward passes begin with."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler

from . import _compat, _hooks
from ._hidden import hidden


def watch(*scalers: object) -> None:
    """From now on, listeners hear of each outermost backward pass that accumulates the gradients of one number.

    Where a gradient scaler is in use, it passes over any number that is not the result of `scaler.scale`. It finds the
    scalers that are made later by itself.
    """
    _the_watcher().scalers.update(scaler for scaler in scalers if isinstance(scaler, GradScaler))


@functools.cache
def _the_watcher() -> "_LossWatcher":
    return _LossWatcher()


class _LossWatcher:
    def __init__(self) -> None:
        self.scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self._watch_scalers("__init__")
        self._watch_scalers("__setstate__")
        _compat.wrap_autograd_engine(self._around_the_engine)

    def _watch_scalers(self, constructor: str) -> None:
        """Wrapping `scale` instead would change what torch.compile makes of it."""
        make = getattr(GradScaler, constructor)

        @functools.wraps(make)
        def init(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
            make(scaler, *args, **kwargs)
            self.scalers.add(scaler)

        setattr(GradScaler, constructor, init)

    def _around_the_engine(self, run: Callable[..., Any]) -> Callable[..., Any]:
        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            is_wanted = any(listener.finds_losses for listener in _hooks.listeners())
            is_loss = is_wanted and kwargs.get("accumulate_grad") and len(outputs) == 1
            loss = self._loss_of(outputs[0]) if is_loss else None
            try:
                return run(outputs, *args, **kwargs)
            finally:  # By now the step has begun, even in a loop that calls no module.
                if loss is not None:
                    self._report(loss)

        return run_backward

    @_compat.uncompiled
    def _loss_of(self, output: object) -> torch.Tensor | None:
        # A fake tensor has no number, and a DTensor may have only a part.
        if getattr(type(output), "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__:
            return None
        with hidden(), contextlib.suppress(RuntimeError, AttributeError):  # What is wrong is for the pass to raise.
            if isinstance(output, torch.Tensor) and output.numel() == 1 and not _hooks.in_backward():
                return self._unscaled(output)
        return None

    def _unscaled(self, output: torch.Tensor) -> torch.Tensor | None:
        scales = [scale for scaler in list(self.scalers) if (scale := _compat.loss_scale_of(scaler)) is not None]
        if not scales:
            return output.detach()
        # A product in float16 may have overflowed.
        factor = None if output.dtype is torch.float16 else _compat.saved_factor_of(output.grad_fn)
        if factor is None or all(factor.data_ptr() != scale.data_ptr() for scale in scales):
            return None
        return output.detach() / factor

    @_compat.uncompiled
    def _report(self, loss: torch.Tensor) -> None:
        with hidden():
            for listener in _hooks.listeners():
                listener.backward_ended(loss)
