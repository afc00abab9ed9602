"""Finds the rows of one run's outputs among the other's, as a cache, padding or smaller batches share them out.

That some rows are among others is not enough, since a wrong stride or a stale buffer gives that too.
"""

from collections.abc import Iterator
from functools import partial

import torch

from .group import Arrangement, Group
from .measure import SAME
from .nearest import classes_of, nearest_rows, row_distances

_SAME_ROW = 1e-4  # Rounded inputs may put noise on equal rows.
_FAINTEST_ROW = 1e4  # A row counts as wrong if the worst is at most this many times as far off.


def by_rows(x: Group, y: Group, axes: tuple[int, int], *, has_other_inputs: bool) -> Iterator[Arrangement]:
    """Each row of one run must be among the other's. If they have equally many, that must hold both ways."""
    a, b = _Rows("A", x, axes[0]), _Rows("B", y, axes[1])
    a.look_up(b)
    b.look_up(a)
    from_a, from_b = torch.stack([a.real, a.partners]), torch.stack([b.partners, b.real])
    ways = [(from_a, a, b, (a.blamed(), None)), (from_b, b, a, (None, b.blamed()))]
    if len(a.real) == len(b.real):
        ways = [(torch.cat([from_a, from_b], 1).unique(dim=1), a, b, (a.blamed(), b.blamed()))]
    for (rows_a, rows_b), part, whole, blamed in ways[::-1] if len(b.real) < len(a.real) else ways:
        note = whole.describe_own() and f"{whole.describe_own()}, so those are not compared."
        doubt = _doubt(part, whole, has_other_inputs=has_other_inputs)
        yield Arrangement(partial(_rows, axes[0], rows_a), partial(_rows, axes[1], rows_b), note, doubt, blamed)


def _doubt(part: "_Rows", whole: "_Rows", *, has_other_inputs: bool) -> str:
    if not whole.has_only_rows_to_spare(part, has_other_inputs=has_other_inputs):
        return f"{whole.describe_own()}, and neither a cache nor padding explains that."
    for ours, theirs in [(part, whole)] + [(whole, part)] * (not has_other_inputs):
        if ours.repeats_more_than(theirs):
            return f"{ours.group.name} repeats rows in {ours.side} more often than {theirs.side} has them."
    if not (part.is_in_order_of(whole) or whole.is_in_order_of(part)):
        return f"The runs return the rows of {part.group.name} in another order."
    return ""


def _rows(axis: int, chosen: torch.Tensor | None, tensors: list[torch.Tensor]) -> torch.Tensor:
    parts = [tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis]) for tensor in tensors]
    rows = parts[0] if len(parts) == 1 else torch.cat(parts)
    return rows if chosen is None else rows[chosen]


class _Rows:
    def __init__(self, side: str, group: Group, axis: int) -> None:
        self.side, self.group = side, group
        self.all = _rows(axis, None, group.wide)
        is_real, owners, sequences = [], [], []
        for number, output in enumerate(group.outputs):
            count = output.wide.numel() // output.wide.shape[axis]
            mask = output.masks[0] if output.masks and axis == -1 and output.wide.dim() > 2 else torch.tensor(True)
            is_real.append(mask.flatten().repeat_interleave(count // mask.numel()))
            owners.append(torch.full((count,), number))
            length = output.wide.shape[-2] if output.wide.dim() > 1 and axis == -1 else count
            sequences.append(torch.arange(count) % length == 0)
        self.real = torch.cat(is_real).nonzero()[:, 0]  # The rows that are no padding. The rest is for each of those.
        self._owners, self._sequences = torch.cat(owners)[self.real], torch.cat(sequences).cumsum(0)[self.real]
        self._classes = classes_of(self.all)

    def look_up(self, other: "_Rows") -> None:
        rows = self.all if len(self.real) == len(self.all) else self.all[self.real]
        self.partners = nearest_rows(rows, other.all)
        self._errors = row_distances(rows, other.all[self.partners])
        self._is_found = self._errors <= _SAME_ROW

    def blamed(self) -> int | None:
        wrong = self._owners[self._errors > max(SAME, self._errors.max().item() / _FAINTEST_ROW)]
        return int(wrong[0]) if len(wrong) else None

    def describe_own(self) -> str:
        own = int((~self._is_found).sum())
        return f"{own} of the {len(self.real)} rows of {self.group.name} are in {self.side} alone" if own else ""

    def has_only_rows_to_spare(self, other: "_Rows", *, has_other_inputs: bool) -> bool:
        """The other run may lack whole outputs, or all but the last row of each sequence.

        With other inputs it may also lack the start of each sequence, or the padding.
        """
        outputs, theirs = self.group.outputs, other.group.outputs
        may_lack_outputs = len({each.name for each in outputs}) > len({each.name for each in theirs}) or (
            has_other_inputs and outputs[0].step != outputs[-1].step
        )
        counts = torch.isin(self._owners, self._owners[self._is_found]) | (not may_lack_outputs)
        found, sequences = self._is_found[counts], self._sequences[counts].unique(return_inverse=True)[1]
        if found.all():
            return True
        goes_on = sequences.diff() == 0
        begins = found & torch.cat([torch.tensor([True]), ~goes_on | ~found[:-1]])
        if (torch.bincount(sequences[begins], minlength=int(sequences[-1]) + 1) != 1).any():
            return False
        has_every_end = found[:-1][~goes_on].all() and found[-1]
        lengths = torch.bincount(sequences[found])
        if has_other_inputs:
            return bool(has_every_end or len(lengths.unique()) > 1)
        return bool(has_every_end and (lengths == 1).all())

    def repeats_more_than(self, other: "_Rows") -> bool:
        """Within one output. A run without a cache computes the same rows again in each call."""
        keys = self._owners * len(self.all) + self._classes[self.real]
        _, inverse, repeats = keys.unique(return_inverse=True, return_counts=True)
        return bool((repeats[inverse] > other._copies()[self.partners])[self._is_found].any())

    def is_in_order_of(self, other: "_Rows") -> bool:
        """Within each output, and from one output of a step to the next. A row with several partners is in any."""
        is_certain = self._is_found & (other._copies()[self.partners] == 1) & (self._copies()[self.real] == 1)
        owners, partners = self._owners[is_certain], self.partners[is_certain]
        if len(owners) < 2:
            return True
        same_output = owners.diff() == 0
        is_first = torch.cat([torch.tensor([True]), ~same_output])
        steps = torch.tensor([output.step for output in self.group.outputs])[owners[is_first]]
        return bool(
            (partners.diff()[same_output] > 0).all() and (partners[is_first].diff()[steps.diff() == 0] > 0).all()
        )

    def _copies(self) -> torch.Tensor:
        """For each of all rows, how many are equal to it."""
        return torch.bincount(self._classes)[self._classes]
