"""Knows a tensor by the hashes of its rows and columns, which a transposed, fused, split or permuted copy shares."""

from collections.abc import Iterable, Sequence

import numpy as np
import numpy.typing as npt
import torch

from .._rerun.distances import parts_of

Hashes = npt.NDArray[np.int64]

_LONGEST_VECTOR = 1 << 20


def hashes_of(values: torch.Tensor) -> list[Hashes]:
    """For each way to cut the tensor into lines, the hashes of those. A hash ignores the order of its numbers."""
    numbers = parts_of(values).squeeze()
    plain = (numbers.float() + 0.0).view(torch.int32)  # The sum copies, and turns -0 into 0.
    bits = plain.bitwise_xor_(plain >> 15).square_().numpy()
    ways = [bits.sum(dtype=np.int64).reshape(1)]
    if bits.ndim > 1:
        by_first, by_last = bits.reshape(len(bits), -1), bits.reshape(-1, bits.shape[-1])
        ways += [by_last.sum(1, dtype=np.int64), by_last.sum(0, dtype=np.int64)]
        ways += [by_first.sum(1, dtype=np.int64)] if bits.ndim > 2 else []
    found = [np.unique(way[way != 0]) for way in ways]
    if bits.ndim == 1:  # A fused vector shares its runs of three. Their hashes stay in order.
        vector = bits[:_LONGEST_VECTOR].astype(np.int64)
        runs = vector[:-2] + 3 * vector[1:-1] + 7 * vector[2:]
        runs = runs[np.sort(np.unique(runs, return_index=True)[1])]
        found.append(runs[runs != 0])
    return found


def is_of_matrix(ways: Sequence[Hashes]) -> bool:
    return len(ways) > 2


def pool_of(hashes: Iterable[Sequence[Hashes]]) -> Hashes:
    return np.sort(np.concatenate([np.zeros(1, np.int64), *(way for ways in hashes for way in ways)]))


def share_in(ways: Sequence[Hashes], pool: Hashes) -> float:
    """A tensor of zeros has no hashes, and counts as found."""
    found = [pool[np.searchsorted(pool, way).clip(max=len(pool) - 1)] == way for way in ways if len(way)]
    if (
        len(found) == len(ways) == 2
    ):  # Of a vector, each number counts that is in some run. The runs over a seam are new.
        found[1] = np.convolve(found[1], np.ones(3)) > 0
    return max((float(each.mean()) for each in found), default=1.0)
