"""Judges two executed runs: equivalent, different or undecided."""

import math
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from . import suspects
from .constants import Differing, differing_constants
from .excuses import excuse_for
from .floors import Floors
from .flow import Origin
from .layers import Profile, Row
from .measure import SAME, is_half
from .pair import Excuse, Pair
from .pairing import Pairing
from .side import Side
from .suspects import Window
from .words import counted, figure, listed, named

_COARSEST_RESOLUTION = 1e-3  # Beyond it, agreement within the rounding of some inputs is no verdict.
_TIMES_FOR_A_TABLE = 100  # A cosine of large angles has far more error than its own rounding.
_SUSPECTS_WITH_CONSTANTS = 8


@dataclass(frozen=True)
class Verdict:
    verdict: Literal["equivalent", "different", "undecided"]
    reason: str | None = None
    sentence: str = ""  # Why it is undecided.
    resolution: float | None = None
    first: Pair | None = None  # The first result that differs.
    windows: tuple[Window, Window] = field(default_factory=lambda: (Window(), Window()))
    constants: list[Differing] = field(default_factory=list)

    def excused(self, excuse: Excuse | None) -> "Verdict":
        return replace(self, verdict="undecided", reason=excuse.reason, sentence=excuse.sentence) if excuse else self


def judge(sides: tuple[Side, Side], pairing: Pairing) -> Verdict:
    pairs, doubt = pairing.pairs, next(iter(pairing.doubts), None)
    if excuse := _unexecuted(sides, only_lost=True) or (None if pairs else doubt) or _no_results(sides, pairs):
        return Verdict("undecided").excused(excuse)
    if all(pair.gap <= SAME for pair in pairs):
        return Verdict("equivalent", resolution=SAME).excused(_unexecuted(sides) or _unverified(sides) or doubt)
    floors = Floors(sides, pairs)
    apart = [number for number, pair in enumerate(pairs) if pair.gap > floors.resolution(number)]
    if not apart:
        resolution = max(floors.resolution(number) for number, pair in enumerate(pairs) if pair.gap > SAME)
        excuse = _unexecuted(sides) or _unverified(sides) or _rounded_inputs(sides, resolution) or doubt
        return Verdict("equivalent", resolution=resolution).excused(excuse)
    first = next((number for number in apart if floors.is_beyond_chaos(number)), None)
    if first is None:
        pair, floor = pairs[apart[0]], floors.of_ops[apart[0]]
        sentence = (
            f"The computation is chaotic. The runs differ by {figure(pair.gap)} in {pair.name}, but the rounding of "
            f"float64 alone moves that by {figure(floor)}. Compare fewer steps or iterations."
        )
        return Verdict("undecided", "chaos", sentence)
    return _located(sides, pairs[first], floors.of_inputs[first], floors.resolution(first))


def _located(sides: tuple[Side, Side], pair: Pair, noise: float, resolution: float) -> Verdict:
    close: list[Row] = []
    if noise > SAME / 100:
        profile = Profile(of_ops=True)
        for side in sides:
            side.execute_again([profile.observer(side.number, first_step_only=False)])
        close = [row for row in profile.rows() if row.float64_error <= math.sqrt(noise * min(pair.gap, 1.0))]
    of_a, of_b = {node for row in close for node in row.a.nodes}, {node for row in close for node in row.b.nodes}
    windows = suspects.locate(sides, pair, (of_a, of_b))
    near = [[*window.suspects[:_SUSPECTS_WITH_CONSTANTS], *window.selectors] for window in windows]
    constants = differing_constants(near, [side.flow.nodes for side in sides])
    verdict = Verdict("different", resolution=resolution, first=pair, windows=windows, constants=constants)
    if pair.gap <= _TIMES_FOR_A_TABLE * resolution and not constants and _have_own_tables(sides):
        return verdict.excused(_rounded_inputs(sides, math.inf))
    return verdict.excused(excuse_for(sides, windows, constants, pair.gap))


def _have_own_tables(sides: tuple[Side, Side]) -> bool:
    """Buffers that go with unpaired weights have been folded into those, and are no tables."""
    origins = {node.origin for side in sides for node in side.unpaired()}
    return Origin.OPERAND in origins or (Origin.BUFFER in origins and Origin.WEIGHT not in origins)


def _no_results(sides: tuple[Side, Side], pairs: list[Pair]) -> Excuse | None:
    if not pairs:
        return Excuse("no_results", "The runs have no result in common: no outputs of like shape, and no gradients.")
    values = (pair.takes[side.number](side.results, True) for pair in pairs for side in sides)
    floats = [bool(torch.isnan(each).all()) for each in values if each.is_floating_point()]
    if floats and all(floats):
        return Excuse("no_results", "Every result is NaN in both runs, also in float64. steptape why finds the cause.")
    return None


def _unexecuted(sides: tuple[Side, Side], *, only_lost: bool = False) -> Excuse | None:
    for side in sides:
        if nodes := [node for node in side.unexecuted if node.is_lost or not only_lost]:
            sentence = f"{named(side, nodes[0])} could not be executed in float64, because {nodes[0].note.rstrip('.')}."
            if others := {node.name for node in nodes} - {nodes[0].name}:
                sentence += f" Nor could {listed(sorted(others))}."
            return Excuse("not_executed", sentence + ("" if only_lost else " The results agree within its rounding."))
    return None


def _unverified(sides: tuple[Side, Side]) -> Excuse | None:
    for side in sides:
        if why := side.audit.why_unverified():
            sentence = f"The ops of both runs agree, but {side.name}'s compiled kernels may compute something else."
            return Excuse("unverified", f"{sentence} {why}")
    return None


def _rounded_inputs(sides: tuple[Side, Side], resolution: float) -> Excuse | None:
    """An operand may be the result of an extension, and a value in 16 bits hides too much."""
    unpaired = [(side, node) for side in sides for node in side.unpaired()]
    doubtful = [(side, node) for side, node in unpaired if node.origin is Origin.OPERAND or is_half(node.dtype)]
    if not doubtful and resolution <= _COARSEST_RESOLUTION:
        return None
    (side, node), *others = doubtful or unpaired
    also = f", nor those of {counted(len(others), 'other input')}" if others else ""
    return Excuse(
        "rounded_input",
        f"{'BA'[side.number]} does not have the numbers of {named(side, node)}{also}. The rounding in those "
        "may explain the whole difference. Compute them inside the recorded call, or give both runs the same ones.",
    )
