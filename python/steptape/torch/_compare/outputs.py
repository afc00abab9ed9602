"""Pairs the outputs of two runs, which may differ in number, in shape and in how the rows are shared among calls."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from .measure import SAME, distance, norm
from .pair import Pair, Take
from .results import Output, Results
from .rows import nearest_rows, row_distances

_SHARE_OF_THE_LARGEST = 1e-3  # An output that should be zero is measured against the others.
_MOST_EXTRA_COLUMNS = 0.1  # A vocabulary may be padded by this share.
_MOST_DIMENSIONS_TO_PERMUTE = 5
_SAME_ROW = 1e-5
_FAINTEST_ROW = 1e4  # A row counts as wrong if the worst is at most this many times as far off.

Arrange = Callable[[list[torch.Tensor]], torch.Tensor]


class _Group(NamedTuple):
    """Some outputs of one run."""

    places: list[int]  # Among all of them.
    outputs: list[Output]

    @property
    def wide(self) -> list[torch.Tensor]:
        return [output.wide for output in self.outputs]

    @property
    def name(self) -> str:
        names = [*dict.fromkeys(output.name for output in self.outputs)]
        return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")

    @property
    def numel(self) -> int:
        return sum(output.wide.numel() for output in self.outputs)

    def take(self, arrange: Arrange) -> Take:
        def take(results: Results, in_float64: bool) -> torch.Tensor:
            outputs = (results.outputs[place] for place in self.places)
            return arrange([output.wide if in_float64 else output.native for output in outputs])

        return take


class _Arrangement(NamedTuple):
    """Makes two tensors of one shape from two groups."""

    a: Arrange
    b: Arrange
    note: str = ""
    blamed: tuple[int | None, int | None] = None, None  # In each group, the first output with a row that is wrong.


class OutputPairs:
    def __init__(self, a: Results, b: Results, steps_a: Sequence[int], steps_b: Sequence[int]) -> None:
        self.pairs: list[Pair] = []
        self.notes: list[str] = []
        ours, theirs = _in_steps(a, steps_a), _in_steps(b, steps_b)
        floats = (x for x in (*ours.wide, *theirs.wide) if x.is_floating_point())
        self._least_size = _SHARE_OF_THE_LARGEST * max((norm(x) / math.sqrt(x.numel()) for x in floats), default=0.0)
        if _shapes(ours) == _shapes(theirs):
            self._pair_in_order(ours, theirs)
        else:
            self._pair_by_width(ours, theirs)

    def _pair_by_width(self, ours: _Group, theirs: _Group) -> None:
        groups_a, groups_b = _by_width(ours), _by_width(theirs)
        for width in [width for width in groups_a if width in groups_b]:
            self._pair(groups_a.pop(width), groups_b.pop(width))
        is_all = not self.pairs and len(groups_a) == len(groups_b) == 1
        for (width_a, x), (width_b, y) in itertools.product([*groups_a.items()], [*groups_b.items()]):
            is_free = width_a in groups_a and width_b in groups_b
            if is_free and self._pair(x, y, must_agree=not is_all and x.numel != y.numel and not _is_padded(x, y)):
                del groups_a[width_a], groups_b[width_b]
        for side, groups in (("A", groups_a), ("B", groups_b)):
            self.notes += [f"Only {side} returns {group.name}, so that is not compared." for group in groups.values()]

    def _pair_in_order(self, ours: _Group, theirs: _Group) -> None:
        for number in range(len(ours.places)):
            x, y = (_Group([group.places[number]], [group.outputs[number]]) for group in (ours, theirs))
            self._add(x, y, *self._best(x, y, _same_shape(x.outputs[0], y.outputs[0])))

    def _pair(self, x: _Group, y: _Group, *, must_agree: bool = False) -> bool:
        if _shapes(x) == _shapes(y):
            self._pair_in_order(x, y)
            return True
        best, gap = self._best(x, y, _other_shapes(x, y))
        if best and gap > SAME and not any(tensor.dim() for tensor in (*x.wide, *y.wide)):
            self.notes.append(
                f"{y.name} is one number for each call, and the runs have other calls, so it is not compared."
            )
        elif best and (gap <= SAME or not must_agree):
            self._add(x, y, best, gap)
        else:
            return False
        return True

    def _best(self, x: _Group, y: _Group, ways: Iterator[_Arrangement]) -> tuple[_Arrangement | None, float]:
        best, least = None, math.inf
        for way in ways:
            ours = way.a(x.wide)
            gap = distance(ours, way.b(y.wide), self._least_norm(ours))
            # Fewer numbers may agree a little better by chance.
            if best is None or gap < least / 2:
                best, least = way, gap
            if least <= SAME:
                break
        return best, least

    def _least_norm(self, like: torch.Tensor) -> float:
        return self._least_size * math.sqrt(like.numel()) if like.is_floating_point() else 0.0

    def _add(self, x: _Group, y: _Group, way: _Arrangement | None, gap: float) -> None:
        assert way is not None
        ours = way.a(x.wide)
        blamed = [
            group.outputs if at is None else [group.outputs[at]] for group, at in zip((x, y), way.blamed, strict=True)
        ]
        nodes = [[node for output in outputs for node in output.nodes] for outputs in blamed]
        takes = x.take(way.a), y.take(way.b)
        self.pairs.append(
            Pair(f"output {y.name}", blamed[1][0].step, takes, (nodes[0], nodes[1]), self._least_norm(ours), gap)
        )
        self.notes += [way.note] if way.note and gap <= SAME else []


def _in_steps(results: Results, steps: Sequence[int]) -> _Group:
    places = [place for place, output in enumerate(results.outputs) if output.step in steps]
    return _Group(places, [results.outputs[place] for place in places])


def _shapes(group: _Group) -> list[torch.Size]:
    return [tensor.squeeze().shape for tensor in group.wide]


def _by_width(group: _Group) -> dict[tuple[bool, int], _Group]:
    groups: dict[tuple[bool, int], _Group] = defaultdict(lambda: _Group([], []))
    for place, output in zip(*group, strict=True):
        same = groups[output.wide.is_floating_point(), output.wide.shape[-1] if output.wide.dim() else 0]
        same.places.append(place)
        same.outputs.append(output)
    return dict(groups)


def _flat(tensors: list[torch.Tensor]) -> torch.Tensor:
    return tensors[0].flatten() if len(tensors) == 1 else torch.cat([tensor.flatten() for tensor in tensors])


def _masks_of(output: Output) -> list[torch.Tensor]:
    return [mask for mask in output.masks if output.wide.dim() > 1 and mask.shape == output.wide.shape[:2]]


def _same_shape(x: Output, y: Output) -> Iterator[_Arrangement]:
    yield _Arrangement(_flat, _flat)
    for mask in (*_masks_of(x), *_masks_of(y)) if x.wide.shape == y.wide.shape else ():
        real = partial(lambda mask, tensors: tensors[0][mask], mask)
        yield _Arrangement(real, real, f"{y.name} differs only where the attention mask marks padding.")


def _is_padded(x: _Group, y: _Group) -> bool:
    if not (x.wide[0].dim() and y.wide[0].dim()):
        return False
    narrow, wide = sorted(group.wide[0].shape[-1] for group in (x, y))
    return (
        narrow < wide <= narrow * (1 + _MOST_EXTRA_COLUMNS)
        and x.numel // x.wide[0].shape[-1] == y.numel // y.wide[0].shape[-1]
    )


def _other_shapes(x: _Group, y: _Group) -> Iterator[_Arrangement]:
    if not any(tensor.dim() for tensor in (*x.wide, *y.wide)):
        for total in (torch.sum, torch.mean):  # As with the losses of accumulated batches.
            combine = partial(lambda total, tensors: total(_flat(tensors).double()), total)
            yield _Arrangement(combine, combine)
        return
    axes_a, axes_b = _steady_axes(x), _steady_axes(y)
    shared = [(i, j) for (i, n), (j, m) in itertools.product(axes_a.items(), axes_b.items()) if n == m]
    if (-1, -1) in shared:
        yield from _by_rows(x, y, -1, -1)
    if x.numel == y.numel:
        yield _Arrangement(_flat, _flat)
        yield from _permuted(x, y)
    if _is_padded(x, y):
        width = min(axes_a[-1], axes_b[-1])
        cut = partial(lambda width, tensors: _flat([tensor[..., :width] for tensor in tensors]), width)
        yield _Arrangement(cut, cut, f"Only the first {width} columns of {y.name} are in both runs.")
    for i, j in shared:
        if (i, j) != (-1, -1) and axes_a[i] > 1:
            yield from _by_rows(x, y, i, j)


def _steady_axes(group: _Group) -> dict[int, int]:
    """The dimensions that have one size in all of its outputs, counted from the last."""
    shapes = [tensor.shape for tensor in group.wide]
    axes = range(-1, -1 - min(map(len, shapes)), -1)
    return {axis: shapes[0][axis] for axis in axes if len({shape[axis] for shape in shapes}) == 1}


def _permuted(x: _Group, y: _Group) -> Iterator[_Arrangement]:
    rank = x.wide[0].dim()
    if len(x.wide) == len(y.wide) and rank <= _MOST_DIMENSIONS_TO_PERMUTE and all(t.dim() == rank for t in x.wide):
        for order in itertools.permutations(range(rank)):
            if all(ours.permute(order).shape == theirs.shape for ours, theirs in zip(x.wide, y.wide, strict=True)):
                yield _Arrangement(
                    partial(lambda order, tensors: _flat([t.permute(order) for t in tensors]), order), _flat
                )


def _rows(axis: int, chosen: torch.Tensor | None, tensors: list[torch.Tensor]) -> torch.Tensor:
    parts = [tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis]) for tensor in tensors]
    rows = parts[0] if len(parts) == 1 else torch.cat(parts)
    return rows if chosen is None else rows[chosen]


def _real_rows(group: _Group, axis: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The numbers of the rows that are no padding, and for every row the output that it lies in."""
    real, owners = [], []
    for number, output in enumerate(group.outputs):
        count, masks = output.wide.numel() // output.wide.shape[axis], _masks_of(output)
        has_mask = axis == -1 and output.wide.dim() > 2 and masks
        real.append(
            masks[0].flatten().repeat_interleave(count // masks[0].numel())
            if has_mask
            else torch.ones(count, dtype=torch.bool)
        )
        owners.append(torch.full((count,), number))
    return torch.cat(real).nonzero()[:, 0], torch.cat(owners)


def _by_rows(x: _Group, y: _Group, axis_a: int, axis_b: int) -> Iterator[_Arrangement]:
    """Each row of one run must be among the other's. If they have equally many, that must hold both ways."""
    ours, theirs = _rows(axis_a, None, x.wide), _rows(axis_b, None, y.wide)
    in_b, in_a = (
        _look_up("A", x, axis_a, ours, theirs),
        _look_up("B", y, axis_b, theirs, ours),
    )
    from_a, from_b = torch.stack([in_b.rows, in_b.partners]), torch.stack([in_a.partners, in_a.rows])
    ways = [(from_a, in_a.note, (in_b.blamed, None)), (from_b, in_b.note, (None, in_a.blamed))]
    if len(in_b.rows) == len(in_a.rows):
        ways = [(torch.cat([from_a, from_b], 1).unique(dim=1), "", (in_b.blamed, in_a.blamed))]
    for (rows_a, rows_b), note, blamed in ways[::-1] if len(in_a.rows) < len(in_b.rows) else ways:
        yield _Arrangement(partial(_rows, axis_a, rows_a), partial(_rows, axis_b, rows_b), note, blamed)


class _Found(NamedTuple):
    rows: torch.Tensor  # Those of a group that are no padding,
    partners: torch.Tensor  # and for each the nearest of the other run.
    blamed: int | None
    note: str  # On those that have no partner.


def _look_up(side: str, group: _Group, axis: int, ours: torch.Tensor, theirs: torch.Tensor) -> _Found:
    rows, owners = _real_rows(group, axis)
    partners = nearest_rows(ours[rows], theirs)
    errors = row_distances(ours[rows], theirs[partners])
    alone = int((errors > _SAME_ROW).sum())
    note = f"Only {side} computes {alone} of the {len(rows)} rows of {group.name}, so those are not compared."
    wrong = rows[errors > max(SAME, errors.max().item() / _FAINTEST_ROW)]
    return _Found(rows, partners, int(owners[wrong[0]]) if len(wrong) else None, note if alone else "")
