"""Decides which ops a trace may have executed, and calls them.

A trace is data from anyone. So an op must be one of PyTorch's own that the dispatcher knows, which leaves out all that
TorchScript adds and whatever Python has registered, and must compute a tensor. It gets nothing but tensors,
numbers, a device, and the short words that choose among a kernel's modes.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

from .. import _compat
from .enums import choices_for
from .memory import device_for
from .recipe import View

_OVERLOAD = re.compile(r"aten::(\w+)\.(\w+)", re.ASCII)
_WORD = re.compile(r"\w{0,16}", re.ASCII)
_MODE_ARGUMENTS = frozenset(
    {
        "approximate",
        "driver",
        "interpolation",
        "mode",
        "norm",
        "ord",
        "padding",
        "reduce",
        "rounding_mode",
        "side",
        "UPLO",
    }
)
# These open a file, print, run autograd, point a tensor at other memory, or exist for PyTorch's tests.
_IMPURE = re.compile(
    r"from_file|_print|_?backward|set_?|set_data|_test_.*|_foobar|_functional_.*|_?pin_memory|.*_assert.*"
)
# They check that they stay within their tensor's memory.
_CHECKED_VIEWS = frozenset(
    "_conj alias as_strided detach diagonal expand lift_fresh permute reshape select slice split split_with_sizes "
    "squeeze t transpose unbind unfold unsqueeze view view_as_complex view_as_real".split()
)
_PLAIN_TYPES = frozenset(
    {"Tensor", "bool", "complex", "float", "int", "number", "str", "Device", "Generator", "List", "Optional"}
)


class Refused(Exception):
    """Its text says why an op is not executed."""


class Op:
    def __init__(self, name: str, *, may_be_view: bool = False) -> None:
        parts = _OVERLOAD.fullmatch(name)
        if not parts or _IMPURE.fullmatch(parts[1]):
            raise Refused("it is not a pure tensor op")
        label, overload = parts.groups()
        try:
            _compat.find_schema(f"aten::{label}", "" if overload == "default" else overload)
            self._function: Any = getattr(getattr(torch.ops.aten, label), overload)
        except (RuntimeError, AttributeError):
            raise Refused(f"PyTorch {torch.__version__} has no such tensor op") from None
        schema = _compat.schema_of(self._function)
        self.parameters = schema.arguments
        types = {word for argument in self.parameters for word in re.findall(r"\w+", str(argument.type))}
        if not types <= _PLAIN_TYPES or not (schema.is_mutable or any("Tensor" in str(r.type) for r in schema.returns)):
            raise Refused("it is not a pure tensor op")
        is_view = any(result.alias_info and not result.alias_info.is_write for result in schema.returns)
        if (is_view and not (may_be_view and label in _CHECKED_VIEWS)) or torch.Tag.inplace_view in self._function.tags:
            raise Refused("it is a view, which no recipe calls")
        self._choices = [choices_for(str(argument.real_type)) for argument in self.parameters]
        self.label = label
        self.path = f"torch.ops.aten.{label}.{overload}"
        self.result_count = len(schema.returns)
        self._keywords = [argument.name for argument in self.parameters if argument.kwarg_only]
        self._first_keyword = len(self.parameters) - len(self._keywords)
        self._draws = torch.Tag.nondeterministic_seeded in self._function.tags and "backward" not in label
        takes_numbers = _compat.takes_numbers_as_tensors(label)
        self._only_tensors = [not takes_numbers and str(argument.type) == "Tensor" for argument in self.parameters]

    def draws(self, operands: list[Any]) -> bool:
        named = zip(self.parameters, operands, strict=False)
        return self._draws and not any(parameter.name == "dropout_p" and operand == 0 for parameter, operand in named)

    def draws_by_default(self, arguments: list[Any]) -> bool:
        """The same, where trailing arguments may be left out."""
        return self.draws([*arguments, *(parameter.default_value for parameter in self.parameters[len(arguments) :])])

    def call_with_keywords(self, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        """For a node of a graph, whose arguments are as Python code gives them."""
        names = [parameter.name for parameter in self.parameters]
        for name, value in [*zip(names, arguments, strict=False), *keywords.items()]:
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, str) and not (name in _MODE_ARGUMENTS and _WORD.fullmatch(item)):
                    _no_text(item)
                if type(item) is int and name in names and self._choices[names.index(name)]:
                    raise Refused(f"its {name} is unknown")
        return self._function(*arguments, **keywords)

    def bind(self, operands: list[Any], tensor_of: Callable[[View], torch.Tensor]) -> list[Any]:
        if len(operands) > len(self.parameters):
            raise Refused(f"it takes fewer arguments in PyTorch {torch.__version__}")
        arguments = []
        for index, operand in enumerate(operands):
            kind = type(operand)
            if kind is View:
                operand = tensor_of(operand)
            elif kind is list:
                operand = [tensor_of(item) if type(item) is View else _no_text(item) for item in operand]
            elif kind is str:
                operand = self._text(index, operand)
            elif operand is not None and (choices := self._choices[index]) and operand not in choices:
                raise Refused(f"its {self.parameters[index].name} is unknown")
            elif operand is not None and self._only_tensors[index]:
                operand = torch.tensor(operand, dtype={float: torch.float64, complex: torch.complex128}.get(kind))
            arguments.append(operand)
        return arguments

    def __call__(self, arguments: list[Any]) -> tuple[Any, ...]:
        keywords = dict(zip(self._keywords, arguments[self._first_keyword :], strict=False))
        results = self._function(*arguments[: self._first_keyword], **keywords)
        return (results,) if self.result_count == 1 else tuple(results or ())

    def _text(self, index: int, text: str) -> object:
        parameter = self.parameters[index]
        if "Device" in str(parameter.type):
            return device_for(text)
        return text if parameter.name in _MODE_ARGUMENTS and _WORD.fullmatch(text) else _no_text(text)


def _no_text(operand: object) -> object:
    if isinstance(operand, str):
        raise Refused("it takes text")
    return operand


find = functools.cache(Op)
