"""Level "modules": records a model's inputs, module outputs, gradients, parameters and buffers."""

import functools
from collections.abc import Callable

import torch
from torch.utils.hooks import RemovableHandle

from .. import _native
from ._dataflow import Dataflow
from ._names import Member, ModelNames, NamedModule
from ._tensors import tensors_in, torch_memory

_NO_ID = -1
_NO_FORWARD = ("", -1)

Where = tuple[str, str, str, str]


class ModuleCapture:
    """Knows what to record. When to do so is the recording's business."""

    def __init__(
        self, native: _native.Recorder, names: ModelNames, on_gradient: Callable[[str, Where, torch.Tensor], None]
    ) -> None:
        self._native = native
        self._names = names
        self._on_gradient = on_gradient
        self._gradient_hooks: dict[int, tuple[torch.Tensor, RemovableHandle]] = {}
        self._parameters: list[Member] = []  # As they were when the step began.
        self._gradients_seen: set[str] = set()

    def begin_step(self) -> Dataflow:
        """Also follows parameters that were replaced, unfrozen or lazily made since the last step."""
        hooks, names = self._gradient_hooks, {}
        self._parameters = self._names.parameters()
        for name, scope, parameter in self._parameters:
            names[id(parameter)] = name
            if (
                id(parameter) not in hooks
                and parameter.requires_grad
                and parameter.is_leaf
                and not torch.nn.parameter.is_lazy(parameter)
            ):
                hook = functools.partial(self._on_gradient, name, _where(scope, "", parameter))
                hooks[id(parameter)] = (parameter, parameter.register_post_accumulate_grad_hook(hook))
        for gone in hooks.keys() - names.keys():
            hooks.pop(gone)[1].remove()
        self._gradients_seen.clear()
        return Dataflow(names)

    def remove_hooks(self) -> None:
        while self._gradient_hooks:
            self._gradient_hooks.popitem()[1][1].remove()

    def inputs(self, args: object, kwargs: object, flow: Dataflow) -> None:
        for path, tensor in (*tensors_in(args), *tensors_in(kwargs)):
            self._native.input(f"input{path}", torch_memory(tensor), _where("", "", tensor))
            flow.add(f"input{path}", [tensor])

    def outputs(
        self, named: NamedModule, args: tuple[object, ...], output: object, source: str, phase: str, flow: Dataflow
    ) -> None:
        tensors = [output] if isinstance(output, torch.Tensor) else [tensor for _, tensor in tensors_in(output)]
        inputs = flow.sources(tensors, args, named.module._parameters.values(), named.is_plain_layer)
        where = _where(named.path, source, tensors[0] if tensors else None)
        self._native.op(
            named.name,
            named.type,
            inputs,
            [*map(torch_memory, tensors)],
            _NO_ID,
            _NO_ID,
            phase,
            _NO_FORWARD,
            where,
        )
        flow.add(named.name, tensors)

    def gradient(self, name: str, where: Where, parameter: torch.Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            self._gradients_seen.add(name)
            self._native.gradient(name, torch_memory(gradient), where)

    def gradients_set_by_hand(self) -> None:
        """Those that the optimizer is about to use, though no backward pass of this step produced them."""
        for name, scope, parameter in self._parameters:
            if name not in self._gradients_seen and parameter.is_leaf:
                self.gradient(name, _where(scope, "", parameter), parameter)

    def held_tensors(self) -> None:
        for name, scope, parameter in self._names.parameters():
            self._native.parameter(name, torch_memory(parameter), _where(scope, "", parameter))
        for name, scope, buffer in self._names.buffers():
            self._native.state(name, torch_memory(buffer), _where(scope, "", buffer))


def _where(scope: str, source: str, tensor: torch.Tensor | None) -> Where:
    return (scope, source, "", "" if tensor is None else "cpu" if tensor.is_cpu else str(tensor.device))
