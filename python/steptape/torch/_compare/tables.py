"""Recognises an op's result that the other run has as an input, because that run computed it beforehand in float32.

The result then takes the table's rounded numbers. In float64 it would differ from them.
"""

from collections.abc import Iterable

import torch

from .._rerun.distances import numbers_of, parts_of
from .measure import epsilon_of, is_short
from .run import Input
from .treatment import Treatment

_MOST_NUMBERS = 1 << 24
_TOLERANCE = 2 * epsilon_of(torch.float32)  # Two ways to take a cosine differ by this much.
_TAIL = 16


class Tables:
    def __init__(self, unpaired: Iterable[tuple[Input, Treatment]]) -> None:
        self._treatments: list[Treatment] = []
        tables, room = [], _MOST_NUMBERS
        for table, treatment in sorted(unpaired, key=lambda pair: pair[0].key.numbers):
            room -= table.key.numbers
            if room >= 0 and table.key.numbers > 1 and (values := table.read()).itemsize >= torch.float32.itemsize:
                tables.append(numbers_of(values).float().flatten())
                self._treatments.append(treatment)
        if tables:
            self._numbers, order = torch.cat(tables).nan_to_num(torch.inf).sort()
            lengths = torch.tensor([*map(len, tables)])
            self._owners = torch.arange(len(tables), dtype=torch.int32).repeat_interleave(lengths)[order]

    def find(self, native: torch.Tensor) -> torch.Tensor | None:
        """The tables' numbers for this result, if they have all."""
        if not self._treatments or native.dtype not in (torch.float32, torch.complex64) or native.numel() < 2:
            return None
        parts = parts_of(native)
        for numbers in (parts.flatten()[-_TAIL:].cpu(), parts.flatten().cpu()):
            places = self._nearest(numbers)
            found = self._numbers[places]
            if not torch.allclose(found, numbers, _TOLERANCE, 0):
                return None
        owners = self._owners[places[~is_short(numbers)]].unique().tolist()
        # A number that is only near may have taken its neighbour's place, so its table's rounding still counts.
        for owner in owners if torch.equal(found, numbers) else ():
            self._treatments[owner].is_paired = True
        found = found.view(parts.shape).to(native.device)
        return (torch.view_as_complex(found) if native.is_complex() else found) if owners else None

    def _nearest(self, numbers: torch.Tensor) -> torch.Tensor:
        known = self._numbers
        above = torch.searchsorted(known, numbers.contiguous()).clamp_(max=len(known) - 1)
        below = (above - 1).clamp_(min=0)
        return torch.where(numbers - known[below] < (known[above] - numbers).abs(), below, above)
