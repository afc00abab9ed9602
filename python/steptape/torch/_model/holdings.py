"""Says for each parameter where its weight is, and which tensor of which optimizer stands for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import _compat
from .._hidden import hidden
from . import zero
from .cuts import Cut, cut_of
from .masters import Masters
from .names import ModelNames, joined
from .optimizers import KnownOptimizer
from .parts import Local


class Holding(NamedTuple):
    name: str
    scope: str
    parameter: torch.Tensor
    weight: torch.Tensor | Local  # This rank's part.
    optimizer: int = -1
    source: torch.Tensor | None = None  # What that optimizer updates, and keeps state for.
    cut: Cut | None = None  # The parameter's elements in the source, unless it is like the parameter.
    is_master: bool = False
    gradient: Local | None = None  # Unless it is the source's.


class Holdings:
    """It keeps no tensor alive."""

    def __init__(self, names: ModelNames, optimizers: list[KnownOptimizer]) -> None:
        self._names = names
        self._optimizers = optimizers
        self._masters = Masters()
        self._groups: dict[int, int] = {}  # By the id of each tensor that an optimizer has.
        self.engines = zero.Engines(optimizers)

    def all(self) -> list[Holding]:
        """In the model's order. A tensor that only an optimizer knows is named by its place there."""
        places = {
            id(tensor): (number, group_number, index, tensor)
            for number, optimizer in reversed(list(enumerate(self._optimizers)))
            for group_number, group in enumerate(optimizer.param_groups)
            for index, tensor in enumerate(group["params"])
        }
        self._groups = {key: place[1] for key, place in places.items()}
        with hidden():
            holdings = self._of_models({key: place[0] for key, place in places.items()})
            taken = {id(tensor) for held in holdings for tensor in (held.parameter, held.source)}
            foreign = sorted((place for key, place in places.items() if key not in taken), key=lambda p: p[:3])
            if foreign:
                holdings = self._with_masters(holdings, foreign)
                taken = {id(held.source) for held in holdings}
        return holdings + [
            Holding(f"optimizer{number}.group{group}.param{index}", "", tensor, tensor, number, tensor)
            for number, group, index, tensor in foreign
            if id(tensor) not in taken and not self.engines.drive(number)
        ]

    def group_of(self, held: Holding) -> int:
        """As of the last `all`."""
        return self._groups.get(id(held.source), 0)

    def _of_models(self, numbers: dict[int, int]) -> list[Holding]:
        shares = self.engines.shares()
        units = [unit for module in self._names.modules() if (unit := _compat.flat_unit_of(module))]
        flattened = {held.name: held for unit in units for held in self._of_unit(unit, numbers)}
        flats = {id(unit.flat) for unit in units}
        holdings = []
        for name, scope, parameter in self._names.parameters():
            if name in flattened or id(parameter) in flats:
                continue
            weight = zero.shard_of(parameter) or parameter
            if share := shares.get(id(parameter)):
                weight = Local(parameter, share.copies) if share.copies else weight
                holdings.append(Holding(name, scope, parameter, weight, *share[:3], is_master=True))
            else:
                number = numbers.get(id(parameter), -1)
                holdings.append(Holding(name, scope, parameter, weight, number, parameter if number >= 0 else None))
        return [*flattened.values(), *holdings]

    def _of_unit(self, unit: _compat.FlatUnit, numbers: dict[int, int]) -> Iterator[Holding]:
        for module, key, shape, place, original in unit.parameters:
            if (named := self._names.find(module)) is None:
                continue
            cut = cut_of(tuple(shape), place, unit.shard.numel(), unit.group)
            source = unit.flat if original is None else original
            yield Holding(
                joined(named.path, key),
                named.path,
                source,
                cut.of(unit.shard),
                numbers.get(id(source), -1),
                source,
                cut if original is None else cut._replace(start=0),
                gradient=cut.of(unit.gradient) if unit.gradient is not None and source.requires_grad else None,
            )

    def _with_masters(
        self, holdings: list[Holding], foreign: list[tuple[int, int, int, torch.Tensor]]
    ) -> list[Holding]:
        loose = [held.parameter for held in holdings if held.source is None and held.parameter.requires_grad]
        found = self._masters.match(loose, [place[3] for place in foreign])

        def with_master(held: Holding) -> Holding:
            if (match := found.get(id(held.parameter))) is None:
                return held
            number, _, _, source = foreign[match.place]
            return held._replace(optimizer=number, source=source, cut=match.cut, is_master=not match.shares_memory)

        return [*map(with_master, holdings)]
