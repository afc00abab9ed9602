"""Lists the tensors that outlive a step, and the gradients that an optimizer is about to use, as they are recorded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from ..._kinds import Effect, Flag, Kind, Phase, Role
from .._hidden import hidden
from .holdings import Holding, Holdings
from .names import ModelNames
from .optimizers import KnownOptimizer
from .parts import Local, local_of
from .tensors import NOT_INITIALISED

if TYPE_CHECKING:
    from .._distributed.distribution import Distribution


class Facts(NamedTuple):
    """python/bindings/probe.cc takes these fields in this order."""

    name: str
    scope: str
    kind: int
    phase: int
    role: int = Role.NONE
    owner: str = ""
    optimizer: int = -1
    group: int = 0
    trainable: int = Flag.UNKNOWN  # The probe then asks the tensor.
    has_master: bool = False
    effects: int = 0


Member = tuple[Facts, torch.Tensor | Local]


class Members:
    def __init__(self, names: ModelNames, optimizers: list[KnownOptimizer], distribution: Distribution) -> None:
        self.names = names
        self.holdings = Holdings(names, optimizers)
        self._optimizers = optimizers
        self._distribution = distribution

    @property
    def is_distributed(self) -> bool:
        return self._distribution.active

    def are_plain(self) -> bool:
        """Whether each is a tensor that the model or an optimizer holds, and each gradient is a `.grad`."""
        return not self._distribution.active and all(
            held.weight is held.parameter
            and (held.source is None or held.source is held.parameter)
            and not (is_lazy(held.parameter) or hasattr(held.parameter, "main_grad"))
            for held in self.holdings.all()
        )

    def read_by_ops(self, *, with_optimizer_state: bool) -> list[Member]:
        """As the model's ops get them. So a parameter is itself, and not its shard under ZeRO 3."""
        holdings = [held for held in self.holdings.all() if held.weight is held.parameter or held.is_master]
        parameters = [self._weight(held._replace(weight=held.parameter)) for held in holdings]
        return (
            parameters
            + self._buffers()
            + self._masters(holdings)
            + (self._state(holdings) if with_optimizer_state else [])
        )

    def weights(self) -> list[Member]:
        return [*map(self._weight, self.holdings.all())]

    def before_update(self) -> list[Member]:
        return [(Facts(f"{f.name}.before", f.scope, Kind.BEFORE, Phase.FORWARD), part) for f, part in self.weights()]

    def held(self, *, with_optimizer_state: bool) -> list[Member]:
        holdings = self.holdings.all()
        state = self._state(holdings) if with_optimizer_state else []
        return [*map(self._weight, holdings), *self._buffers(), *self._masters(holdings), *state]

    def gradients(self, optimizer: int) -> list[Member]:
        """Those of an optimizer that is about to step, or with -1 all. One without a role may be recorded already."""
        groups = self._optimizers[optimizer].param_groups if optimizer >= 0 else []
        stepping = {id(tensor) for group in groups for tensor in group["params"]}  # ZeRO steps group by group.
        holdings = [held for held in self.holdings.all() if optimizer < 0 or id(held.source) in stepping]
        with hidden():
            return [member for held in holdings if (member := self._gradient(held))]

    def _gradient(self, held: Holding) -> Member | None:
        facts = Facts(held.name, held.scope, Kind.GRADIENT, Phase.BACKWARD)
        applied, source = facts._replace(role=Role.APPLIED_GRADIENT), held.source
        if held.gradient is not None:
            return applied, held.gradient
        if held.cut or (source is not None and source is not held.parameter):
            return None if source is None or source.grad is None else (applied, self._like(held, source.grad))
        if not held.parameter.is_leaf or held.parameter.grad is None:
            main = getattr(held.parameter, "main_grad", None)
            return None if main is None else (applied, local_of(main))
        gradient = held.parameter.grad
        if (changed := self._distribution.has_changed_since_reduction(held.name, gradient)) is None:
            return facts, local_of(gradient)
        return (applied._replace(effects=Effect.IN_PLACE), self._part(held.name, gradient)) if changed else None

    def _weight(self, held: Holding) -> Member:
        part = held.weight if isinstance(held.weight, Local) else self._part(held.name, held.weight)
        trainable = Flag.UNKNOWN if part is held.parameter else Flag.YES if held.parameter.requires_grad else Flag.NO
        what = held.name, held.scope, Kind.PARAMETER, Phase.OPTIMIZER, Role.NONE, ""
        return Facts(*what, held.optimizer, self.holdings.group_of(held), trainable, held.is_master), part

    def _masters(self, holdings: list[Holding]) -> list[Member]:
        with hidden():
            return [
                (
                    Facts(f"{h.name}.master", h.scope, Kind.STATE, Phase.OPTIMIZER, Role.MASTER_WEIGHT, h.name),
                    self._like(h, h.source),
                )
                for h in holdings
                if h.is_master and h.source is not None
            ]

    def _buffers(self) -> list[Member]:
        return [
            (Facts(name, scope, Kind.STATE, Phase.FORWARD), self._part(name, buffer))
            for name, scope, buffer in self.names.buffers()
        ]

    def _state(self, holdings: list[Holding]) -> list[Member]:
        members: dict[str, Member] = {}
        with hidden():
            for optimizer in self._optimizers:
                for held in holdings if optimizer.state else ():
                    for key, part in self._state_of(held, optimizer):
                        name = f"{held.name}.opt.{key}"
                        members[name] = Facts(name, held.scope, Kind.STATE, Phase.OPTIMIZER, owner=held.name), part
        return [*members.values()]

    def _state_of(self, held: Holding, optimizer: KnownOptimizer) -> Iterator[tuple[object, torch.Tensor | Local]]:
        if held.source is None:
            return
        state = optimizer.state.get(held.source)
        if not state and held.cut and not held.cut.size and self._optimizers[held.optimizer] is optimizer:
            # A rank that has no element of it still needs its empty parts, for the whole to be joined.
            like: dict[str, object] = next((other for other in optimizer.state.values() if other), {})
            yield from ((key, held.cut.of(v)) for key, v in like.items() if isinstance(v, torch.Tensor) and v.dim())
        for key, value in state.items() if isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor):
                is_elementwise = held.cut is None or (value.dim() > 0 and value.shape == held.source.shape)
                if is_elementwise or value.numel() == 1:
                    yield key, self._like(held, value) if is_elementwise else value

    def _like(self, held: Holding, tensor: torch.Tensor) -> torch.Tensor | Local:
        """The parameter's part of a tensor that is laid out like its source."""
        return held.cut.of(tensor) if held.cut else self._part(held.name, tensor)

    def _part(self, name: str, tensor: torch.Tensor) -> torch.Tensor | Local:
        return Local(tensor, skipped=NOT_INITIALISED) if is_lazy(tensor) else self._distribution.part(name, tensor)
