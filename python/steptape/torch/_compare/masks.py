"""Finds the parts of an output that mean nothing: the rows that are padding, and the numbers that stand for -inf."""

import re

import torch

from .flow import Node
from .measure import MASKED

_LEAST_SENTINEL = 9e3  # The -10000 of older models is -9984 in bfloat16.
_TIMES_THE_REST = 10
_SPREAD = 1.02
_ATTENDS = re.compile("softmax|attention|transformer_encoder")
_MIXES = re.compile("embedding|mm$|convolution|norm")  # What passes through one of these is data, and no mask.


def replace_sentinels(native: torch.Tensor, wide: torch.Tensor) -> None:
    """Turns a filler such as -1e9 into an infinity. Beside it, no difference of the other numbers would count."""
    if not wide.is_floating_point() or max(-wide.min().item(), wide.max().item()) < _LEAST_SENTINEL:
        return
    sizes = wide.abs()
    is_rest = sizes < _LEAST_SENTINEL
    for sign in (-1, 1) if is_rest.any() else ():
        where = (wide * sign >= _LEAST_SENTINEL) & (sizes < MASKED)
        large = sizes[where]
        if len(large) > 1 and max(large.max() / _SPREAD, sizes[is_rest].max() * _TIMES_THE_REST) <= large.min():
            wide[where] = sign * torch.inf
            native[where] = sign * torch.inf


class Padding:
    """The attention masks among the inputs of one call. Each is True for the real tokens."""

    def __init__(self) -> None:
        self.masks: list[torch.Tensor] = []
        self._unproven: list[tuple[torch.Tensor, set[int]]] = []  # Each with the nodes that are made from it.

    def given(self, node: Node, values: torch.Tensor) -> None:
        """Each row of a mask has a run of ones, and zeros before or after it."""
        if node.is_float or values.dim() != 2 or not values.numel() or not ((values == 0) | (values == 1)).all():
            return
        is_named = "attention_mask" in node.name or "padding_mask" in node.name
        if values.dtype is torch.bool and not is_named:  # PyTorch's own modules mark the padding with True.
            return
        real = (values == 0 if "padding_mask" in node.name else values != 0).cpu()
        if real.any(1).all() and (real.diff(dim=1).sum(1) <= 1).all() and not real.all():
            self.masks.append(real) if is_named else self._unproven.append((real, {node.index}))

    def made(self, node: Node) -> None:
        for real, nodes in self._unproven:
            if nodes.isdisjoint(node.parents):
                continue
            if _ATTENDS.search(node.name):
                self.masks.append(real)
                nodes.clear()
            elif not _MIXES.search(node.name):
                nodes.add(node.index)
