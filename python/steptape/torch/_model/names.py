"""Names a model's modules, parameters and buffers as its author does, whatever wraps them."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...errors import InvalidArgument
from .. import _compat
from .._compat import COMPILED_MODULE, WRAPPED_MODULES, buffers_of, children_of, parameters_of
from .optimizers import KnownOptimizer
from .parts import is_dtensor, local_of
from .variables import variable_name

_WRAPPERS_OF_MODULE = frozenset({"DataParallel", "DistributedDataParallel", "DeepSpeedEngine"})
_PLAIN_LAYERS = frozenset(
    f"torch.nn.modules.{family}" for family in ("activation", "batchnorm", "conv", "dropout", "linear", "normalization")
)


Models = nn.Module | Mapping[str, nn.Module] | list[nn.Module]
Member = tuple[str, str, torch.Tensor]  # A parameter's or buffer's name, scope and value.


@dataclass(frozen=True, eq=False)
class NamedModule:
    """It holds the module's tables of tensors, and not the module, so that it is seen when the script drops that."""

    reference: weakref.ref[nn.Module]
    id: int
    root: str  # The prefix of the model that it was found in.
    parameters: Mapping[str, torch.Tensor | None]
    buffers: Mapping[str, torch.Tensor | None]
    name: str  # The path, or for a model without one its class.
    path: str
    type: str
    is_plain_layer: bool  # One of torch's own, which uses nothing but its first argument and its parameters.


class ModelNames:
    """The modules as they were when recording began. Their parameters and buffers are looked up afresh each time."""

    def __init__(
        self, models: Models, optimizers: Sequence[KnownOptimizer], on_dropped: Callable[[], None] | None = None
    ) -> None:
        """Of a list, the only trained model gets no prefix, or without any the first. The others are named by `add`.

        With `on_dropped` the models are held weakly, and it is called when one of their modules is freed.
        """
        listed = [*models.values()] if isinstance(models, Mapping) else models if isinstance(models, list) else [models]
        if not listed or not all(isinstance(model, nn.Module) for model in listed):
            raise InvalidArgument(
                f"the model is a {type(models).__name__}, and must be a torch.nn.Module, or a dict or list of them"
            )
        self._optimizers = optimizers
        self._on_dropped = on_dropped
        self._held: list[nn.Module] = []
        self._all: list[NamedModule] = []
        self._modules: dict[int, NamedModule] = {}  # Those that are alive.
        self._tables: list[Mapping[str, object]] = []
        self._roots: dict[str, weakref.ref[nn.Module]] = {}
        self._shards: weakref.WeakValueDictionary[tuple[int, str], torch.Tensor] | None = None
        self._had_main = False
        self.version = 0  # It changes when models come or go.
        self._by_shared_table: dict[int, NamedModule] = {}
        if isinstance(models, Mapping):
            for prefix, root in models.items():
                self._add_root(root, str(prefix))
            return
        wanted = set().union(*(optimizer.parameter_ids() for optimizer in optimizers))
        trained = [model for model in listed if not wanted.isdisjoint(map(id, model.parameters()))] or listed[:1]
        if len(trained) == 1:
            self._add_root(trained[0], "")
        self.add(model for model in listed if id(model) not in self._modules)

    def add(self, models: Iterable[Any]) -> None:
        """Each gets the name of the script's variable for it as a prefix, or else that of its class."""
        for model in models:
            if "" not in self._roots and self._had_main and not self._roots.keys() & children_of(model).keys():
                self._add_root(model, "")  # It succeeds a model without a prefix that is gone.
                continue
            taken = {named.name for named in self._all}
            stem = variable_name({id(model), id(_unwrapped(model))}) or class_name(model)
            self._add_root(model, next(name for n in itertools.count() if (name := f"{stem}{n or ''}") not in taken))

    def release_dropped(self) -> None:
        """Forgets the modules that the script has dropped, and all that were part of a dropped model."""
        roots = {prefix: root for prefix, root in self._roots.items() if root() is not None}
        kept = [named for named in self._all if named.reference() is not None and named.root in roots]
        if len(kept) < len(self._all):
            self._roots, self._all, self._modules = roots, kept, {named.id: named for named in kept}
            self._tables = [table for named in kept for table in (named.parameters, named.buffers)]
            self._by_shared_table = {key: n for key, n in self._by_shared_table.items() if n.id in self._modules}
            self.version += 1

    def follow_sharding(self) -> None:
        """FSDP puts a gathered copy in a parameter's place for a while. From here on its shard is found instead."""
        self._shards = weakref.WeakValueDictionary()

    def modules(self) -> list[nn.Module]:
        return [module for named in self._all if (module := named.reference()) is not None]

    def roots(self) -> list[nn.Module]:
        return [root for reference in list(self._roots.values()) if (root := reference()) is not None]

    def titles(self) -> list[str]:
        """Each model's prefix, or without one its class."""
        return [prefix or class_name(root) for prefix, ref in self._roots.items() if (root := ref()) is not None]

    def is_frozen_helper(self, module: nn.Module) -> bool:
        """Whether no optimizer trains it, while a model that one trains is in training mode."""
        trained = {id(p) for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]}
        if trained.isdisjoint(self._members("parameters")):  # They have master weights, or there is none.
            trained = {key for key, (_, _, parameter) in self._members("parameters").items() if parameter.requires_grad}
        return trained.isdisjoint(map(id, module.parameters())) and any(
            root.training and not trained.isdisjoint(map(id, root.parameters())) for root in self.roots()
        )

    def find(self, module: nn.Module) -> NamedModule | None:
        """A module that was compiled since is found through its wrapper, and a replica as its original."""
        if named := self._modules.get(id(module)):
            return named
        if _compat.is_replica(module):
            named = self._by_shared_table.get(id(_compat.table_shared_with_replicas(module)))
            return named if named and named.id in self._modules else None
        return self._modules.get(id(children_of(module).get(COMPILED_MODULE)))

    def with_id(self, module_id: int) -> NamedModule | None:
        return self._modules.get(module_id)

    def parameters(self) -> list[Member]:
        """A tied parameter comes once, under its first name."""
        return list(self._members("parameters").values())

    def buffers(self) -> list[Member]:
        return list(self._members("buffers").values())

    def tied(self) -> dict[str, str]:
        """The later names of parameters that share their memory, each with the first."""
        first_names: dict[int, str] = {}
        tied = {}
        for named in self._all:
            for key, tensor in named.parameters.items():
                if tensor is not None:
                    name, plain = (
                        joined(named.path, key),
                        type(tensor) is nn.Parameter and tensor.layout is torch.strided,
                    )
                    place = (plain and tensor.numel() and tensor.data_ptr()) or id(tensor)
                    if first_names.setdefault(place, name) != name:
                        tied[name] = first_names[place]
        return tied

    def every_path(self) -> Iterator[tuple[str, nn.Module]]:
        """A module that is used in several places comes under each of its paths, as it does in a state_dict."""
        for prefix, reference in list(self._roots.items()):
            if (root := reference()) is not None:
                yield from _paths(root, prefix, ())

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

    def has_any_parameter(self, tensors: Sequence[object]) -> bool:
        return not self._members("parameters").keys().isdisjoint(map(id, tensors))

    def _members(self, table: str) -> dict[int, Member]:
        members: dict[int, Member] = {}
        for named in self._all:
            for key, tensor in getattr(named, table).items():
                if self._shards is not None and tensor is not None:
                    if is_dtensor(tensor):
                        self._shards[named.id, key] = tensor
                    tensor = self._shards.get((named.id, key), tensor)
                if tensor is not None and id(tensor) not in members:
                    members[id(tensor)] = (joined(named.path, key), named.path, tensor)
        return members

    def _add_root(self, root: nn.Module, prefix: str) -> None:
        self._roots[prefix] = weakref.ref(root)
        self._had_main |= not prefix
        self.version += 1
        self._add(root, prefix, prefix)

    def _add(self, module: nn.Module, path: str, root: str) -> None:
        if id(module) in self._modules:
            return
        if self._on_dropped is None:
            self._held.append(module)
        kind, path = class_name(module), _lasting(path)
        reference = weakref.ref(module, functools.partial(self._drop, id(module)) if self._on_dropped else None)
        tables = parameters_of(module), buffers_of(module)
        named = NamedModule(
            reference, id(module), root, *tables, _lasting(path or kind), path, kind, _is_plain_layer(module)
        )
        self._modules[named.id] = self._by_shared_table[id(_compat.table_shared_with_replicas(module))] = named
        self._all.append(named)
        self._tables += tables
        for key, child in module.named_children():
            self._add(child, path if _is_wrapped(module, key) else joined(path, key), root)

    def _drop(self, module_id: int, _: object) -> None:
        if self._modules.pop(module_id, None) and self._on_dropped:  # Another module may take its address.
            self._on_dropped()


@functools.cache
def _lasting(text: str) -> str:
    """The probe points to a name for as long as its module runs, whatever happens to the table meanwhile."""
    return text


def _paths(module: nn.Module, path: str, above: tuple[int, ...]) -> Iterator[tuple[str, nn.Module]]:
    yield path, module
    above = (*above, id(module))
    for key, child in children_of(module).items():
        if child is not None and id(child) not in above:
            yield from _paths(child, path if _is_wrapped(module, key) else joined(path, key), above)


def _is_plain_layer(module: nn.Module) -> bool:
    return type(module).__module__ in _PLAIN_LAYERS and not children_of(module) and not isinstance(module, nn.Bilinear)


def _is_wrapped(parent: nn.Module, key: str) -> bool:
    return key in WRAPPED_MODULES or (
        key == "module" and any(kind.__name__ in _WRAPPERS_OF_MODULE for kind in type(parent).__mro__)
    )


def _unwrapped(module: nn.Module) -> nn.Module:
    return next((_unwrapped(child) for key, child in module.named_children() if _is_wrapped(module, key)), module)


def class_name(module: nn.Module) -> str:
    """fully_shard moves a module to a class of its own, whose bases are FSDPModule and the module's."""
    kind = type(_unwrapped(module))
    return (kind.__bases__[-1] if kind.__bases__[0].__name__ == "FSDPModule" else kind).__name__


def joined(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
