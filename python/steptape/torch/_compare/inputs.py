"""Gives both runs the same inputs, where they differ only by rounding.

Names and layouts play no part. A tensor is known by the hashes of its rows and columns, which a transposed, fused,
split or permuted copy shares.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch

from .._rerun.distances import numbers_of
from .._rerun.float64 import widen
from .._rerun.recipe import Key
from .measure import is_short
from .run import Input

Hashes = npt.NDArray[np.int64]

_NARROWEST_FIRST = (torch.bfloat16, torch.float16, torch.float32)
_SHARE_FOR_ROUNDING = 0.1  # Of a tensor's rows. Chance gives far fewer, and a table may be longer on one side.
_SHARE_FOR_PAIRING = 0.9
_TWIN_TOLERANCE = 8 * torch.finfo(torch.float32).eps
_LONGEST_VECTOR = 1 << 20
_MOST_TABLE_NUMBERS = 1 << 24
_FEWEST_TABLE_NUMBERS = 2
_HEAD = 16


@dataclass
class Treatment:
    rounded_to: torch.dtype | None = None  # The other run has it in this narrower dtype.
    twin: Input | None = None  # The other run's, which was computed in another way and stands in for it.
    is_paired: bool = True  # Whether the other run has its numbers.

    def apply(self, native: torch.Tensor) -> torch.Tensor:
        if self.twin:
            return widen(self.twin.read().reshape(native.shape).to(native.device))
        return widen(native.to(self.rounded_to) if self.rounded_to else native)


class Inputs:
    """What to do with each input of one run."""

    def __init__(self) -> None:
        self.treatments: dict[Key, Treatment] = defaultdict(Treatment)
        self._table = torch.zeros(0)  # The sorted numbers of the other run's unpaired inputs,
        self._owners = torch.zeros(0, dtype=torch.int32)  # and for each, its place in the next.
        self._theirs: list[Treatment] = []

    def pins(self, native: torch.Tensor) -> bool:
        """Whether this result of an op is, bit for bit, part of a table that the other run computed beforehand.

        It then keeps its rounded values, as that table has.
        """
        if not self._theirs or native.dtype not in (torch.float32, torch.complex64):
            return False
        numbers = (torch.view_as_real(native.resolve_conj()) if native.is_complex() else native).flatten()
        if len(numbers) < _FEWEST_TABLE_NUMBERS:
            return False
        for some in (numbers[-_HEAD:].cpu(), numbers.cpu()):
            places = torch.searchsorted(self._table, some.contiguous()).clamp_(max=len(self._table) - 1)
            if not torch.equal(self._table[places], some):
                return False
        owners = self._owners[places[~is_short(some)]].unique().tolist()
        for owner in owners:
            self._theirs[owner].is_paired = True
        return bool(owners)

    def learn_tables(self, tables: Iterable[tuple[Input, Treatment]]) -> None:
        numbers: list[torch.Tensor] = []
        room = _MOST_TABLE_NUMBERS
        for table, treatment in sorted(tables, key=lambda pair: pair[0].key.numbers):
            room -= table.key.numbers
            if room >= 0 and table.key.numbers > 1 and (values := table.read()).itemsize >= torch.float32.itemsize:
                numbers.append(numbers_of(values).float().flatten())
                self._theirs.append(treatment)
        if numbers:
            self._table, order = torch.cat(numbers).nan_to_num(torch.inf).sort()
            lengths = torch.tensor([*map(len, numbers)])
            self._owners = torch.arange(len(numbers), dtype=torch.int32).repeat_interleave(lengths)[order]


def reconcile(a: Iterable[Input], b: Iterable[Input]) -> tuple[Inputs, Inputs]:
    sides = [{each.key: each for each in side if each.key.numbers} for side in (a, b)]
    result = Inputs(), Inputs()
    if sides[0].keys() == sides[1].keys() and len({key.dtype for key in sides[0]}) == 1:
        return result
    rounded_to, hashes, heads = _round(sides[0] | sides[1])
    for ours, theirs, inputs in zip(sides, sides[::-1], result, strict=True):
        pool = _pool(hashes[key] for key in theirs)
        for key in ours:
            is_paired = key in theirs or _share(hashes[key], pool) >= _SHARE_FOR_PAIRING
            inputs.treatments[key] = Treatment(rounded_to.get(key), is_paired=is_paired)
    for key, twin in _twins(sides[0], sides[1], heads).items():
        result[0].treatments[key] = Treatment(result[1].treatments[twin.key].rounded_to, twin)
        result[1].treatments[twin.key].is_paired = True
    for theirs, inputs, other in zip(sides[::-1], result, result[::-1], strict=True):
        pairs = ((each, other.treatments[key]) for key, each in theirs.items() if each.is_from_the_start)
        inputs.learn_tables(pair for pair in pairs if not pair[1].is_paired)
    return result


def _round(inputs: dict[Key, Input]) -> tuple[dict[Key, torch.dtype], dict[Key, list[Hashes]], dict[Key, torch.Tensor]]:
    """Rounds each input of which either run has a narrower copy. With master weights, a run has one itself."""
    pools: dict[torch.dtype, Hashes] = {}
    rounded_to: dict[Key, torch.dtype] = {}
    hashes, heads = {}, {}
    by_dtype: dict[int, list[Input]] = defaultdict(list)
    for each in inputs.values():
        by_dtype[each.key.dtype].append(each)
    dtypes = {code: min(group, key=lambda each: each.key.numbers).read().dtype for code, group in by_dtype.items()}
    for code, dtype in sorted(dtypes.items(), key=lambda item: item[1].itemsize):
        narrower = [other for other in _NARROWEST_FIRST if other in pools and other.itemsize < dtype.itemsize]
        for key, read, _ in by_dtype[code]:
            values = read()
            heads[key] = values.flatten()[-_HEAD:].clone()
            for other in narrower if not dtype.is_complex else ():
                hashes[key] = _hashes(rounded := values.to(other))
                if _share(hashes[key], pools[other]) >= _SHARE_FOR_ROUNDING:
                    rounded_to |= {} if torch.equal(rounded.to(dtype), values) else {key: other}
                    break
            else:
                hashes[key] = _hashes(values)
        pools[dtype] = _pool(hashes[each.key] for each in by_dtype[code])
    return rounded_to, hashes, heads


def _twins(a: dict[Key, Input], b: dict[Key, Input], heads: dict[Key, torch.Tensor]) -> dict[Key, Input]:
    """For inputs of A, those of B that differ only in the last bits of float32."""

    def are_close(x: torch.Tensor, y: torch.Tensor) -> bool:
        is_alike = min(x.itemsize, y.itemsize) >= torch.float32.itemsize and x.is_complex() == y.is_complex()
        both_exact = x.dtype == y.dtype == torch.float64
        return is_alike and not both_exact and torch.allclose(widen(x), widen(y), _TWIN_TOLERANCE, 0)

    by_size: dict[int, list[Key]] = defaultdict(list)
    for key in b.keys() - a.keys():
        by_size[key.numbers].append(key)
    twins = {}
    for key in a.keys() - b.keys():
        for other in sorted(by_size[key.numbers]):
            if are_close(heads[key], heads[other]) and are_close(a[key].read().flatten(), b[other].read().flatten()):
                twins[key] = b[other]
    return twins


def _hashes(values: torch.Tensor) -> list[Hashes]:
    """For each way to cut the tensor into lines, the hashes of those. A hash ignores the order of its numbers."""
    numbers = (torch.view_as_real(values) if values.is_complex() else values).squeeze()
    plain = (numbers.float() + 0.0).view(torch.int32)  # The sum copies, and turns -0 into 0.
    bits = plain.bitwise_xor_(plain >> 15).square_().numpy()
    ways = [bits.sum(dtype=np.int64).reshape(1)]
    if bits.ndim > 1:
        by_first, by_last = bits.reshape(len(bits), -1), bits.reshape(-1, bits.shape[-1])
        ways += [by_last.sum(1, dtype=np.int64), by_last.sum(0, dtype=np.int64)]
        ways += [by_first.sum(1, dtype=np.int64)] if bits.ndim > 2 else []
    if bits.ndim == 1:
        vector = bits[:_LONGEST_VECTOR].astype(np.int64)
        ways.append(vector[:-2] + 3 * vector[1:-1] + 7 * vector[2:])  # A fused vector shares its runs of three.
    return [np.unique(way[way != 0]) for way in ways]


def _pool(hashes: Iterable[Sequence[Hashes]]) -> Hashes:
    return np.sort(np.concatenate([np.zeros(1, np.int64), *(way for ways in hashes for way in ways)]))


def _share(ways: Sequence[Hashes], pool: Hashes) -> float:
    """A tensor of zeros has no hashes, and counts as found."""
    found = (pool[np.searchsorted(pool, way).clip(max=len(pool) - 1)] == way for way in ways if len(way))
    return max((float(each.mean()) for each in found), default=1.0)
