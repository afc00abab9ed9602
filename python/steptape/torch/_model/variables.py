"""Reads the variables of the script, to name its models as it does."""

import inspect
import sys
import traceback
from collections.abc import Collection, Iterator
from types import FrameType

from ... import _native

_MOST_ITEMS = 64


def locals_of(frame: FrameType) -> dict[str, object]:
    """Before Python 3.13 a function's frame keeps the copy that it hands out, which would keep its objects alive."""
    shown = frame.f_locals
    variables = dict(shown)
    # The references are the frame's, this function's and the argument's. Another is the script's own `locals()`.
    if type(shown) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED and sys.getrefcount(shown) <= 3:
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):  # What `exec` has put there must stay.
            shown.pop(name, None)
    return variables


def variable_name(identities: Collection[int]) -> str | None:
    """For an object with one of these ids."""
    return next((name for name, value in script_variables() if id(value) in identities), None)


def script_variables() -> list[tuple[str, object]]:
    """The variables of the user's own code that is running, and then the attributes and keys of their values."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
    own = [frame for frame in frames if _native.is_users_file(frame.f_code.co_filename)]
    # The outermost has the name that the model was given. Further in it is an argument, such as `net`.
    variables = [item for frame in own for item in (*frame.f_globals.items(), *locals_of(frame).items())]
    holders = [value for _, value in variables]
    holders += [locals_of(frame).get("self") for frame in frames if frame.f_code.co_varnames[:1] == ("self",)]
    candidates = [*variables, *(item for holder in holders for item in _items_in(holder))]
    return [(name, value) for name, value in candidates if _is_usable(name)]


def _items_in(holder: object) -> Iterator[tuple[str, object]]:
    if type(holder) is dict:
        yield from list(holder.items()) if len(holder) <= _MOST_ITEMS else ()
    elif type(holder).__dictoffset__ and not issubclass(type(holder), type | type(sys)):
        yield from list(object.__getattribute__(holder, "__dict__").items())


def _is_usable(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and name != "self" and not name.startswith("_")
