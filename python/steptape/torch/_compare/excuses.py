"""The reasons for which two runs can differ in float64 although their mathematics is the same."""

from collections.abc import Iterator

import torch

from .constants import Differing
from .flow import Node, Origin
from .pair import Excuse
from .side import Side
from .suspects import Window
from .words import named

_SHARE_THAT_A_FLIP_SPARES = 0.3  # A flipped choice changes some rows. A bug changes nearly all.
_TIMES_ITS_ERROR = 8
_TYPED_DIGITS = 9


def excuse_for(
    sides: tuple[Side, Side], windows: tuple[Window, Window], constants: list[Differing], gap: float
) -> Excuse | None:
    for find in (_other_start, _flip, _tie, _other_draws):
        for side, other, window in zip(sides, sides[::-1], windows, strict=True):
            if excuse := find(side, other, window):
                return excuse
    return next(_scalars_read_out(sides, constants, gap), None)


def own_draws(side: Side, other: Side, window: Window) -> list[Node]:
    """The random numbers that feed the suspects, and that the other run does not draw."""
    theirs = set(other.decisions.keys.values())
    draws = (node for node in window.selectors if node.origin is Origin.RANDOM)
    return [node for node in draws if side.decisions.keys.get(node.index, node) not in theirs]


def _other_start(side: Side, other: Side, window: Window) -> Excuse | None:
    first = next((node.step for node in side.unpaired() if node.origin is Origin.WEIGHT), 0)
    if side.run.trains and first > 0:
        return Excuse(
            "other_weights",
            f"The runs begin step {first} with other weights, which the rounding in earlier steps may explain. "
            "Compare them from step 0, or start both from one checkpoint.",
        )
    return None


def _flip(side: Side, other: Side, window: Window) -> Excuse | None:
    first = window.suspects[0] if window.suspects else None
    for node in side.decisions.escaped(side.run, side.results.nodes()):
        if first is not None and node.index > first.index:
            break
        picks_next_input = first is not None and node.step < first.step and not side.run.trains
        is_branch = node.numel == 1 and (node.is_float or node.dtype is torch.bool)
        if first is None or picks_next_input or is_branch or window.share_found > _SHARE_THAT_A_FLIP_SPARES:
            behind = side.flow.ancestors([node.index])
            flip = next(each for each in side.decisions.flips if each.index in behind)
            return Excuse(
                "decision",
                f"Rounding flips a decision, in {named(side, flip)}. The script acts on it outside tensor ops, as "
                "with nonzero() or tolist(), so in float64 it would have run other ops than the trace has.",
            )
    return None


def _tie(side: Side, other: Side, window: Window) -> Excuse | None:
    theirs = set(other.decisions.keys.values()) - {None}
    for node in (*window.selectors, *window.suspects[:1]):
        choices = [side.decisions.keys.get(index) for index in node.siblings]
        # A tie changes indices, and where the gradient of a maximum goes. It changes no value.
        matters = not node.is_float or side.place_of(window.suspects[0]).phase == "backward"
        if node.index in side.decisions.ties and matters and theirs.isdisjoint(choices):
            return Excuse(
                "tie",
                f"{named(side, node)} chooses among equal numbers, and either choice is right. "
                "Use inputs without ties.",
            )
    return None


def _other_draws(side: Side, other: Side, window: Window) -> Excuse | None:
    for node in own_draws(side, other, window):
        if node.inner:
            return Excuse(
                "random",
                f"{named(side, node)} is compiled, and so draws other random numbers than an eager op. Compare in "
                "eval() mode, or set torch._inductor.config.fallback_random.",
            )
    if lost := sorted(side.audit.other_draws & side.cone):
        return Excuse(
            "random",
            f"{named(side, side.flow[lost[0]])} draws other random numbers on this machine than it did in the run. "
            "Compare on the kind of device that recorded it, or in eval() mode.",
        )
    return None


def _scalars_read_out(sides: tuple[Side, Side], constants: list[Differing], gap: float) -> Iterator[Excuse]:
    """`gap` is that of the results. It stands in where only one run has a constant."""
    for pair in constants:
        for side, constant in zip(sides, pair, strict=True):
            if constant is None or type(constant.value) is not float:
                continue
            is_typed = float(f"{constant.value:.{_TYPED_DIGITS}g}") == constant.value
            for node, (value, error) in side.decisions.read_out(side.run, before=constant.node.index):
                if (pair.gap if all(pair) else gap) <= _TIMES_ITS_ERROR * error and (
                    value == constant.value or not is_typed
                ):
                    yield Excuse(
                        "scalar",
                        f"The script reads the result of {named(side, node)} with item(), and "
                        f"{named(side, constant.node)} takes a number that may follow from it, with its rounding "
                        "error. Keep that number in a tensor.",
                    )
