"""Records one call of each of two functions as one rerunnable step, with the models and tensors that they train."""

import contextlib
import math
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from .._write.settings import TorchOptions
from ..errors import InvalidArgument
from . import _compat, _hooks
from ._autorecord import discovery
from ._hidden import hidden
from ._model.optimizers import OptimizerList
from ._recording import Recording
from ._steps.follower import RunFollower

# Nothing of the one step may be dropped, however large it is and however slow the disk.
_OPTIONS: TorchOptions = {"rerunnable": True, "strict": True, "budget": "1024GiB", "max_stall": math.inf}


class Call(nn.Module):
    """Makes what a function returns the output of a model."""

    def __init__(
        self, function: Callable[..., Any], key_orders: dict[frozenset[Any], list[Any]], arguments: Any
    ) -> None:
        """`arguments` are the originals of the copies with which it is called."""
        super().__init__()
        self._function = [function]  # A module among its attributes would become a child.
        self._key_orders = key_orders
        self._originals = [*_tensors_in(arguments)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        copies = [*_tensors_in([args, kwargs])]
        result = self._function[0](*args, **kwargs)
        with hidden():
            written = [copy for copy, was in zip(copies, self._originals, strict=True) if not _are_equal(copy, was)]
        if result is None:  # Then it also counts which arguments it leaves alone.
            return copies if written else []
        returned = {id(tensor) for tensor in _tensors_in(result)}
        written = [tensor for tensor in written if id(tensor) not in returned]
        return self._as_tensors([result, *written] if written else result)

    def _as_tensors(self, value: Any) -> Any:
        if isinstance(value, Mapping):  # Both functions' dicts get the order of the first.
            return [self._as_tensors(value[key]) for key in self._key_orders.setdefault(frozenset(value), [*value])]
        if isinstance(value, list | tuple):
            return [self._as_tensors(item) for item in value]
        if not isinstance(value, numbers.Number | np.ndarray | np.generic):
            return value
        if np.asarray(value).dtype.kind not in "biu":
            kind = type(value).__name__
            raise InvalidArgument(
                f"a function returns floats as {kind}, which float64 cannot follow. Return the tensor"
            )
        return torch.from_numpy(np.array(value, np.int64))


class Leaves(nn.Module):
    """Holds the tensors that get gradients, and that no module has."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        table: Any = _compat.parameters_of(self)  # Assigning an attribute would take only a Parameter.
        table.update({str(number): tensor for number, tensor in enumerate(tensors)})


class _Finder(_hooks.Listener):
    """Gives the recording each model that a function uses, in the state in which the first function found it."""

    def __init__(self) -> None:
        self.follower: RunFollower | None = None
        self._originals: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    def before_call(self, module: nn.Module, args: tuple[object, ...]) -> None:
        follower = self.follower
        is_new = follower and follower.in_call() and not follower.knows(module) and not _compat.is_tracing()
        if is_new and [*module.parameters(), *module.buffers()]:
            self._add(module, is_unused=True)

    def before_graph(self, inputs: Sequence[object]) -> None:
        """A model that a compiled function calls passes no hook, but the graph takes its parameters."""
        self._add_owners([each for each in inputs if isinstance(each, nn.Parameter)], is_unused=True)

    def before_update(self, optimizer: Optimizer, closure: _hooks.Closure | None, caller: FrameType) -> None:
        self._add_owners([tensor for group in optimizer.param_groups for tensor in group["params"]])

    def backward(self, run: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        for leaf in self._add_owners([*_leaves_of([tensors] if isinstance(tensors, torch.Tensor) else tensors)]):
            leaf.grad = None
        return run(tensors, *args, **kwargs)

    def _add_owners(self, tensors: list[Any], *, is_unused: bool = False) -> list[torch.Tensor]:
        """Gives those that were new."""
        new = left = self._unknown(tensors)
        while (owner := discovery.owner_of(left)) is not None and not isinstance(owner, Leaves):
            self._add(discovery.roots_of(owner, [])[0], is_unused=is_unused)
            left, before = self._unknown(left), left
            if len(left) == len(before):
                break
        if left:
            self._add(Leaves(left), is_unused=is_unused)
        return new

    def _unknown(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if not (self.follower and self.follower.in_call()):
            return []
        known = {id(tensor) for _, _, tensor in (*self.follower.names.parameters(), *self.follower.names.buffers())}
        return [tensor for tensor in tensors if id(tensor) not in known]

    def _add(self, model: nn.Module, *, is_unused: bool) -> None:
        """A tensor that this function has read already must stay as it is."""
        with hidden(), torch.no_grad():
            for tensor in self._unknown([*model.parameters(), *model.buffers()]) if is_unused else ():
                if id(tensor) not in self._originals and not nn.parameter.is_lazy(tensor):
                    self._originals[id(tensor)] = tensor, tensor.to("cpu", copy=True)
                elif _has_changed(tensor, self._originals.get(id(tensor))):
                    tensor.copy_(self._originals[id(tensor)][1])
                tensor.grad = None
        if self.follower:
            self.follower.add_models([model])


def _has_changed(tensor: torch.Tensor, original: tuple[torch.Tensor, torch.Tensor] | None) -> bool:
    """A tensor that has since been cast or resized is left alone."""
    if original is None or (tensor.dtype, tensor.shape) != (original[1].dtype, original[1].shape):
        return False
    return tensor.layout is torch.strided and not torch.equal(tensor.cpu(), original[1])


def _leaves_of(tensors: Sequence[Any]) -> Iterator[torch.Tensor]:
    seen, waiting = set(), [getattr(tensor, "grad_fn", None) for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable


def _are_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.layout is not torch.strided or a.is_nested:
        return True
    return a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if type(value) is torch.Tensor:
        yield value
    elif type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _tensors_in(item)


def _own_copy(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    """A function may write to a tensor or a list that it is given, and a backward pass to a tensor's gradient."""
    if type(value) is dict:
        return {key: _own_copy(item, copies) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_own_copy(item, copies) for item in value)
    if type(value) is torch.Tensor and id(value) not in copies:
        copies[id(value)] = value.detach().clone().requires_grad_(value.requires_grad)
    return copies.get(id(value), value)


def record_calls(
    calls: Mapping[os.PathLike[str], Callable[..., Any]], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Each function has its trace's path. STEPTAPE_* variables and steptape.toml do not apply."""
    finder, key_orders = _Finder(), dict[frozenset[Any], list[Any]]()
    arguments = [*args], dict(kwargs)
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with contextlib.ExitStack() as undo:
        _hooks.add(finder)  # Before the recording's own listener, which then knows a model when its call begins.
        undo.callback(_hooks.remove, finder)
        undo.callback(_hooks.wrap(torch.autograd, "backward", finder.backward))
        for path, function in calls.items():
            call, (own_args, own_kwargs) = Call(function, key_orders, arguments), _own_copy(arguments, {})
            with (
                torch.random.fork_rng(devices),
                Recording(path, call, OptimizerList(None), _OPTIONS.copy()) as recording,
            ):
                finder.follower = recording._follower
                call(*own_args, **own_kwargs)
            finder.follower = None
