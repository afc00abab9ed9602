"""Names a network's cells and parameters."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from mindspore import nn
from mindspore.experimental import optim

RECOMPUTE_MODULE = "mindspore.common.recompute"
_OPTIMIZERS = (nn.Optimizer, optim.Optimizer)


class NamedCell(NamedTuple):
    name: str
    scope: str
    cell: Any


class Held(NamedTuple):
    """A `Parameter`. Those that are not trained are state: running statistics, and all that an optimizer owns."""

    name: str
    scope: str
    value: Any
    trained: bool
    of_model: bool


class Network:
    """`models` are named from within their training wrappers. `around` only add parameters and optimizers.

    The tables are keyed by `id`, and hold their objects.
    """

    def __init__(self, models: list[Any], around: list[Any]) -> None:
        roots = [*models, *around]
        self.members = {id(cell): cell for root in roots for _, cell in root.cells_and_names()}
        self.optimizers = {key: cell for key, cell in self.members.items() if isinstance(cell, _OPTIMIZERS)}
        self.training_cells = [cell for cell in self.members.values() if isinstance(cell, nn.TrainOneStepCell)]
        self.cells: dict[int, NamedCell] = {}
        self._name_cells([part for model in models for part in _unwrapped(model)])
        self.held: dict[int, Held] = {}
        self._name_parameters(roots)

    def inside(self, cell: Any) -> list[NamedCell]:
        return [
            self.cells[id(part)] for _, part in _callable_cells(cell) if part is not cell and id(part) in self.cells
        ]

    def _name_cells(self, models: list[Any]) -> None:
        classes: Counter[str] = Counter()
        for index, model in enumerate(models):
            if id(model) in self.cells:
                continue
            kind = type(model).__name__
            title = f"{kind}{classes[kind] or ''}"
            classes[kind] += 1
            for path, cell in _callable_cells(model, title if index else ""):
                self.cells.setdefault(id(cell), NamedCell(path or title, path, cell))

    def _name_parameters(self, roots: list[Any]) -> None:
        """By `Parameter.name`, as in checkpoints and dumps. MindSpore itself falls back on the path for duplicates."""
        owners = {id(value): named.scope for named in self.cells.values() for value in named.cell.get_parameters(False)}
        optimized = {id(value) for optimizer in self.optimizers.values() for value in optimizer.parameters}
        found: dict[int, tuple[str, Any]] = {}
        for root in roots:
            for path, value in root.parameters_and_names():
                found.setdefault(id(value), (path, value))
        uses = Counter(value.name for _, value in found.values())
        taken: Counter[str] = Counter()
        for key, (path, value) in found.items():
            name = value.name if uses[value.name] == 1 else path
            trained = key in optimized or (key in owners and value.requires_grad)
            unique = f"{name}#{taken[name]}" if taken[name] else name
            self.held[key] = Held(unique, owners.get(key, ""), value, trained, key in owners)
            taken[name] += 1


def _unwrapped(model: Any) -> list[Any]:
    if isinstance(model, nn.TrainOneStepCell):
        return _unwrapped(model.network)
    if isinstance(model, nn.WithLossCell) or type(model).__module__ == "mindspore.train.amp":
        parts = [getattr(model, name, None) for name in ("_backbone", "_loss_fn")]
        return [inner for part in parts if isinstance(part, nn.Cell) for inner in _unwrapped(part)] or [model]
    return [model]


def _callable_cells(cell: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Children first. Optimizers, lists of cells and the helpers of recomputation have no outputs of their own."""
    if isinstance(cell, _OPTIMIZERS) or type(cell).__module__ == RECOMPUTE_MODULE:
        return
    for name, child in cell.name_cells().items():
        yield from _callable_cells(child, f"{path}.{name}" if path else name)
    if not isinstance(cell, nn.CellList | nn.CellDict):
        yield path, cell
