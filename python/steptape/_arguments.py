"""Checks what callers pass, and converts it for native code. An error names the argument."""

import difflib
import operator
import os
from collections.abc import Collection, Iterable, Mapping
from typing import SupportsIndex

from . import _native
from ._records import INITIAL, StepNumber
from .errors import InvalidArgument

AnyPath = str | os.PathLike[str]
Steps = str | int | Iterable[int]


def whole_number(name: str, value: object, limit: int = 2**62) -> int:
    if isinstance(value, bool) or not isinstance(value, SupportsIndex) or not 0 <= operator.index(value) <= limit:
        raise InvalidArgument(f"{name} is {value!r}, and must be a whole number from 0 to {limit}")
    return operator.index(value)


def optional_id(name: str, value: object) -> int | None:
    return None if value is None else whole_number(name, value, limit=2**31 - 1)


def texts(name: str, value: str | Iterable[str]) -> list[str]:
    items = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(item, str) for item in items):
        raise InvalidArgument(f"{name} is {value!r}, and must be a string or a list of strings")
    return items


def text_pairs(pairs: Mapping[str, object]) -> list[tuple[str, str]]:
    return [(str(key), str(value)) for key, value in pairs.items()]


def steps_text(steps: Steps) -> str:
    if isinstance(steps, str):
        return steps
    if isinstance(steps, range) and steps.step == 1 and steps:
        return f"{steps.start}-{steps.stop - 1}"
    return "|".join(map(str, steps)) if isinstance(steps, Iterable) else str(steps)


def byte_size(name: str, value: float | str) -> int:
    if not isinstance(value, str):
        return whole_number(name, int(value) if isinstance(value, float) and value.is_integer() else value)
    try:
        return _native.parse_byte_size(value)
    except InvalidArgument as error:
        raise InvalidArgument(f"{name}: {error}") from None


def refuse_unknown(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {near[0]}?" if near else f"The options are {', '.join(known)}"
            raise TypeError(f"there is no option {name!r}. {hint}")


def native_step(step: StepNumber) -> int:
    return INITIAL if step == "initial" else whole_number("step", step)
