"""Names a model's modules, parameters and buffers as its author does, whatever wraps them."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ..errors import InvalidArgument
from ._parts import is_dtensor, local_of

# The attributes under which torch.compile, FSDP and checkpoint wrappers keep the real module.
_WRAPPED_ATTRIBUTES = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_WRAPPERS_OF_MODULE = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_PLAIN_LAYERS = frozenset(
    f"torch.nn.modules.{family}" for family in ("activation", "batchnorm", "conv", "dropout", "linear", "normalization")
)

_NOTHING: Mapping[str, object] = {}

Models = nn.Module | Mapping[str, nn.Module] | list[nn.Module]
Member = tuple[str, str, torch.Tensor]  # A parameter's or buffer's name, scope and value.


@dataclass(frozen=True)
class NamedModule:
    module: nn.Module
    name: str  # The path, or for a model without one its class.
    path: str
    type: str
    is_plain_layer: bool  # One of torch's own, which uses nothing but its first argument and its parameters.


class ModelNames:
    """The modules as they were when recording began. Their parameters and buffers are looked up afresh each time."""

    def __init__(self, models: Models, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        """Of a list, the first gets no prefix, and the others that of their class."""
        first, *others = models if isinstance(models, list) and models else [models]
        roots = {"": first} if isinstance(first, nn.Module) else first
        if (
            not isinstance(roots, Mapping)
            or not roots
            or not all(isinstance(m, nn.Module) for m in (*roots.values(), *others))
        ):
            raise InvalidArgument(
                f"the model is a {type(models).__name__}, and must be a torch.nn.Module, or a dict or list of them"
            )
        self._optimizers = optimizers
        self._modules: dict[int, NamedModule] = {}
        self._tables: list[Mapping[str, object]] = []
        self._roots: dict[str, nn.Module] = {}
        self._shards: weakref.WeakValueDictionary[tuple[int, str], torch.Tensor] | None = None
        self.version = 0  # It changes when models go.
        for prefix, root in roots.items():
            self._add_root(root, str(prefix))
        self.add_by_class(others)

    def add_by_class(self, models: Iterable[Any]) -> None:
        for model in models:
            taken = {named.name for named in self._modules.values()}
            if "" not in self._roots and not self._roots.keys() & model._modules.keys() and self.version:
                self._add_root(model, "")  # It succeeds a first model that is gone.
                continue
            kind = class_name(model)
            self._add_root(model, next(name for n in itertools.count() if (name := f"{kind}{n or ''}") not in taken))

    @contextlib.contextmanager
    def held_weakly(self) -> Iterator[None]:
        """The models that are freed inside the block are forgotten."""
        roots = {prefix: weakref.ref(root) for prefix, root in self._roots.items()}
        self._modules, self._tables, self._roots = {}, [], {}
        try:
            yield
        finally:
            self.version += 1
            for prefix, reference in roots.items():
                if (root := reference()) is not None:
                    self._add_root(root, prefix)

    def follow_sharding(self) -> None:
        """FSDP puts a gathered copy in a parameter's place for a while. From here on its shard is found instead."""
        self._shards = weakref.WeakValueDictionary()

    def modules(self) -> list[nn.Module]:
        return [named.module for named in self._modules.values()]

    def roots(self) -> list[nn.Module]:
        return list(self._roots.values())

    def is_frozen_helper(self, module: nn.Module) -> bool:
        """Whether no optimizer trains it, while a model that one trains is in training mode."""
        trained = {id(p) for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]}
        return trained.isdisjoint(map(id, module.parameters())) and any(
            root.training and not trained.isdisjoint(map(id, root.parameters())) for root in self._roots.values()
        )

    def find(self, module: nn.Module) -> NamedModule | None:
        """A module that was compiled after recording began is found through its wrapper."""
        if named := self._modules.get(id(module)):
            return named
        return self._modules.get(id(module._modules["_orig_mod"])) if "_orig_mod" in module._modules else None

    def parameters(self) -> list[Member]:
        """A tied parameter comes once, under its first name. One that only an optimizer knows is named by its place."""
        members = self._members("_parameters")
        for number, optimizer in enumerate(self._optimizers):
            for group_number, group in enumerate(optimizer.param_groups):
                for index, tensor in enumerate(group["params"]):
                    if id(tensor) not in members:
                        members[id(tensor)] = (f"optimizer{number}.group{group_number}.param{index}", "", tensor)
        return list(members.values())

    def buffers(self) -> list[Member]:
        return list(self._members("_buffers").values())

    def tied(self) -> dict[str, str]:
        """The later names of parameters that share their memory, each with the first."""
        first_names: dict[int, str] = {}
        tied = {}
        for named in self._modules.values():
            for key, tensor in named.module._parameters.items():
                if tensor is not None:
                    name, plain = (
                        _joined(named.path, key),
                        type(tensor) is nn.Parameter and tensor.layout is torch.strided,
                    )
                    place = (plain and tensor.numel() and tensor.data_ptr()) or id(tensor)
                    if first_names.setdefault(place, name) != name:
                        tied[name] = first_names[place]
        return tied

    def every_path(self) -> Iterator[tuple[str, nn.Module]]:
        """A module that is used in several places comes under each of its paths, as it does in a state_dict."""
        return (found for prefix, root in self._roots.items() for found in _paths(root, prefix, ()))

    def held_values(self, *, with_optimizer_state: bool) -> list[object]:
        """Every parameter and buffer, as quickly as can be, among other values and repeats."""
        tables: list[Iterable[object]] = [table.values() for table in self._tables]
        for optimizer in self._optimizers:
            tables += [group["params"] for group in optimizer.param_groups]
            if with_optimizer_state:
                tables += [state.values() for state in optimizer.state.values() if isinstance(state, dict)]
        return [*itertools.chain.from_iterable(tables)]

    def held_bytes(self) -> int:
        members = (*self.parameters(), *self.buffers())
        tensors = (local_of(tensor).tensor for _, _, tensor in members if not nn.parameter.is_lazy(tensor))
        return sum(tensor.numel() * tensor.itemsize for tensor in tensors)

    def has_any_parameter(self, tensors: Sequence[torch.Tensor]) -> bool:
        return not self._members("_parameters").keys().isdisjoint(map(id, tensors))

    def optimizer_state(self, parameters: list[Member]) -> list[Member]:
        members: dict[str, Member] = {}
        for optimizer in self._optimizers:
            if state := optimizer.state:
                for name, scope, parameter in parameters:
                    for key, value in state.get(parameter, _NOTHING).items():
                        if isinstance(value, torch.Tensor):
                            members[f"{name}.opt.{key}"] = (f"{name}.opt.{key}", scope, value)
        return list(members.values())

    def _members(self, table: str) -> dict[int, Member]:
        members: dict[int, Member] = {}
        for named in list(self._modules.values()):
            for key, tensor in vars(named.module)[table].items():
                if self._shards is not None and tensor is not None:
                    if is_dtensor(tensor):
                        self._shards[id(named.module), key] = tensor
                    tensor = self._shards.get((id(named.module), key), tensor)
                if tensor is not None and id(tensor) not in members:
                    members[id(tensor)] = (_joined(named.path, key), named.path, tensor)
        return members

    def _add_root(self, root: nn.Module, prefix: str) -> None:
        self._roots[prefix] = root
        self._add(root, prefix)

    def _add(self, module: nn.Module, path: str) -> None:
        if id(module) in self._modules:
            return
        kind, path = class_name(module), _lasting(path)
        self._modules[id(module)] = NamedModule(module, _lasting(path or kind), path, kind, _is_plain_layer(module))
        self._tables += [module._parameters, module._buffers]
        for key, child in module.named_children():
            self._add(child, path if _is_wrapped(module, key) else _joined(path, key))


@functools.cache
def _lasting(text: str) -> str:
    """The probe points to a name for as long as its module runs, whatever happens to the table meanwhile."""
    return text


def _paths(module: nn.Module, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    above = (*above, id(module))
    for key, child in module._modules.items():
        if child is not None and id(child) not in above:
            yield from _paths(child, path if _is_wrapped(module, key) else _joined(path, key), above)


def _is_plain_layer(module: nn.Module) -> bool:
    return type(module).__module__ in _PLAIN_LAYERS and not module._modules and not isinstance(module, nn.Bilinear)


def _is_wrapped(parent: nn.Module, key: str) -> bool:
    return key in _WRAPPED_ATTRIBUTES or (key == "module" and isinstance(parent, _WRAPPERS_OF_MODULE))


def _unwrapped(module: nn.Module) -> nn.Module:
    return next((_unwrapped(child) for key, child in module.named_children() if _is_wrapped(module, key)), module)


def class_name(module: nn.Module) -> str:
    """fully_shard moves a module to a class of its own, whose bases are FSDPModule and the module's."""
    kind = type(_unwrapped(module))
    return (kind.__bases__[-1] if kind.__bases__[0].__name__ == "FSDPModule" else kind).__name__


def _joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
