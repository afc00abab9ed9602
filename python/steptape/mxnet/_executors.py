"""Records MXNet's symbolic API: an Executor and those that `reshape` makes of it, alone or inside a Module."""

from __future__ import annotations

import abc
import os
import re
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import mxnet as mx
import numpy as np

from .. import _arguments, _arrays
from .._adapters.recording import LATEST, Edge, Member, Recording, named_optimizers
from .._kinds import Kind
from .._write.options import RecorderOptions
from ..errors import InvalidArgument
from . import _monitor, _updaters
from ._passes import BackwardPlan, ForwardPlan, Pass
from ._symbols import Entry, read_listing

_USUAL_INPUT = re.compile(r"data\d*|.*label")


class _Plans:
    """The graph as an executor runs it, after MXNet has fused and merged ops."""

    def __init__(self, executor: Any, inputs: list[str]) -> None:
        symbol = executor.get_optimized_symbol()
        self.forward = ForwardPlan(symbol)
        self._executor = weakref.proxy(executor)
        self._inputs = inputs
        self._arguments = symbol.list_arguments()

    @cached_property
    def backward(self) -> tuple[BackwardPlan, dict[str, Entry]]:
        """With the output that is each parameter's gradient."""
        listing = read_listing(self._executor.debug_str())
        with_gradient = _with_gradient(self._executor)
        names = [name for name in self._arguments if name in with_gradient]
        heads = zip(names, listing.heads[len(self.forward.heads) :], strict=True)
        gradients = {name: head for name, head in heads if name not in self._inputs}
        return BackwardPlan(listing, self.forward, gradients.values()), gradients


class _SymbolicRecording(Recording):
    _inputs: list[str]
    _executor: Any = None  # The one that ran last.

    @abc.abstractmethod
    def _follows(self, executor: Any) -> bool: ...

    @abc.abstractmethod
    def _updater_states(self) -> Iterable[tuple[str, object]]: ...

    def _attach(self) -> None:
        self._plans: weakref.WeakKeyDictionary[Any, _Plans] = weakref.WeakKeyDictionary()
        self._with_own_monitor: weakref.WeakSet[Any] = weakref.WeakSet()
        self._wrap(mx.executor.Executor, "forward", self._forward)
        self._wrap(mx.executor.Executor, "backward", self._backward)
        self._wrap(mx.executor.Executor, "reshape", self._reshape)

    def _is_tensor(self, value: object) -> bool:
        return isinstance(value, mx.nd.NDArray)

    def _read(self, tensor: Any) -> object:
        return _monitor.read_array(tensor)

    def _members(self) -> Iterator[Member]:
        if self._executor is None:
            return
        for name, array in self._executor.arg_dict.items():
            if name not in self._inputs:
                yield Member(name, "", array)
        for name, array in self._executor.aux_dict.items():
            yield Member(name, "", array, Kind.STATE, "forward")
        for name, state in self._updater_states():
            yield from _updaters.state_of(name, "", state)

    def _forget_step(self) -> None:
        super()._forget_step()
        self._forward_passes: dict[Any, Pass] = {}  # The latest of each executor.

    def _reshape(self, original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        reshaped = original(executor, *args, **kwargs)
        if executor._monitor_callback is not None:  # It inherits that, and does not say so.
            self._with_own_monitor.add(reshaped)
        return reshaped

    def _forward(self, original: Callable[..., Any], executor: Any, /, is_train: bool = False, **given: Any) -> Any:
        run = None
        if self._follows(executor) and self._on_own_thread():
            with self._guard():
                self._executor = self._executor or executor
                self._begin_call(None, training=is_train)
                self._executor = executor
                self._forward_passes.pop(executor, None)
                if self._listening:
                    run = self._forward_passes[executor] = self._begin_forward(executor, given)
        if run is None:
            return original(executor, is_train, **given)
        return run.run(lambda: original(executor, is_train, **given))

    def _begin_forward(self, executor: Any, given: Mapping[str, Any]) -> Pass:
        if executor not in self._plans:
            self._plans[executor] = _Plans(executor, self._inputs)
        if executor._monitor_callback is None and executor not in self._with_own_monitor:
            _monitor.monitor_executor(executor)
        for name in self._inputs:
            if (bound := executor.arg_dict.get(name)) is not None:
                self._record(name, [self._input_memory(bound, given.get(name))], Kind.INPUT)
        return Pass(self, self._plans[executor].forward, _latest)

    def _input_memory(self, bound: Any, given: Any) -> _arrays.Memory:
        """What `forward` is given, it is yet to copy into the bound array."""
        if isinstance(given, np.ndarray):
            return _arrays.memory_of(given.astype(bound.dtype, copy=False))
        return self._memory(given.astype(bound.dtype, copy=False) if self._is_tensor(given) else bound)

    def _backward(
        self, original: Callable[..., Any], executor: Any, /, out_grads: Any = None, is_train: bool = True
    ) -> None:
        run = None
        if self._follows(executor) and self._takes_gradients:
            self._tracker.gradients_accumulated()
            if self._listening and executor in self._forward_passes:
                with self._guard():
                    run = self._begin_backward(executor, out_grads)
        if run is None:
            original(executor, out_grads, is_train)
            return
        run.run(lambda: original(executor, out_grads, is_train))
        with self._guard():
            for name, head in reversed(self._plans[executor].backward[1].items()):
                self._record_gradient(name, "", executor.grad_dict[name], run.sources([head]))

    def _begin_backward(self, executor: Any, out_grads: Any) -> Pass:
        if isinstance(out_grads, dict):
            out_grads = [out_grads[name] for name in executor._symbol.list_outputs()]
        for number, gradient in enumerate([out_grads] if self._is_tensor(out_grads) else out_grads or ()):
            self._record(f"_head_grad_{number}", [self._memory(gradient)], Kind.INPUT, phase="backward")
        return Pass(self, self._plans[executor].backward[0], _latest, after=self._forward_passes[executor])


class ExecutorRecording(_SymbolicRecording):
    def __init__(
        self,
        path: str | os.PathLike[str],
        executor: Any,
        updater: Any,
        inputs: str | Iterable[str] | None,
        evaluation_calls: int,
        options: RecorderOptions,
    ) -> None:
        self._updaters = [found for _, found in named_optimizers(updater, mx.optimizer.Updater)]
        self._arguments = list(executor.arg_dict)
        usual = filter(_USUAL_INPUT.fullmatch, self._arguments)
        self._inputs = _arguments.texts("inputs", usual if inputs is None else inputs)
        if unknown := [name for name in self._inputs if name not in self._arguments]:
            raise InvalidArgument(f"inputs has {unknown[0]!r}, and the arguments are {', '.join(self._arguments)}")
        self._executor, self._family = executor, weakref.WeakSet([executor])
        super().__init__(path, options, mx, has_optimizer=bool(self._updaters), evaluation_calls=evaluation_calls)

    def _attach(self) -> None:
        super()._attach()
        self._wrap(mx.optimizer.Updater, "__call__", self._call_updater)

    def _follows(self, executor: Any) -> bool:
        return executor in self._family

    def _reshape(self, original: Callable[..., Any], executor: Any, /, *args: Any, **kwargs: Any) -> Any:
        reshaped = super()._reshape(original, executor, *args, **kwargs)
        if executor in self._family:
            self._family.add(reshaped)
        return reshaped

    def _call_updater(self, original: Callable[..., Any], updater: Any, /, *args: Any, **kwargs: Any) -> Any:
        # It is called for each parameter, and the first counts.
        if updater not in self._updaters or self._tracker.updated:
            return original(updater, *args, **kwargs)
        return self._update(
            "optimizer", lambda: _updaters.describe(updater.optimizer), lambda: original(updater, *args, **kwargs)
        )

    def _updater_states(self) -> Iterator[tuple[str, object]]:
        for updater in self._updaters:
            for key, state in updater.states.items():
                name = updater.optimizer.idx2name.get(key, key)
                yield name if name in self._executor.arg_dict else f"optimizer.param{key}", state


class ModuleApiRecording(_SymbolicRecording):
    """A Module binds and reshapes by itself, so whichever executor it has is followed."""

    def __init__(
        self, path: str | os.PathLike[str], module: Any, evaluation_calls: int, options: RecorderOptions
    ) -> None:
        if len(module._context) > 1:
            raise InvalidArgument(f"the Module has {len(module._context)} contexts, and only one can be recorded")
        self._module = module
        self._inputs = [*module.data_names, *module.label_names, *module._state_names]
        super().__init__(path, options, mx, has_optimizer=True, evaluation_calls=evaluation_calls)

    def _attach(self) -> None:
        super()._attach()
        self._wrap(mx.mod.Module, "update", self._call_update)

    def _begin_call(self, model: Hashable, *, training: bool) -> None:
        self._tracker.trains = self._module.for_training  # Known only once it is bound.
        super()._begin_call(model, training=training)

    def _follows(self, executor: Any) -> bool:
        return bool(self._module.binded) and executor in self._module._exec_group.execs

    def _call_update(self, original: Callable[..., Any], module: Any) -> Any:
        if module is not self._module:
            return original(module)
        return self._update("optimizer", lambda: _updaters.describe(module._optimizer), lambda: original(module))

    def _updater_states(self) -> Iterator[tuple[str, object]]:
        if self._module._updater is not None:  # Or else a key-value store has them.
            for index, state in self._module._updater.states.items():
                yield self._module._exec_group.param_names[index], state


def _latest(name: str) -> list[Edge]:
    return [(name, LATEST)]


def _with_gradient(executor: Any) -> set[str]:
    """`grad_req` is one word for all arguments, a list or a dict."""
    names, requests = list(executor.arg_dict), executor._grad_req
    if not isinstance(requests, dict):
        requests = dict(zip(names, [requests] * len(names) if isinstance(requests, str) else requests, strict=True))
    gradients = executor.grad_dict
    return {name for name in names if gradients[name] is not None and requests.get(name, "null") != "null"}
