"""The defaults of ops that follow the dtype of their input. In float64 an op must get those that the run had."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .ops import Op
from .recipe import Call, View


def defaults_of(label: str, given: Mapping[str, Any], dtype: torch.dtype, shape: Sequence[int]) -> dict[str, Any]:
    """For the arguments that a call leaves out. `dtype` and `shape` are those of its first argument."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return {}
    defaults: dict[str, Any] = {}
    if label in ("rms_norm", "_fused_rms_norm"):
        defaults = {"eps": min(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps)}
    elif label in ("nan_to_num", "nan_to_num_"):
        defaults = {"posinf": torch.finfo(dtype).max, "neginf": torch.finfo(dtype).min}
    elif label == "linalg_lstsq":
        defaults = {"rcond": torch.finfo(dtype).eps * max(shape[-2:])}
    elif label == "linalg_pinv" and given.get("atol") is None:
        defaults = {"rtol": torch.tensor(torch.finfo(dtype).eps * max(shape[-2:]), dtype=torch.float64)}
    return {name: value for name, value in defaults.items() if given.get(name) is None}


def with_defaults(op: Op, call: Call, arguments: list[Any]) -> list[Any]:
    """`arguments` stand for those of `call`, in any dtype."""
    first = call.arguments[0] if call.arguments else None
    if type(first) is not View:
        return arguments
    given = {parameter.name: each for parameter, each in zip(op.parameters, arguments, strict=False)}
    if not (defaults := defaults_of(op.label, given, getattr(torch, first.dtype), first.shape)):
        return arguments
    return [*({each.name: each.default_value for each in op.parameters} | given | defaults).values()]
