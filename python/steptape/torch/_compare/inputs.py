"""Gives both runs the same inputs, where they differ only by rounding. Names and layouts play no part."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable

import torch

from .._rerun.distances import numbers_of
from .._rerun.float64 import widen
from .._rerun.recipe import Key
from .hashes import Hashes, hashes_of, is_of_matrix, pool_of, share_in
from .run import Input
from .tables import Tables
from .treatment import Treatment

_NARROWEST_FIRST = (torch.bfloat16, torch.float16, torch.float32)
_SHARE_FOR_ROUNDING = 0.1  # Of a tensor's rows. Chance gives far fewer, and a table may be longer on one side.
_SHARE_FOR_PAIRING = 0.9
_TWIN_TOLERANCE = 8 * torch.finfo(torch.float32).eps
_HEAD = 16


class Inputs:
    """What to do with each input of one run."""

    def __init__(self) -> None:
        self.treatments: dict[Key, Treatment] = defaultdict(Treatment)
        self.tables = Tables([])  # The other run's.


def reconcile(a: Iterable[Input], b: Iterable[Input]) -> tuple[Inputs, Inputs]:
    sides = [{each.key: each for each in side if each.key.numbers} for side in (a, b)]
    result = Inputs(), Inputs()
    if sides[0].keys() == sides[1].keys() and len({key.dtype for key in sides[0]}) == 1:
        return result
    rounded_to, hashes, heads = _round(sides[0] | sides[1])
    for ours, theirs, inputs in zip(sides, sides[::-1], result, strict=True):
        pool, sizes = pool_of(hashes[key] for key in theirs), {key.numbers for key in theirs.keys() - ours.keys()}
        for key in ours:
            # A few rows of its own are padding, unless the other run has a matrix of just this size.
            needed = 1.0 if key.numbers in sizes and is_of_matrix(hashes[key]) else _SHARE_FOR_PAIRING
            is_paired = key in theirs or share_in(hashes[key], pool) >= needed
            inputs.treatments[key] = Treatment(rounded_to.get(key), None, key not in theirs, is_paired)
    for key, twin in _twins(sides[0], sides[1], heads).items():
        result[0].treatments[key] = Treatment(result[1].treatments[twin.key].rounded_to, twin)
        result[1].treatments[twin.key].is_paired = True
    for theirs, inputs, other in zip(sides[::-1], result, result[::-1], strict=True):
        pairs = ((each, other.treatments[key]) for key, each in theirs.items() if each.may_be_table)
        inputs.tables = Tables(pair for pair in pairs if not pair[1].is_paired)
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
                hashes[key] = hashes_of(rounded := values.to(other))
                if share_in(hashes[key], pools[other]) >= _SHARE_FOR_ROUNDING:
                    rounded_to |= {} if torch.equal(rounded.to(dtype), values) else {key: other}
                    break
            else:
                hashes[key] = hashes_of(values)
        pools[dtype] = pool_of(hashes[each.key] for each in by_dtype[code])
    return rounded_to, hashes, heads


def _twins(a: dict[Key, Input], b: dict[Key, Input], heads: dict[Key, torch.Tensor]) -> dict[Key, Input]:
    """For inputs of A, those of B that differ only in the last bits of float32."""

    def are_close(x: torch.Tensor, y: torch.Tensor) -> bool:
        is_alike = min(x.itemsize, y.itemsize) >= torch.float32.itemsize and x.is_complex() == y.is_complex()
        both_exact = x.dtype == y.dtype == torch.float64
        return is_alike and not both_exact and torch.allclose(widen(x), widen(y), _TWIN_TOLERANCE, 0)

    def likeness(key: Key) -> tuple[int, float]:
        return key.numbers, numbers_of(heads[key]).abs().nan_to_num(0.0, 0.0).sum().item()

    theirs = sorted((*likeness(key), key) for key in b.keys() - a.keys())
    twins = {}
    for key in a.keys() - b.keys():
        numbers, size = likeness(key)
        first = bisect.bisect_left(theirs, (numbers, size * (1 - 2 * _TWIN_TOLERANCE)))
        last = bisect.bisect_right(theirs, (numbers, math.nextafter(size * (1 + 2 * _TWIN_TOLERANCE), math.inf)))
        for *_, other in theirs[first:last]:
            if are_close(heads[key], heads[other]) and are_close(a[key].read().flatten(), b[other].read().flatten()):
                twins[key] = b[other]
                break
    return twins
