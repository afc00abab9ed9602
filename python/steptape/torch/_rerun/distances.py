"""How far apart two tensors are, relative to the size of the right one."""

import math

import torch

from ..._read.tensor import Tensor
from .recipe import GraphTensor, values_of


def is_inexact(dtype: torch.dtype | None) -> bool:
    return dtype is not None and (dtype.is_floating_point or dtype.is_complex)


def parts_of(tensor: torch.Tensor) -> torch.Tensor:
    """A complex element is two numbers, as in a summary. The result is a view, unless the tensor is conjugated."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def numbers_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its parts, in float64."""
    return parts_of(tensor).double()


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    return numbers_of(tensor).nan_to_num(0.0, 0.0, 0.0)


def largest(tensor: torch.Tensor) -> float:
    return _finite(tensor).abs().max().item() if tensor.numel() else 0.0


def size_of(tensor: torch.Tensor) -> float:
    """The root mean square of its finite numbers."""
    return float(torch.linalg.vector_norm(_finite(tensor))) / math.sqrt(max(tensor.numel(), 1))


def ratio(error: float, size: float) -> float:
    """Anything but zero is wholly off from zero."""
    return error / size if size else float(error > 0)


def distance(ours: torch.Tensor, exact: torch.Tensor) -> float:
    if not torch.equal(ours.isfinite(), exact.isfinite()):
        return math.inf
    return ratio(size_of(_finite(ours) - _finite(exact)), size_of(exact))


def error_of(tensor: GraphTensor, exact: torch.Tensor) -> float:
    """Relative to the size of `exact`. Summaries give no more than the values would."""
    recorded, numbers = Tensor(tensor.recorded), numbers_of(exact)
    summary, finite = recorded.summary, numbers[numbers.isfinite()]
    if summary.count - summary.nan - summary.positive_inf - summary.negative_inf != finite.numel():
        return math.inf
    if tensor.recorded.is_kept():
        values, sizes = values_of(tensor.recorded).to(exact.device), [size for size in exact.shape if size > 1]
        if tensor.op < 0 or (recorded.shape == tuple(exact.shape) and len(set(sizes)) == len(sizes)):
            return distance(values.reshape(exact.shape), exact)
        # A buffer inside the graph may have the node's dimensions in another order, and its shape does not tell.
        return distance(numbers_of(values).flatten().sort().values, numbers.flatten().sort().values)
    if not finite.numel():
        return 0.0
    deviation = finite.std().item() if finite.numel() > 1 else 0.0
    ours = (finite.mean().item(), finite.abs().mean().item(), deviation)
    differences = map(lambda a, b: abs(a - b), ours, (summary.mean, summary.abs_mean, summary.std))
    return ratio(max(differences), size_of(finite))
