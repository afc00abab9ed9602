"""What the adapters of other frameworks than PyTorch share: steps that follow the training loop, and guarded hooks."""

from __future__ import annotations

import abc
import atexit
import contextlib
import functools
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from .. import _arguments, _arrays
from .._kinds import Kind
from .._records import LoggedAs
from .._write.options import RecorderOptions
from .._write.recorder import BaseRecorder, OpenStep
from .._write.step_tracker import EVALUATION, TRAINING, Call, Move, StepTracker
from ..errors import InvalidArgument

Edge = tuple[str, int]  # NAME or NAME:SLOT, and its call.

LATEST = -1
_LIBRARIES = ("steptape", "mindspore", "mxnet", "oneflow")


class Member(NamedTuple):
    """A parameter, a buffer or a piece of optimizer state."""

    name: str
    scope: str
    tensor: Any
    kind: int = Kind.PARAMETER
    phase: str = "optimizer"


class Unreadable(Exception):
    """A tensor that is marked as skipped. The argument is the reason."""


class ForTheRun(Exception):
    """Takes its cause past the guard: an error of the run that surfaced in a hook, or what `on_trigger` raised."""


class Recording(BaseRecorder, abc.ABC):
    """A run that is being recorded. An adapter's `record` makes one.

    StepTracker says where its steps begin and end.
    """

    _calls: Counter[str]
    _calls_before_thinned: Counter[str] | None  # While the last call may yet be dropped.

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: RecorderOptions,
        framework: Any,
        *,
        has_optimizer: bool,
        evaluation_calls: int,
    ) -> None:
        full_calls = _arguments.whole_number("evaluation_calls", evaluation_calls)
        self._tracker = StepTracker(trains=has_optimizer, full_calls=full_calls)
        facts = {framework.__name__: framework.__version__, **options.get("environment", {})}
        super().__init__(path, {**options, "environment": facts})
        self._thread: int | None = None
        self._started = False
        self._step: OpenStep | None = None
        self._backlog: list[Callable[[], object]] | None = None
        self._hooks = contextlib.ExitStack()
        self._forget_step()
        if options.get("enabled", True):
            atexit.register(self._close_at_exit)
            with self._guard():
                self._attach()

    def log(self, name: str, value: object, *, kind: LoggedAs | None = None) -> None:
        """Logs a number, or a tensor, whose values are then kept."""
        if self._native.active:
            with self._guard(f"{name!r} is not recorded"):
                self._end_thinned_call()
                self._end_backlog()
                if not self._is_elsewhere(value):
                    self._log(self._tagged(name, kind), self._logged(value) if self._is_tensor(value) else value)

    def checkpoint(self, path: str | os.PathLike[str], tensors: Mapping[str, object] | None = None) -> None:
        """Notes that this step saved a checkpoint, and keeps `tensors` with that."""
        if self._native.active:
            with self._guard(f"the checkpoint {path!r} is not recorded"):
                items = [item for item in (tensors or {}).items() if not self._is_elsewhere(item[1])]
                super().checkpoint(path, {key: self._read(t) if self._is_tensor(t) else t for key, t in items})

    def next_step(self) -> None:
        """Closes the current step now. The next call of the model begins another."""
        with self._guard():
            self._follow(self._tracker.close())
        self._deliver_triggers()

    def pause(self) -> None:
        """Closes a step that is ending, and then ignores the run until `resume`. Its steps are still counted."""
        if self._tracker.ending:
            with self._guard():
                self._follow(self._tracker.close())
        super().pause()

    @abc.abstractmethod
    def _attach(self) -> None:
        """Installs the hooks, and leaves their removal in `_hooks`."""

    @abc.abstractmethod
    def _is_tensor(self, value: object) -> bool: ...

    @abc.abstractmethod
    def _read(self, tensor: Any) -> object:
        """The tensor as the recorder takes it. Raises Unreadable."""

    @abc.abstractmethod
    def _members(self) -> Iterable[Member]: ...

    def _is_elsewhere(self, value: Any) -> bool:
        """Whether it is a tensor of which only other ranks have a part."""
        return False

    def _logged(self, tensor: Any) -> object:
        return self._read(tensor)

    def _awaits_members(self) -> bool:
        """Whether the first call will create parameters. Their initial state must be written before that call is."""
        return False

    def _before_update(self) -> None:
        """The last chance to record the step's gradients."""

    @contextlib.contextmanager
    def _guard(self, what: str = "a part of the step is not recorded") -> Iterator[None]:
        try:
            yield
        except ForTheRun as carrier:
            raise carrier.__cause__ or carrier from None
        except Exception as error:
            self._fault(what, error)

    def _wrap(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._hooks.callback(wrap(owner, name, around))

    def _on_own_thread(self) -> bool:
        """Steps follow one thread: the first that calls the model."""
        self._thread = self._thread or threading.get_ident()
        if self._thread != threading.get_ident():
            self._native.report_fault("the model is used on a second thread, whose calls are not recorded")
        return self._thread == threading.get_ident()

    @property
    def _listening(self) -> bool:
        in_step = self._backlog is not None or (self._step is not None and self._step.recorded)
        return in_step and self._native.active

    @property
    def _takes_gradients(self) -> bool:
        """After the update, a backward pass is some other model's."""
        return self._thread == threading.get_ident() and self._step is not None and not self._tracker.updated

    def _begin_call(self, model: Hashable, *, training: bool) -> None:
        """Finds the step for an outermost call. An evaluation joins the step before it."""
        is_between = self._tracker.ending or not self._tracker.training_calls
        graph = EVALUATION if is_between and not training else TRAINING
        self._follow(self._tracker.call(Call(model, graph, may_train=False)))

    def _follow(self, move: Move) -> None:
        self._end_thinned_call()
        if move.closes:
            self._end_step()
        if self._tracker.is_open and self._step is None and self._backlog is None:
            self._pass_on_triggers()
            self._open_step()
        self._graph = move.graph
        if move.thins and self._backlog is None:
            self._calls_before_thinned = self._calls.copy()
            self._native.begin_tentative()

    def _end_thinned_call(self) -> None:
        calls, self._calls_before_thinned = self._calls_before_thinned, None
        if calls is not None and self._native.drop_tentative(self._graph, 1):
            self._calls = calls
            self._forget_producers()

    def _forget_producers(self) -> None:
        """The entries that edges would lead to may be gone."""

    def _update(
        self, name: str, describe: Callable[[], tuple[str, str]], step: Callable[[], Any], *, last: bool = True
    ) -> Any:
        """Runs an optimizer's `step`. `describe` gives its type and settings."""
        if not self._on_own_thread():
            return step()
        with self._guard():
            self._follow(self._tracker.update_begins(_number_of(name)))
            self._end_backlog()
            if self._listening:
                self._before_update()
                if self._native.wants_parameters_before:
                    for member in self._members():
                        if member.kind == Kind.PARAMETER:
                            where = (member.scope, "", "", "")
                            self._native.parameter_before(member.name, self._memory(member.tensor), where)
        self._deliver_triggers()  # Here a callback can still keep a bad gradient from the weights.
        result = step()
        self._tracker.update_ends(_number_of(name), last=last)
        if self._listening:
            with self._guard():
                kind, settings = describe()
                source = source_line(sys._getframe())
                self._record(name, [], phase="optimizer", type=kind, arguments=settings, source=source)
        return result

    def _record(
        self,
        name: str,
        outputs: Sequence[_arrays.Memory],
        kind: int = Kind.OUTPUT,
        *,
        phase: str = "forward",
        type: str = "",
        inputs: Iterable[Edge] = (),
        forward: Edge = ("", LATEST),
        scope: str = "",
        source: str = "",
        arguments: str = "",
    ) -> list[Edge]:
        """Records an op, an input or a gradient, and gives the edges that lead to its outputs."""
        write = functools.partial(
            self._native.op,
            name,
            type=type,
            inputs=list(dict.fromkeys(inputs)),
            outputs=outputs,
            phase=phase,
            forward=forward,
            where=(scope, source, self._graph, ""),
            kind=kind,
            arguments=arguments,
        )
        call = self._calls[name]
        self._calls[name] += 1
        if self._backlog is None:
            write()
        else:
            self._backlog.append(write)
        return [(f"{name}:{slot}" if slot else name, call) for slot in range(len(outputs))]

    def _record_gradient(self, name: str, scope: str, gradient: Any, sources: Sequence[Edge] = ()) -> None:
        self._record(
            f"{name}.grad",
            [self._memory(gradient)],
            Kind.GRADIENT,
            phase="backward",
            inputs=sources or [(name, LATEST)],
            forward=(scope, LATEST),
            scope=scope,
        )

    def _record_members(self, members: Iterable[Member]) -> None:
        for name, scope, tensor, kind, phase in members:
            self._native.op(name, outputs=[self._memory(tensor)], phase=phase, where=(scope, "", "", ""), kind=kind)

    def _memory(self, tensor: Any) -> _arrays.Memory:
        try:
            return _arrays.memory_of(self._read(tensor))
        except Unreadable as reason:
            return _arrays.skipped(str(reason))

    def _pass_on_triggers(self) -> None:
        try:
            self._deliver_triggers()
        except Exception as error:
            raise ForTheRun from error

    def _open_step(self) -> None:
        first, self._started = not self._started, True
        try:
            if first and self._native.active:
                self._record_members(self._members())
                self._backlog = [] if self._awaits_members() else None
        finally:
            if self._backlog is None:
                self._step = self._begin_step()

    def _end_backlog(self) -> None:
        backlog, self._backlog = self._backlog, None
        if backlog is not None:
            self._step = self._begin_step()
            for write in backlog:
                write()

    def _end_step(self, *, interrupted: bool = False) -> None:
        self._end_thinned_call()
        self._end_backlog()
        step, self._step = self._step, None
        if step is None:
            return
        try:
            if step.recorded and self._native.active:
                self._record_members(self._members())
        finally:
            self._forget_step()
            step.end(interrupted=interrupted)

    def _forget_step(self) -> None:
        self._calls_before_thinned = None
        self._graph = ""
        self._calls = Counter()

    def _close(self, *, interrupted: bool) -> None:
        atexit.unregister(self._close_at_exit)
        try:
            with self._guard(), self._hooks:
                if not self._started and self._native.active:
                    self._record_members(self._members())
                self._started = True
                self._end_step(interrupted=interrupted and not self._tracker.updated)
        finally:
            super()._close(interrupted=interrupted)


def _number_of(optimizer_name: str) -> int:
    return int(optimizer_name.removeprefix("optimizer") or 0)


def wrap(owner: object, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Until the result is called, `owner.name(...)` is `around(original, ...)`."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if "retired" in vars(wrapper) else around(original, *args, **kwargs)

    def restore() -> None:
        # A wrapper that another has covered since stays in place, and goes when that one does.
        vars(wrapper)["retired"] = True
        while "retired" in getattr(current := getattr(owner, name), "__dict__", ()):
            setattr(owner, name, current.__wrapped__)

    setattr(owner, name, wrapper)
    return restore


def source_line(frame: FrameType | None) -> str:
    """The nearest line outside Steptape and the frameworks."""
    while frame is not None and str(frame.f_globals.get("__name__")).partition(".")[0] in _LIBRARIES:
        frame = frame.f_back
    return "" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def settings_text(settings: Mapping[str, object]) -> str:
    """An optimizer's plain settings, for `diff`."""
    plain = {key: value for key, value in settings.items() if isinstance(value, int | float | tuple)}
    return ", ".join(f"{key}={value}" for key, value in plain.items() if not key.startswith("_"))


def named_optimizers(given: object, expected: type) -> list[tuple[str, Any]]:
    optimizers = [] if given is None else list(given) if isinstance(given, list | tuple) else [given]
    for optimizer in optimizers:
        if not isinstance(optimizer, expected):
            wanted = f"{expected.__module__}.{expected.__name__}"
            raise InvalidArgument(
                f"the optimizer is a {type(optimizer).__name__}, and for this model must be a {wanted}"
            )
    return [(f"optimizer{number or ''}", optimizer) for number, optimizer in enumerate(optimizers)]
