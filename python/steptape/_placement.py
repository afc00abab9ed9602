"""How tensors are spread over ranks, and what ranks exchange. docs/ranks.md explains both."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from . import _native
from .errors import InvalidArgument


@dataclass(frozen=True, init=False)
class Placement:
    """A mesh of ranks, and for each of its axes "S(dimension)", "B", "P" or "P(reduction)".

    `ranks` is nested like the mesh, or text like "0-3". `devices` gives OneFlow's names instead, like "0:0-3" or
    "@0:1", with `per_node` processes on each node. `mesh` shapes a flat list. Uneven splits are cut into "chunks" as
    DTensor does, or "balanced" as OneFlow does, which is the default with `devices`.
    """

    sbp: tuple[str, ...]
    mesh: tuple[int, ...]
    ranks: tuple[int, ...]  # In row-major order.
    devices: tuple[int, ...]  # For each rank, if they were named.
    cut: Literal["chunks", "balanced"]
    text: str  # What C and C++ take, and traces store.

    def __init__(
        self,
        sbp: str | Sequence[str],
        ranks: Any = None,
        *,
        devices: str | Sequence[str] | None = None,
        per_node: int | None = None,
        mesh: Sequence[int] | None = None,
        cut: Literal["chunks", "balanced"] | None = None,
    ) -> None:
        if ranks is not None and not isinstance(ranks, str):
            nested = _rank_array(ranks)
            mesh, ranks = mesh or nested.shape, _native.rank_text(nested.ravel().tolist())
        fields = {
            "sbp": sbp if isinstance(sbp, str) else ",".join(sbp),
            "mesh": mesh and "x".join(map(str, mesh)),
            "ranks": ranks,
            "devices": devices if devices is None or isinstance(devices, str) else ",".join(devices),
            "per_node": per_node,
            "cut": cut,
        }
        self._read(
            " ".join(f"{key}={str(value).replace(' ', '')}" for key, value in fields.items() if value is not None)
        )

    @classmethod
    def parse(cls, text: str) -> Placement:
        placement = object.__new__(cls)
        placement._read(text)
        return placement

    def slices(self, rank: int, whole_shape: Sequence[int]) -> tuple[slice, ...]:
        """Where a rank's part lies in the whole tensor. Under F, that has all its elements in its last dimension."""
        offset, shape = _native.box_of(self.text, rank, list(whole_shape))
        return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"steptape.Placement.parse({self.text!r})"

    def _read(self, text: str) -> None:
        text, sbp, mesh, ranks, devices, balanced = _native.parse_placement(text)
        vars(self).update(sbp=tuple(sbp), mesh=tuple(mesh), ranks=tuple(ranks), devices=tuple(devices))
        vars(self).update(cut="balanced" if balanced else "chunks", text=text)


@dataclass(frozen=True)
class Part:
    """This rank's part of a tensor. A recorder takes it wherever it takes a tensor. A split needs `whole_shape`."""

    value: object
    placement: Placement | str
    whole_shape: Sequence[int] = ()


@dataclass(frozen=True)
class Collective:
    """Marks an op as the start of an exchange between ranks, or as its completion.

    The outputs of the start are what this rank sends, and those of the completion are what it received. All `ranks`
    must give the same `group` and `sequence`.
    """

    group: str
    ranks: Sequence[int]
    sequence: int
    completed: bool = field(default=False, kw_only=True)


def _rank_array(ranks: Any) -> np.ndarray[Any, Any]:
    try:
        nested = np.atleast_1d(np.asarray(ranks))
    except ValueError:
        nested = np.empty(0)
    if nested.dtype.kind not in "iu" or nested.min() < 0 or nested.max() >= 2**31:
        raise InvalidArgument(f"ranks is {ranks!r}, and must be numbers from 0 on, in lists of equal length")
    return nested
