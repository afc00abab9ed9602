"""The recorded results that float64 does not explain. With one, a run is not the program that its ops spell."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ..._records import Place
from .._rerun.verdict import each_once, explain_wrong
from .audit import Fault
from .side import Side
from .words import at, figure, named


class Faulty(NamedTuple):
    side: Side
    places: list[Place]
    sentence: str


def faults_of(side: Side) -> Iterator[Faulty]:
    for kernel in each_once(kernel for check in side.audit.kernels for kernel in check.wrong):
        place = kernel.tensor.place
        fused = [
            side.run.place_inside(replace(place, op_type=node.op_type), node.scope, node.source)
            for node in kernel.fused
        ]
        yield Faulty(
            side,
            [place, *fused],
            f"{side.name}'s {at(place)} does not compute what its ops say. {explain_wrong(kernel)}",
        )
    if fault := next((fault for fault in side.audit.faults if fault.node.index in side.cone), None):
        yield Faulty(side, [side.place_of(fault.node)], _sentence(side, fault))


def _sentence(side: Side, fault: Fault) -> str:
    size = f"is {'' if fault.is_reproduced else 'at least '}{figure(fault.error)} from float64"
    size += f", where rounding explains {figure(fault.tolerance)}"
    if math.isinf(fault.error):
        size = "has NaN or Inf where float64 has none"
    cause = "The kernel is right here, so the run had a faulty kernel or faulty hardware."
    if fault.is_reproduced:
        cause = "The kernel gives the same result here."
    return f"The recorded result of {named(side, fault.node)} {size}. {cause}"
