"""The profile as the report has it."""

import math
from typing import Any

from ..._records import place_of
from .layers import Row
from .measure import SAME
from .side import Side
from .verdict import Verdict

_LEAST_JUMP = 10
_TIMES_THE_RESOLUTION = 100  # Inside a model, rounding may do more than it does to the results.


def profile_fields(b: Side, verdict: Verdict, rows: list[Row]) -> dict[str, Any]:
    """Two layers that are far apart, and that follow no suspect, only look alike: a convolution and its folded form."""
    floor = verdict.resolution or SAME
    after = b.flow.descendants(node.index for node in verdict.windows[1].suspects)
    if verdict.resolution:
        rows = [row for row in rows if row.float64_error <= _TIMES_THE_RESOLUTION * floor or after & {*row.b.nodes}]
    fields: list[dict[str, Any]] = []
    jump = None
    floor /= _LEAST_JUMP
    for row in rows:
        place_a, place_b = (vars(place_of(layer.recorded.place())) for layer in (row.a, row.b))
        factor = 0.0 if math.isinf(floor) else row.float64_error / floor
        if jump is None and factor > _LEAST_JUMP and after & {*row.b.nodes}:
            jump = len(fields)
        errors = {"error": row.error, "float64_error": row.float64_error, "jump": factor}
        fields.append({"name": place_b["tensor"], "a": place_a, "b": place_b, **errors})
        floor = max(floor, row.float64_error)
    return {"profile": fields, "jump": jump}
