"""Finds tensors in what modules take and return, and the memory behind them."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ... import _native
from ..._arrays import Device, Memory, placed, skipped, unreadable
from ..._kinds import Summarizer
from ..._messages import warn_once
from .. import _compat
from .parts import Local, local_of

NOT_INITIALISED = "it is not initialised yet"
_DEEPEST_NESTING = 8
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_COMMON_DTYPES = {
    getattr(torch, name): (_native.dtype_code(name), getattr(torch, name).itemsize)
    for name in ("float32", "bfloat16", "float16", "int64")
}


def numbers_per_element(tensor: torch.Tensor) -> int:
    return 2 if tensor.is_complex() or tensor.dtype is torch.float4_e2m1fn_x2 else 1


def stream_of(device: torch.device) -> Any:
    return torch.get_device_module(device).current_stream(device)


def stream_handle(device: torch.device) -> int:
    """The `cudaStream_t` of the device's current stream, or 0 for another kind of device."""
    return getattr(stream_of(device), "cuda_stream", 0)


def torch_memory(tensor: torch.Tensor) -> Memory:
    """In host memory, to which it copies the tensor if need be. What cannot be read comes back as skipped."""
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
                return (address, code, tensor.shape, (), "", tensor, "", (), None)
    except RuntimeError:
        pass
    try:
        return _any_memory(tensor)
    except Exception as error:
        return unreadable(error)


def memory_where_it_lies(tensor: torch.Tensor) -> Memory:
    """Like `torch_memory`, but it leaves a tensor on an NVIDIA GPU there."""
    if not tensor.is_cuda or torch.version.hip:
        return torch_memory(tensor)
    return memory_of_part(Local(tensor), Summarizer.CUDA)


def memory_of_part(part: Local, summarizer: int) -> Memory:
    """For this summarizer. It never raises."""
    if part.skipped:
        return skipped(part.skipped)
    try:
        memory = torch_memory(part.tensor) if summarizer == Summarizer.HOST else _any_memory(part.tensor, summarizer)
    except Exception as error:
        return unreadable(error)
    return placed(memory, part.placement, part.whole_shape) if part.placement else memory


def _device_of(tensor: torch.Tensor, summarizer: int) -> Device:
    return summarizer, tensor.device.index or 0, stream_handle(tensor.device), tensor.is_conj(), tensor.is_neg()


def _any_memory(tensor: torch.Tensor, summarizer: int = Summarizer.HOST) -> Memory:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if (local := local_of(tensor)).tensor is tensor:
            return skipped(f"it is a {type(tensor).__name__}, which has no memory of its own")
        return memory_of_part(local, summarizer)
    if torch.nn.parameter.is_lazy(tensor):
        return skipped(NOT_INITIALISED)
    if tensor.layout is not torch.strided or tensor.is_nested:
        return skipped("it is nested" if tensor.is_nested else f"its layout is {tensor.layout}")
    code = _dtype_code(tensor.dtype)
    if not code:
        return skipped(f"its dtype is {tensor.dtype}")
    if tensor.is_meta:
        return skipped("it is a meta tensor")
    if not tensor.is_cpu and summarizer == Summarizer.HOST:
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return skipped("a CUDA graph was being captured")
        warn_once(f"{tensor.device.type} tensors are copied to the host, which waits for the device and is slow")
        tensor = tensor.detach().cpu()
    last = tensor.storage_offset() + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    if tensor.numel() and (
        _compat.is_zero_tensor(tensor)
        or not tensor.data_ptr()
        or (last + 1) * tensor.itemsize > tensor.untyped_storage().nbytes()
    ):
        return skipped("it has no storage")  # A zero tensor, or one that FSDP freed.
    device = None if summarizer == Summarizer.HOST else _device_of(tensor, summarizer)
    if device is None and (tensor.is_conj() or tensor.is_neg()):
        tensor = tensor.detach().resolve_conj().resolve_neg()
    return (tensor.data_ptr(), code, tensor.shape, tensor.stride(), "", tensor, "", (), device)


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
