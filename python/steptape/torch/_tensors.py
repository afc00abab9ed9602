"""Finds tensors in what modules take and return, and the memory behind them."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping

import torch

from .. import _native
from .._arrays import Memory, placed, skipped, unreadable
from .._messages import warn_once
from ._parts import Local, local_of

CAPTURING = "a CUDA graph was being captured"
_DEEPEST_NESTING = 8
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_COMMON_DTYPES = {
    getattr(torch, name): (_native.dtype_code(name), getattr(torch, name).itemsize)
    for name in ("float32", "bfloat16", "float16", "int64")
}


def capturing_graph() -> bool:
    """Work that is queued meanwhile does not run, and would become part of the graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def numbers_per_element(tensor: torch.Tensor) -> int:
    return 2 if tensor.is_complex() or tensor.dtype is torch.float4_e2m1fn_x2 else 1


def torch_memory(tensor: torch.Tensor) -> Memory:
    """Never raises: what cannot be read comes back as skipped."""
    try:
        # Every question to a tensor costs, and this runs for each one in each step. Odd layouts raise here.
        if type(tensor) in _PLAIN_TYPES and tensor.is_cpu and not tensor.is_neg():
            code, itemsize = _COMMON_DTYPES.get(tensor.dtype, (0, 0))
            address = tensor.data_ptr()
            storage_bytes = tensor.untyped_storage().nbytes()
            if (
                code
                and address
                and tensor.is_contiguous()
                and tensor.storage_offset() * itemsize + tensor.nbytes <= storage_bytes
            ):
                return (address, code, tensor.shape, (), "", tensor, "", ())
    except RuntimeError:
        pass
    try:
        return _any_memory(tensor)
    except Exception as error:
        return unreadable(error)


def deferred_memory(tensor: torch.Tensor) -> Memory:
    """Like `torch_memory`, but it gives only the dtype and shape, and reads nothing."""
    try:
        return _any_memory(tensor, deferred=True)
    except Exception as error:
        return unreadable(error)


def memory_of_part(part: Local, *, deferred: bool) -> Memory:
    if part.skipped:
        return skipped(part.skipped)
    return placed((deferred_memory if deferred else torch_memory)(part.tensor), part.placement, part.whole_shape)


def _any_memory(tensor: torch.Tensor, *, deferred: bool = False) -> Memory:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if (local := local_of(tensor)).tensor is tensor:
            return skipped(f"it is a {type(tensor).__name__}, which has no memory of its own")
        return memory_of_part(local, deferred=deferred)
    if torch.nn.parameter.is_lazy(tensor):
        return skipped("it is not initialised yet")
    if tensor.layout is not torch.strided or tensor.is_nested:
        return skipped("it is nested" if tensor.is_nested else f"its layout is {tensor.layout}")
    code = _dtype_code(tensor.dtype)
    if not code:
        return skipped(f"its dtype is {tensor.dtype}")
    if tensor.is_meta:
        return skipped("it is a meta tensor")
    if not tensor.is_cpu and not deferred:
        if tensor.is_cuda and capturing_graph():
            return skipped(CAPTURING)
        warn_once(f"{tensor.device.type} tensors are copied to the host, which waits for the device and is slow")
        tensor = tensor.detach().cpu()
    last = tensor.storage_offset() + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.numel() and (
        tensor._is_zerotensor()
        or not tensor.data_ptr()
        or (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes()
    ):
        return skipped("it has no storage")  # A zero tensor, or one that FSDP freed.
    if deferred:
        return (None, code, tensor.shape, (), "", tensor, "", ())
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    return (tensor.data_ptr(), code, tensor.shape, tensor.stride(), "", tensor, "", ())


def named_inputs(args: tuple[object, ...], kwargs: object) -> list[tuple[str, torch.Tensor]]:
    if len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor):
        return [("input.0", args[0])]
    return [*tensors_in(args, "input"), *tensors_in(kwargs, "input")]


def tensors_in(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in nested sequences, mappings and dataclasses, each with its path, such as ".logits" or ".0.1"."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif depth < _DEEPEST_NESTING:
        for key, item in _children(value):
            yield from tensors_in(item, f"{path}.{key}", depth + 1)


def _children(value: object) -> Iterator[tuple[object, object]]:
    if isinstance(value, list | tuple):
        yield from enumerate(value)
    elif isinstance(value, Mapping):
        yield from value.items()
    elif dataclasses.is_dataclass(value):
        yield from ((field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value))


@functools.cache
def _dtype_code(dtype: torch.dtype) -> int:
    return _native.dtype_code(str(dtype).removeprefix("torch."))
