"""Notices that a few tensors have been written to or replaced, without reading them or keeping them alive."""

import weakref
from collections.abc import Callable, Iterable, Sequence

import torch

from .. import _compat

_SAMPLED = 8


def sample_of(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    trainable = [parameter for parameter in parameters if parameter.requires_grad and parameter.is_leaf]
    return trainable[:: -(-len(trainable) // _SAMPLED) or 1] + trainable[-1:]


class Gradients:
    """Those of some parameters, as they were at the last look."""

    def __init__(self, parameters: Sequence[torch.Tensor], *, are_new: bool = False) -> None:
        self._parameters = [weakref.ref(parameter) for parameter in parameters]
        self._seen: list[tuple[Callable[[], object], int] | None] = [None] * len(parameters)
        if not are_new:
            self.have_grown()

    def have_grown(self) -> bool:
        """Whether any is there, and is new or has been written to since the last call."""
        grown = False
        for index, reference in enumerate(self._parameters):
            gradient = getattr(reference(), "main_grad", None)
            if gradient is None and (gradient := getattr(reference(), "grad", None)) is None:
                self._seen[index] = None
                continue
            seen, version = self._seen[index], _compat.version_of(gradient)
            grown |= seen is None or seen[0]() is not gradient or seen[1] != version
            self._seen[index] = weakref.ref(gradient), version
        return grown


class Weights:
    """A write through `.data` does not show here."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = [weakref.ref(parameter) for parameter in parameters]
        self._first = self._states()

    def have_changed(self) -> bool:
        return self._states() != self._first

    def _states(self) -> list[tuple[int, int]]:
        parameters = (reference() for reference in self._parameters)
        return [
            (_compat.version_of(p), p.data_ptr() if type(p) is torch.nn.Parameter and p.layout is torch.strided else 0)
            for p in parameters
            if p is not None and not torch.nn.parameter.is_lazy(p)
        ]
