"""Notes where a run's results hang on a choice: a decision that rounding flips, a tie, a draw, or a number read out."""

from collections.abc import Iterator

import torch

from .._rerun.recipe import Key, key_of
from .flow import Flow, Node, Origin
from .measure import SAME, distance
from .observer import Called, Observer
from .run import Run

_ORDERS = frozenset("amax amin argmax argmin argsort kthvalue max median min mode sort topk".split())


class Decisions(Observer):
    def __init__(self, flow: Flow) -> None:
        self.flips: list[Node] = []  # Each differs from the run's own, though all decisions before it are the same.
        self.ties: set[int] = set()
        self.keys: dict[int, Key | None] = {}  # Of ties and draws, to tell whether the other run has the same.
        self.scalars: dict[int, tuple[float, float]] = {}  # Floats of one number, with their value and their error.
        self._flow = flow
        self._flipped: set[int] = set()
        self._off_tape: set[int] = set()

    def left_the_tape(self, node: Node) -> None:
        self._off_tape.add(node.index)

    def made(self, node: Node, native: torch.Tensor, wide: torch.Tensor, called: Called | None) -> None:
        if node.origin is Origin.RANDOM:
            self.keys[node.index] = key_of(native.float().contiguous() if not native.is_complex() else native)
        elif node.index in self._off_tape or (_is_decision(node) and not torch.equal(native, wide.to(native.dtype))):
            if self._flipped.isdisjoint(node.parents):
                self.flips.append(node)
            self._flipped.add(node.index)
        elif node.is_float and node.numel == 1 and (error := distance(native, wide)):
            self.scalars[node.index] = native.item(), error
        if called and node.label in _ORDERS and _has_tie(node, called.wide[0]):
            self.ties.add(node.index)
            self.keys[node.index] = None if node.is_float else key_of(wide.contiguous())

    def escaped(self, run: Run, results: set[int]) -> Iterator[Node]:
        """The flipped decisions that the script has acted on itself, so that float64 could not follow its own."""
        read = self._flow.read_nodes() | results
        for node in (self._flow[index] for index in sorted(self._flipped)):
            is_dead_end = node.index not in read and "pool" not in node.name
            if node.index in self._off_tape or is_dead_end or _is_read_out(run, node):
                yield node

    def read_out(self, run: Run, before: int) -> Iterator[tuple[Node, tuple[float, float]]]:
        """The floats of one number that the script may have taken with item(), each with its value and its error."""
        read = self._flow.read_nodes()
        for index, scalar in self.scalars.items():
            if index < before and (index not in read or _is_read_out(run, self._flow[index])):
                yield self._flow[index], scalar


def _is_decision(node: Node) -> bool:
    """A GradScaler keeps in a float whether it has found an Inf."""
    return not node.is_float or (node.numel == 1 and node.label.startswith("_amp_foreach"))


def _is_read_out(run: Run, node: Node) -> bool:
    if node.recorded is None:
        return False
    name = run.place_of(node).tensor
    return any(
        not op.outputs and "view" not in op.meaning.effects and name in op.inputs for op in run.ops_of(node.step)
    )


def _has_tie(node: Node, values: torch.Tensor) -> bool:
    """Among the numbers whose order decides its result."""
    if values.numel() < 2 or not values.is_floating_point():
        return False
    arguments = node.arguments
    axis = arguments.get("dim", -1 if node.label in ("sort", "argsort", "topk") else None)
    axes = [*range(values.dim())] if axis is None else axis if type(axis) is list else [axis]
    rows = values.movedim(axes, [*range(-len(axes), 0)]).flatten(-len(axes))
    if node.label == "topk" or "max" in node.label or "min" in node.label:
        count = min(arguments.get("k", 1) + 1, rows.shape[-1])
        rows = rows.topk(count, largest=arguments.get("largest", "min" not in node.label)).values
    else:
        rows = rows.sort().values
    return bool(torch.isclose(rows[..., 1:], rows[..., :-1], rtol=SAME, atol=0).any())
