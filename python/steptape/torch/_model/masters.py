"""Recognises the master weights and flat buffers that a script has given to its optimizer in place of parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .cuts import Cut


class Match(NamedTuple):
    place: int  # Of the optimizer's tensor.
    cut: Cut | None  # None if that has the parameter's shape.
    shares_memory: bool = False


class Masters:
    """A master weight rounds to its parameter. Values are compared once, when the tensors are first seen."""

    def __init__(self) -> None:
        self._identities: list[int] = []
        self._found: dict[int, Match] = {}

    def match(self, parameters: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor]) -> dict[int, Match]:
        """By the id of each parameter that one of the tensors stands for. Call it inside `hidden`."""
        if (identities := [*map(id, (*parameters, *tensors))]) != self._identities:
            self._identities, self._found = identities, {}
            left = [parameter for parameter in parameters if _is_plain(parameter)]
            for index, tensor in enumerate(tensors):
                if left and _is_plain(tensor):
                    self._found |= _whole(left, index, tensor) or _pieces(left, index, tensor)
                    left = [parameter for parameter in left if id(parameter) not in self._found]
        return self._found


def _is_plain(tensor: torch.Tensor) -> bool:
    has_memory = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and not tensor.is_meta
    return has_memory and not torch.nn.parameter.is_lazy(tensor) and tensor.layout is torch.strided


def _rounds_to(master: torch.Tensor, parameter: torch.Tensor) -> bool:
    return torch.equal(master.to(parameter.device, parameter.dtype), parameter)


def _whole(parameters: list[torch.Tensor], index: int, tensor: torch.Tensor) -> dict[int, Match]:
    """Megatron says which it is. Otherwise equal parameters, such as fresh biases, are taken in order."""
    alike = [parameter for parameter in parameters if parameter.shape == tensor.shape]
    found = next((parameter for parameter in alike if getattr(parameter, "main_param", None) is tensor), None)
    if found is None:
        found = next((parameter for parameter in alike if _rounds_to(tensor, parameter)), None)
    return {} if found is None else {id(found): Match(index, None, found.data_ptr() == tensor.data_ptr())}


def _pieces(parameters: list[torch.Tensor], index: int, tensor: torch.Tensor) -> dict[int, Match]:
    if tensor.dim() != 1:
        return {}
    views = {
        id(p): Match(index, Cut(start, p.numel(), tuple(p.shape)), shares_memory=True)
        for p in parameters
        if p.dtype == tensor.dtype and p.device == tensor.device and p.is_contiguous()
        if 0 <= (start := (p.data_ptr() - tensor.data_ptr()) // tensor.itemsize) <= tensor.numel() - p.numel()
    }
    if views:
        return views
    found, start = {}, 0
    for parameter in parameters:
        end = start + parameter.numel()
        if end <= tensor.numel() and _rounds_to(tensor[start:end].view(parameter.shape), parameter):
            found[id(parameter)] = Match(index, Cut(start, parameter.numel(), tuple(parameter.shape)))
            start = end
    return {} if tensor[start:].any() else found  # Only padding may be left.
