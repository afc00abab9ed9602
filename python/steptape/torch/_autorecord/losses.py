"""Finds the losses of a script that logs none: they are the numbers that its backward passes begin with."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler

from ..._messages import warn_once
from .. import _hooks
from .._hidden import hidden


class LossWatcher:
    """From now on, calls `on_loss` after each outermost backward pass that accumulates the gradients of one number.

    Where a gradient scaler is in use, it passes over any number that is not the result of `scaler.scale`.
    """

    def __init__(self, on_loss: Callable[[torch.Tensor], None]) -> None:
        self._on_loss = on_loss
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        try:
            self._watch_scalers("__init__")
            self._watch_scalers("__setstate__")
            self._watch_the_engine()
        except AttributeError as error:
            warn_once(f"losses are not logged with this release of PyTorch: {error}")

    def _watch_scalers(self, constructor: str) -> None:
        """Wrapping `scale` instead would change what torch.compile makes of it."""
        make = getattr(GradScaler, constructor)

        @functools.wraps(make)
        def init(scaler: GradScaler, *args: Any, **kwargs: Any) -> None:
            make(scaler, *args, **kwargs)
            self._scalers.add(scaler)

        setattr(GradScaler, constructor, init)

    def _watch_the_engine(self) -> None:
        """It wraps what `torch.autograd.backward` calls, because TorchScript knows that function by its identity."""
        autograd: Any = torch.autograd
        run = autograd._engine_run_backward

        def run_backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            loss = self._loss_of(outputs[0]) if kwargs.get("accumulate_grad") and len(outputs) == 1 else None
            try:
                return run(outputs, *args, **kwargs)
            finally:  # By now the step has begun, even in a loop that calls no module.
                if loss is not None:
                    self._report(loss)

        # Only this frame is kept from torch.compile, so hooks that the pass runs are compiled if they would have been.
        # torch.compiler.disable(recursive=False) does that too, but raises inside torch.export.
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(run_backward.__code__, skip)
        autograd._engine_run_backward = autograd.graph._engine_run_backward = functools.wraps(run)(run_backward)

    @_hooks.uncompiled
    def _loss_of(self, output: object) -> torch.Tensor | None:
        # A fake tensor has no number, and a DTensor may have only a part.
        if getattr(type(output), "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__:
            return None
        with hidden(), contextlib.suppress(RuntimeError, AttributeError):  # What is wrong is for the pass to raise.
            if isinstance(output, torch.Tensor) and output.numel() == 1 and not _hooks.in_backward():
                return self._unscaled(output)
        return None

    def _unscaled(self, output: torch.Tensor) -> torch.Tensor | None:
        scales = [scale for scaler in list(self._scalers) if (scale := getattr(scaler, "_scale", None)) is not None]
        if not scales:  # A scaler has none until it is used.
            return output.detach()
        node: Any = output.grad_fn
        if node is None or node.name() != "MulBackward0" or output.dtype is torch.float16:  # That may have overflowed.
            return None
        if node._raw_saved_other.unpack_hook is not None:  # It is the script's, and may work only once.
            return None
        factor = node._saved_other
        is_scale = factor is not None and any(factor.data_ptr() == scale.data_ptr() for scale in scales)
        return output.detach() / factor if is_scale else None

    @_hooks.uncompiled
    def _report(self, loss: torch.Tensor) -> None:
        with hidden():
            self._on_loss(loss)
