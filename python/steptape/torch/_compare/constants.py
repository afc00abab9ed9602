"""Finds the arguments and constants in which the suspects of two runs differ."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .flow import INPUTS, Node
from .measure import MASKED

_SAY_NOTHING = frozenset({"dtype", "input_dtype", "out_dtype", "layout", "device", "pin_memory", "memory_format"})
_FOLLOW_THE_LAYOUT = frozenset({"size", "shape", "dim", "dims"})
_NEUTRAL = {"alpha": 1, "beta": 1, "dropout_p": 0, "non_blocking": False}
_REDUCTIONS = dict(enumerate(["none", "mean", "sum"]))
_FARTHEST = math.log(1.5)  # Constants of different ops are taken for the same one only within this factor.
_LARGEST_EPSILON = 0.01
_MOST = 4


class Constant(NamedTuple):
    node: Node
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.node.name} with {self.name}={self.value!r}" if self.name else f"a tensor of {self.value!r}"


class Differing(NamedTuple):
    a: Constant | None
    b: Constant | None

    @property
    def gap(self) -> float:
        """Relative. It is infinite unless both are numbers."""
        if not (self.a and self.b and _is_number(self.a.value) and _is_number(self.b.value)):
            return math.inf
        a, b = float(self.a.value), float(self.b.value)
        return abs(a - b) / max(abs(a), abs(b))


def plain_arguments(names: Sequence[str], operands: Sequence[Any]) -> dict[str, Any]:
    """The numbers and words among an op's operands, and short lists of those."""
    return {
        name: _REDUCTIONS.get(value, value) if name == "reduction" else value
        for name, value in zip(names, operands, strict=False)
        if name not in _SAY_NOTHING and _is_plain(value) and _NEUTRAL.get(name, ()) != value
    }


def describe(node: Node) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in node.arguments.items())


def differing_constants(near: Sequence[Sequence[Node]], whole: Sequence[Sequence[Node]]) -> list[Differing]:
    """Each has a list for each run: the nodes around the fault with the likeliest first, and all nodes."""
    ours, theirs = map(_constants_of, near)
    ours, theirs = _not_among(ours, theirs), _not_among(theirs, ours)
    found = []
    for is_partner in (_is_same_argument, _is_near):
        for x in [*ours]:
            if (y := next((y for y in theirs if is_partner(x, y)), None)) is not None:
                found.append(Differing(x, y))
                ours.remove(x)
                theirs.remove(y)
    if not found:  # A constant without a partner says something only if the other run has it nowhere.
        ours, theirs = _not_among(ours, _constants_of(whole[1])), _not_among(theirs, _constants_of(whole[0]))
        found = [Differing(x, None) for x in ours if _stands_out(x)][: _MOST // 2]
        found += [Differing(None, y) for y in theirs if _stands_out(y)][: _MOST // 2]
    return sorted(found, key=lambda pair: not any(each and _stands_out(each) for each in pair))[:_MOST]


def _constants_of(nodes: Sequence[Node]) -> list[Constant]:
    constants: dict[str, Constant] = {}
    for node in nodes:
        own = [Constant(node, name, value) for name, value in node.arguments.items()]
        if node.origin in INPUTS and node.note and node.dtype.is_floating_point:
            own.append(Constant(node, "", float(node.note)))
        for constant in own:
            constants.setdefault(str(constant), constant)
    return [*constants.values()]


def _not_among(constants: list[Constant], others: list[Constant]) -> list[Constant]:
    """A fraction is the same constant in any op. A dimension, a switch or a word is so only in the same argument."""

    def is_same(x: Constant, y: Constant) -> bool:
        if _stands_out(x) and _is_number(x.value):
            return _is_number(y.value) and math.isclose(x.value, y.value, rel_tol=1e-14)
        return _is_same_argument(x, y) and x.value == y.value

    telling = (x for x in constants if x.name not in _FOLLOW_THE_LAYOUT and x.node.is_float)
    return [x for x in telling if not any(is_same(x, y) for y in others)]


def _is_same_argument(x: Constant, y: Constant) -> bool:
    return (x.node.name.rstrip("_"), x.name) == (y.node.name.rstrip("_"), y.name) or x.name == y.name == "eps"


def _is_near(x: Constant, y: Constant) -> bool:
    if not (_stands_out(x) and _stands_out(y) and _is_number(x.value) and _is_number(y.value)):
        return False
    if "eps" in (x.name, y.name):  # Written out, it is what an `add` adds.
        return all(
            0 < each.value < _LARGEST_EPSILON and (each.name == "eps" or "add" in each.node.label) for each in (x, y)
        )
    if "scale" in (x.name, y.name):  # Written out, attention multiplies or divides by it.
        return all(each.name == "scale" or each.node.label in ("mul", "div") for each in (x, y))
    return x.value * y.value > 0 and abs(math.log(x.value / y.value)) < _FARTHEST


def _stands_out(constant: Constant) -> bool:
    value = constant.value
    return isinstance(value, str) or (
        isinstance(value, float) and abs(value) < MASKED and (not value.is_integer() or constant.name == "scale")
    )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_plain(value: Any) -> bool:
    if type(value) is list:
        return 0 < len(value) <= 8 and all(type(item) in (bool, int, float) for item in value)
    return type(value) in (bool, int, float, complex, str)
