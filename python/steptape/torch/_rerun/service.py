"""Answers a worker's requests. Their fields come as text."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from ... import _native
from ..._read.tensor import Tensor
from ..._records import Place, attempt_of, step_of
from ...errors import NotRecorded
from . import checkpoints, script, verdict
from .execution import Watcher
from .graph import Evaluation, Rounding, StoredGraph, Value
from .inner_op import InnerOpSearch
from .kernel_check import Outcome
from .memory import Memory
from .precision import Precision
from .recipe import Check, Key, Name, View, bytes_of, key_of, name_of, recorded_key, values_of
from .session import Progress, Session

_MOST_CACHED_BYTES = 1 << 30


class _Collector(Watcher):
    """Copies a step's tensors from the wanted one on, as far as the cache has room. Those are asked for next."""

    def __init__(self, wanted: Name) -> None:
        self.values: dict[Name, memoryview] = {}
        self._wanted = wanted
        self._room = _MOST_CACHED_BYTES
        self._saved: dict[View, Value] = {}

    def check(self, name: str, check: Check, tensor: torch.Tensor) -> None:
        self._offer(name_of(check.place), tensor)

    def executes_graphs(self) -> bool:
        return True

    def graph(self, graph: StoredGraph, memory: Memory) -> None:
        """Of a compiled graph's buffers, those that come out bit for bit, and those that it returns."""
        kept = {each.key: each.recorded for each in graph.instruction.tensors if each.op < 0}
        evaluation = Evaluation(graph, memory, Rounding.AS_FUSED, self._saved)
        for number in evaluation.run():
            value, dtype = evaluation.values[number].value, graph.nodes[number].dtype
            for each in graph.tensors_of.get(number, ()):
                if each.key in kept:
                    self._offer(name_of(each.place), values_of(kept[each.key]))
                elif isinstance(value, torch.Tensor) and dtype:
                    self._offer(name_of(each.place), value.to(dtype))

    def _offer(self, name: Name, tensor: torch.Tensor) -> None:
        if name == self._wanted or (self.values and tensor.nbytes <= self._room):
            self.values[name] = bytes_of(tensor)
            self._room -= tensor.nbytes


class _Repeat(Watcher):
    """Takes the key of one tensor."""

    def __init__(self, place: Place) -> None:
        self.got: Key | None = None
        self._wanted = name_of(place)

    def check(self, name: str, check: Check, tensor: torch.Tensor) -> None:
        if name_of(check.place) == self._wanted:
            self.got = key_of(tensor)


class Service:
    def __init__(self, path: str, checkpoint_paths: Sequence[str], progress: Progress) -> None:
        self._path = path
        self._checkpoint = checkpoints.load(checkpoint_paths)
        self._progress = progress
        self._session: Session | None = None
        self._session_is_of: tuple[str, str] | None = None
        self._cached_step: tuple[str, str, str] | None = None
        self._cache: dict[Name, memoryview] = {}

    def values(self, rank: str, attempt: str, step: str, name: str, call: str) -> memoryview:
        wanted = Name(name, int(call))
        if self._cached_step == (rank, attempt, step) and wanted in self._cache:
            return self._cache[wanted]
        if not self._session or self._session_is_of != (rank, attempt) or int(step) > self._session.trace.steps()[-1]:
            self._session = self._new_session(rank, attempt)  # A live run has new steps.
            self._session_is_of = (rank, attempt)
        session = self._session
        known = session.at_hand(recorded_key(session.trace.tensor(name, int(step), int(call))))
        if known is not None:
            return bytes_of(known)
        collector = _Collector(wanted)
        self._cached_step, self._cache = None, {}
        session.run(int(step), [collector], save=True)
        if wanted not in collector.values:
            raise NotRecorded("the step's recipe does not produce it")
        self._cached_step, self._cache = (rank, attempt, step), collector.values
        return self._cache[wanted]

    def origin(self, rank: str, attempt: str, step: str, name: str, call: str) -> bytes:
        search = InnerOpSearch(Name(name, int(call)))
        self._new_session(rank, attempt).run(int(step), [search])
        return "\0".join(search.answer()).encode(errors="replace")

    def rerun(self, rank: str, attempt: str, dtype: str, *steps: str) -> dict[str, Any]:
        numbers = [int(step) for step in steps]
        session, verifier, precision = self._new_session(rank, attempt), verdict.Verifier(numbers), Precision()
        watchers = [verifier, precision] if dtype else [verifier]
        first_steps = [session.run(step, watchers, [verifier]) for step in numbers]
        first = verifier.first
        last = numbers[-1]
        of_step = first.place.attempt if first else step_of(last, session.trace.step(last)).attempt
        recorded = next(
            each.environment for each in map(attempt_of, session.trace.attempts()) if each.number == of_step
        )
        differences = verdict.environment_differences(recorded)
        repeatable, message = None, None
        if first:
            repeat = _Repeat(first.place)
            self._new_session(rank, attempt).run(int(first.place.step), [repeat])
            repeatable = repeat.got == first.got
            message = verdict.explain(first, same_environment=not differences, repeatable=repeatable)
        buffers = sum((check.counts for check in verifier.kernels), Counter[Outcome]())
        wrong = verdict.each_once(kernel for check in verifier.kernels for kernel in check.wrong)
        verifier.unsupported_ops.update(refusal for check in verifier.kernels for refusal in check.refusals)
        precision.errors += [error for check in verifier.kernels for error in check.errors]
        place = first and first.place
        if wrong and not first:
            place, message = wrong[0].tensor.place, verdict.explain_wrong(wrong[0])
        message = message or next(filter(None, (check.first_unverified for check in verifier.kernels)), None)
        return {
            "steps": numbers,
            "from_step": first_steps[0],
            "verified": verifier.verified + buffers[Outcome.SAME_BITS],
            "close": buffers[Outcome.CLOSE],
            "unchecked": buffers[Outcome.UNCHECKED],
            "wrong_kernels": [verdict.fields_of(kernel) for kernel in wrong],
            "mismatched": verifier.mismatched + buffers[Outcome.OFF],
            "unverified": verifier.unverified + buffers[Outcome.UNVERIFIED],
            "unsupported": verifier.unsupported_ops.total(),
            "unsupported_ops": [
                {"op_type": op_type, "count": count, "reason": reason, "bridged": bridged}
                for (op_type, reason, bridged), count in verifier.unsupported_ops.items()
            ],
            "written_without_op": dict(verifier.written_without_op),
            "raised": verifier.exceptions,
            "interrupted": [step for step in numbers if step_of(step, session.trace.step(step)).interrupted],
            "first": place and vars(place),
            "same_environment": not differences,
            "repeatable": repeatable,
            "message": message,
            "environment": differences,
            "errors": precision.ranking() if dtype else None,
            "without_float64": sorted(precision.left_out),
        }

    def script(self, rank: str, attempt: str, step: str, name: str, call: str, output: str) -> dict[str, Any]:
        script_path, inputs_path = script.paths_for(output)
        session = self._new_session(rank, attempt)
        recorded = Tensor(session.trace.tensor(name, int(step), int(call)))
        writer, repeat = script.OpWriter(recorded.place), _Repeat(recorded.place)
        session.run(int(step), [writer, repeat])
        return {
            "script": str(script_path),
            "inputs": str(inputs_path),
            "verified": repeat.got is not None and repeat.got.fingerprint == recorded._native.own_fingerprint(),
            "discloses": writer.write(script_path, inputs_path),
        }

    def _new_session(self, rank: str, attempt: str) -> Session:
        return Session(open_trace(self._path, rank, attempt), self._checkpoint, self._progress)


def open_trace(path: str, rank: str, attempt: str) -> _native.Trace:
    """From the fields of a request."""
    return _native.Trace.open(_native.Source(os.fsencode(path), int(rank), int(attempt) if attempt else None))
