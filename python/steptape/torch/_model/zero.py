"""Reads DeepSpeed's bookkeeping: where its optimizers keep each parameter's master weight, and ZeRO 3 its shard."""

from __future__ import annotations

import gc
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .cuts import Cut, cut_of, members_of, placement_over
from .optimizers import KnownOptimizer, innermost
from .parts import Local


class Share(NamedTuple):
    optimizer: int
    master: torch.Tensor
    cut: Cut | None
    copies: str = ""  # The placement of a parameter that each rank has whole.


def engine_class() -> Any:
    """None unless the script has imported DeepSpeed."""
    return getattr(sys.modules.get("deepspeed.runtime.engine"), "DeepSpeedEngine", None)


def shard_of(parameter: Any) -> Local | None:
    """Under ZeRO 3 the parameter itself is empty between its uses. Call it inside `hidden`."""
    if (shard := getattr(parameter, "ds_tensor", None)) is None:
        return None
    return _zero3_cut(parameter).of(shard)


def _zero3_cut(parameter: Any, base: int = 0) -> Cut:
    group = parameter.ds_process_group or dist.group.WORLD
    return cut_of(tuple(parameter.ds_shape), 0, parameter.ds_tensor.ds_numel, group, base=base)


class Engines:
    """The engines that step a recording's optimizers."""

    def __init__(self, optimizers: list[KnownOptimizer]) -> None:
        self._optimizers = optimizers
        self._searched_for: list[int | None] = []
        self._engines: dict[int, weakref.ref[Any]] = {}

    def all(self) -> dict[int, Any]:
        """By the number of their optimizer. An optimizer does not know its engine, so this searches the heap once."""
        if (kind := engine_class()) is None:
            return {}
        if (ids := [optimizer.id for optimizer in self._optimizers]) != self._searched_for:
            engines = [item for item in gc.get_objects() if issubclass(type(item), kind)]
            inner = {id(innermost(vars(engine).get("optimizer"))): engine for engine in engines}
            self._engines = {number: weakref.ref(inner[key]) for number, key in enumerate(ids) if key in inner}
            self._searched_for = ids
        return {number: engine for number, reference in self._engines.items() if (engine := reference()) is not None}

    def drive(self, optimizer: int) -> bool:
        return optimizer in self._engines

    def shares(self) -> dict[int, Share]:
        """By the id of each parameter."""
        return {
            id(parameter): Share(number, master, cut, copies)
            for number, engine in self.all().items()
            for parameter, master, cut, copies in _shares_in(engine.optimizer)
        }


def _shares_in(wrapper: Any) -> Iterator[tuple[Any, torch.Tensor, Cut | None, str]]:
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):  # ZeRO 3.
        for parameter in itertools.chain.from_iterable(wrapper.fp16_groups):
            group, start, _ = wrapper.grad_position[wrapper.get_param_id(parameter)]
            yield parameter, wrapper.fp32_partitioned_groups_flat[group], _zero3_cut(parameter, start), ""
    elif hasattr(wrapper, "single_partition_of_fp32_groups"):  # ZeRO 1 and 2.
        groups = (
            wrapper.round_robin_bit16_groups,
            wrapper.single_partition_of_fp32_groups,
            wrapper.real_dp_process_group,
        )
        for number, (parameters, master, ranks) in enumerate(zip(*groups, strict=False)):
            places = (
                wrapper.round_robin_bit16_offsets[number] if hasattr(wrapper, "round_robin_bit16_offsets") else None
            )
            yield from _in_flat_buffer(parameters, master, ranks, places)
    elif hasattr(wrapper, "fp32_groups_flat_partition"):  # bfloat16 with float32 gradients.
        groups = wrapper.bf16_groups, wrapper.fp32_groups_flat_partition, wrapper.real_dp_process_group
        for parameters, master, ranks in zip(*groups, strict=False):
            yield from _in_flat_buffer(parameters, master, ranks)
    elif hasattr(wrapper, "fp32_groups_flat"):  # A narrow dtype without ZeRO.
        for parameters, master in zip(wrapper.fp16_groups, wrapper.fp32_groups_flat, strict=True):
            yield from _in_flat_buffer(parameters, master, None)
    elif hasattr(wrapper, "fp32_groups"):  # The same, for an optimizer that cannot take a flat buffer.
        for parameters, masters in zip(wrapper.fp16_groups, wrapper.fp32_groups, strict=True):
            yield from ((parameter, master, None, "") for parameter, master in zip(parameters, masters, strict=True))


def _in_flat_buffer(
    parameters: list[torch.Tensor], master: torch.Tensor, group: Any, places: list[int] | None = None
) -> Iterator[tuple[Any, torch.Tensor, Cut | None, str]]:
    ranks, _ = members_of(group)
    copies = placement_over("B", ranks) if len(ranks) > 1 else ""
    starts = places or itertools.accumulate((parameter.numel() for parameter in parameters), initial=0)
    for parameter, start in zip(parameters, starts, strict=False):
        yield parameter, master, cut_of(tuple(parameter.shape), start, master.numel(), group), copies
