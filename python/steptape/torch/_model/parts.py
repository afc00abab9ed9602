"""Finds this rank's part of a distributed tensor, without communicating or waiting."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._messages import warn_once
from ..._placement import Placement
from .. import _compat
from .._hidden import hidden


class Local(NamedTuple):
    """The probe takes this wherever it takes a tensor."""

    tensor: torch.Tensor
    placement: str = ""
    whole_shape: tuple[int, ...] = ()
    skipped: str = ""


def is_dtensor(tensor: object) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_of(tensor: Any) -> Local:
    if type(tensor).__name__ == "AsyncCollectiveTensor":  # Using it would wait.
        under_way = "" if tensor.completed else "the collective that gives it is still under way"
        return Local(tensor.elem, skipped=under_way)
    if not is_dtensor(tensor):
        return Local(tensor)
    local = local_of(_compat.local_tensor_of(tensor))
    if tensor.device_mesh.get_coordinate() is None or local.tensor.dim() != tensor.dim():
        return local._replace(skipped="this rank has no part of it")
    return local._replace(
        placement=_placement(tensor.device_mesh, tuple(tensor.placements)), whole_shape=tuple(tensor.shape)
    )


@functools.lru_cache(maxsize=256)
def _placement(mesh: Any, placements: tuple[Any, ...]) -> str:
    with hidden():
        ranks = mesh.mesh
        roles = (
            [_role(placement) for placement in placements]
            if not (order := _order_of_cuts(ranks.shape, placements))
            else [
                f"S({placements[axis].dim})" if _is_strided(placements[axis]) else _role(placements[axis])
                for axis in order
            ]
        )
        return Placement(roles, ranks.permute(order or [*range(ranks.dim())]).tolist()).text


def _is_strided(placement: Any) -> bool:
    return hasattr(placement, "split_factor")


def _order_of_cuts(sizes: Sequence[int], placements: tuple[Any, ...]) -> list[int] | None:
    """FSDP2 cuts what tensor parallelism has cut already, though its axis comes first. So that axis goes last."""
    strided = [axis for axis, placement in enumerate(placements) if _is_strided(placement)]
    if len(strided) != 1:
        return None
    axis, placement = strided[0], placements[strided[0]]
    later = [n for n in range(axis + 1, len(placements)) if getattr(placements[n], "dim", None) == placement.dim]
    if math.prod(sizes[n] for n in later) != placement.split_factor:
        return None
    return [*(n for n in range(len(placements)) if n != axis), axis]


def _role(placement: Any) -> str:
    """Subclasses follow other rules, so it goes by the exact class."""
    name = type(placement).__name__
    if name == "Replicate":
        return "B"
    if name == "Shard":
        return f"S({placement.dim})"
    if name == "Partial":
        return f"P({placement.reduce_op})"
    warn_once(f"tensors that are placed by {name} are recorded on each rank, but cannot be read as a whole")
    return f"X({name})"
