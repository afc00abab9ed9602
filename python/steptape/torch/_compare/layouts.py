"""The ways in which two groups of outputs can hold the same numbers: in place, reshaped, permuted or padded."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch

from .group import Arrangement, Group, flat
from .returned import Output, Returned
from .rows import by_rows

_MOST_PADDED = 1.5  # A vocabulary may be padded to this many times its size.
_MOST_DIMENSIONS_TO_PERMUTE = 5


def in_place(x: Output, y: Output) -> Iterator[Arrangement]:
    yield Arrangement(flat, flat)
    for mask in (*x.masks, *y.masks) if x.wide.shape == y.wide.shape else ():
        real = partial(lambda mask, tensors: tensors[0][mask], mask)
        yield Arrangement(real, real, f"{y.name} differs only where the attention mask marks padding.")


def in_other_shapes(x: Group, y: Group, returned: tuple[Returned, Returned]) -> Iterator[Arrangement]:
    if x.numel == y.numel:
        yield Arrangement(flat, flat)
        yield from _permuted(x, y)
    if x.is_of_scalars and y.is_of_scalars:
        yield from _of_scalars(x, y)
    if x.is_of_scalars or y.is_of_scalars or not all(each.is_floating_point() for each in (*x.wide, *y.wide)):
        return  # Rows of integers are equal by chance.
    axes_a, axes_b = _steady_axes(x), _steady_axes(y)
    if is_padded(x, y, returned):
        width = min(axes_a[-1], axes_b[-1])
        cut = partial(lambda width, tensors: flat([tensor[..., :width] for tensor in tensors]), width)
        yield Arrangement(cut, cut, f"Only the first {width} columns of {y.name} are in both runs.")
    for (i, n), (j, m) in itertools.product(axes_a.items(), axes_b.items()):
        if n == m and ((i, j) == (-1, -1) or (n > 1 and x.numel == y.numel)):
            yield from by_rows(x, y, (i, j), has_other_inputs=have_other_inputs(returned))


def have_other_inputs(returned: tuple[Returned, Returned]) -> bool:
    """Whether the runs take their samples in other portions, as with a cache, padding or smaller batches."""
    return +returned[0].input_sizes != +returned[1].input_sizes


def is_padded(x: Group, y: Group, returned: tuple[Returned, Returned]) -> bool:
    """Whether one run has a weight with more rows, and its output so many more columns."""
    widths = [_steady_axes(group).get(-1, 0) for group in (x, y)]
    if not all(width in each.weight_sizes for width, each in zip(widths, returned, strict=True)):
        return False
    return min(widths) < max(widths) <= min(widths) * _MOST_PADDED and x.numel // widths[0] == y.numel // widths[1]


def _of_scalars(x: Group, y: Group) -> Iterator[Arrangement]:
    for total in (torch.sum, torch.mean):  # As with the losses of accumulated batches.
        combine = partial(lambda total, tensors: total(flat(tensors).double()), total)
        yield Arrangement(combine, combine)
    count = min(x.numel, y.numel)
    first = partial(lambda count, tensors: flat(tensors[:count]), count)
    if len({output.name for output in (x if x.numel > count else y).outputs}) > count:
        yield Arrangement(first, first, f"Only {'A' if x.numel > count else 'B'} returns further numbers.")


def _steady_axes(group: Group) -> dict[int, int]:
    """The dimensions that have one size in all of its outputs, counted from the last."""
    shapes = [tensor.shape for tensor in group.wide]
    axes = range(-1, -1 - min(map(len, shapes)), -1)
    return {axis: shapes[0][axis] for axis in axes if len({shape[axis] for shape in shapes}) == 1}


def _permuted(x: Group, y: Group) -> Iterator[Arrangement]:
    rank = x.wide[0].dim()
    if len(x.wide) == len(y.wide) and rank <= _MOST_DIMENSIONS_TO_PERMUTE and all(t.dim() == rank for t in x.wide):
        for order in itertools.permutations(range(rank)):
            if all(ours.permute(order).shape == theirs.shape for ours, theirs in zip(x.wide, y.wide, strict=True)):
                yield Arrangement(
                    partial(lambda order, tensors: flat([t.permute(order) for t in tensors]), order), flat
                )
