"""What the report says in words."""

from collections.abc import Iterator

from .excuses import own_draws
from .faults import Faulty
from .flow import Node, Origin
from .harm import Harmed
from .measure import SAME, name_of
from .pairing import Pairing
from .side import Side
from .suspects import Window
from .verdict import Verdict
from .words import counted, figure, listed, named

_ROUNDED_CONSTANT = 1e-6


def sentences_of(
    sides: tuple[Side, Side], pairing: Pairing, verdict: Verdict, faults: list[Faulty], harm: list[Harmed], error: float
) -> list[str]:
    """The first is the headline."""
    gap = max((pair.gap for pair in pairing.pairs), default=0.0)
    sentences = [*_verdict(sides, verdict, faults, figure(gap), figure(error))]
    at = 0 if verdict.verdict == "equivalent" else len(sentences)
    sentences[at:at] = [f"Precision does harm: {each.sentence}" for each in harm]
    if verdict.first:
        sentences += _evidence(sides, verdict)
    for side in sides:
        sentences += [*_on_inputs(side, verdict, pairing), *_on_execution(side, verdict)]
    return sentences + pairing.notes


def _verdict(sides: tuple[Side, Side], verdict: Verdict, faults: list[Faulty], gap: str, error: str) -> Iterator[str]:
    if faults:
        yield f"The runs are different. {faults[0].sentence}"
        yield from (fault.sentence for fault in faults[1:])
        if verdict.verdict == "equivalent":
            yield f"In float64 the runs differ by only {gap}, and in their own dtypes by {error}."
    elif verdict.verdict == "equivalent":
        figures = f"They differ by {gap} in float64, and by {error} in their own dtypes."
        yield f"The runs are equivalent on these inputs. {figures}"
    elif verdict.verdict == "undecided":
        yield f"It is undecided whether the runs differ. {verdict.sentence}"
    if first := verdict.first:
        lead = "The runs are different. " if verdict.verdict == "different" and not faults else ""
        yield f"{lead}They differ by {figure(first.gap)} in float64, in {first.name}."
        windows = zip(sides, verdict.windows, strict=True)
        if places := [named(side, window.suspects[0]) for side, window in windows if window.suspects]:
            yield f"They part at {' and '.join(places)}."


def _evidence(sides: tuple[Side, Side], verdict: Verdict) -> Iterator[str]:
    for pair in verdict.constants:
        have = [f"{side.name} has {each}" for side, each in zip(sides, pair, strict=True) if each]
        if len(have) == 1:
            yield f"{have[0]} there. The other run has that constant nowhere."
        else:
            yield f"{have[0]}, and {have[1]}." + " One is the other, rounded." * (pair.gap < _ROUNDED_CONSTANT)
    own_inputs = [*_own_inputs(sides, verdict)]
    yield from own_inputs
    firsts = {window.suspects[0].label if window.suspects else None for window in verdict.windows}
    if len(firsts) == 1 and not (own_inputs or verdict.constants or verdict.reason):
        weights = listed(node.name for node in _weights_near(sides[1], verdict.windows[1]))
        yield (
            "Both run the same op there, so it gets other numbers, or the same ones in other places. Look at the views "
            "and indices that feed it" + (f", and at the layout of B's {weights}." if weights else ".")
        )


def _weights_near(side: Side, window: Window) -> Iterator[Node]:
    read = (side.flow[index] for node in (*window.suspects[:1], *window.last) for index in sorted(node.parents))
    return (node for node in read if node.origin is Origin.WEIGHT and side.audit.treatments[node.index].is_rearranged)


def _own_inputs(sides: tuple[Side, Side], verdict: Verdict) -> Iterator[str]:
    for side, other, window in zip(sides, sides[::-1], verdict.windows, strict=True):
        first_inputs = side.flow.ancestors([node.index for node in window.suspects[:1]])
        if own := [node for node in side.unpaired() if node in window.selectors and node.index in first_inputs]:
            yield f"{other.name} does not have the numbers of {listed(named(side, node) for node in own)}."
        if draws := own_draws(side, other, window):
            yield f"{named(side, draws[0])} draws random numbers that {other.name} does not."


def _on_inputs(side: Side, verdict: Verdict, pairing: Pairing) -> Iterator[str]:
    if rounded := {node.name: (node, dtype) for node, dtype in side.audit.rounded if node.index in side.cone}:
        effect = max((pair.error_of(side.number, side.results) for pair in pairing.pairs), default=0.0)
        dtypes = listed(name_of(dtype) for _, dtype in rounded.values())
        buffers = listed(name for name, (node, _) in rounded.items() if node.origin is Origin.BUFFER)
        yield (
            f"For float64, {counted(len(rounded), 'input')} of {side.name} had to be rounded to {dtypes}, to match "
            f"{'BA'[side.number]}. That moves its results by about {figure(effect)}."
        ) + f" Among them are buffers, which may need their precision: {buffers}." * bool(buffers)
    treatments = side.audit.treatments.items()
    if twins := listed(side.flow[index].name for index, each in treatments if each.twin and index in side.cone):
        yield f"{side.name}'s {twins} differs from B's in only the last bits, so both runs use B's."
    if verdict.verdict == "equivalent" and (verdict.resolution or 0) > SAME and (own := side.unpaired()):
        names = ("constants that the compiler folded" if node.origin is Origin.OP else node.name for node in own)
        yield (
            f"Only {side.name} has {listed(names)}. The rounding in those hides a difference "
            f"below {figure(verdict.resolution or 0)}."
        )


def _on_execution(side: Side, verdict: Verdict) -> Iterator[str]:
    audit, run = side.audit, side.run
    if verdict.reason != "decision" and (flips := [node for node in side.decisions.flips if node.index in side.cone]):
        yield f"Rounding flips a decision in {named(side, flips[0])}. In float64 each run makes its own."
    if other := sorted(audit.other_bits & side.cone):
        yield (
            f"This machine gives other bits than the run did, first in {named(side, side.flow[other[0]])}. The "
            "recorded results were checked by their summaries. The errors in the runs' own dtypes are this machine's."
        )
    if verdict.reason != "unverified" and (why := audit.why_unverified()):
        yield f"Not all of {side.name}'s compiled kernels could be checked. {why}"
    yield from run.notes
