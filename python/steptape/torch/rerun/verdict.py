"""Checks a rerun's outputs against their fingerprints, and says what a mismatch means."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ... import _native
from ...records import Place
from ...trace import Tensor
from .. import _numerics
from .execution import Watcher
from .recipe import Check, Key, key_of

# What chooses kernels, and a rerun cannot set.
_FACTS = (
    *("torch", "torch.cpu_capability", "torch.gpu", "cpu.model", "cpu.vectors"),
    *("env.CUBLAS_WORKSPACE_CONFIG", "env.MKL_CBWR", "env.NVIDIA_TF32_OVERRIDE", "env.ONEDNN_MAX_CPU_ISA"),
)


class Mismatch(NamedTuple):
    place: Place
    got: Key | None


class Verifier(Watcher):
    def __init__(self) -> None:
        self.verified = self.mismatched = self.unverified = 0
        self.first: Mismatch | None = None
        self.unsupported_ops: Counter[tuple[str, str, bool]] = Counter()
        self.lacks_outputs = False  # Of an op that could not be executed. A mismatch then proves nothing.

    def check(self, name: str, check: Check, tensor: torch.Tensor) -> None:
        got = key_of(tensor)
        if check.key is not None and got == check.key:
            self.verified += 1
        elif check.key is None or (self.lacks_outputs and not self.first):
            self.unverified += 1
        else:
            self.mismatched += 1
            self.first = self.first or Mismatch(Tensor(check.recorded).place, got)

    def unsupported(self, op_type: str, reason: str, *, bridged: bool) -> None:
        self.unsupported_ops[op_type, reason, bridged] += 1
        self.lacks_outputs |= not bridged


class LeadUp(Watcher):
    """For the steps before those that were asked for: a mismatch in them can be the first, but nothing is counted."""

    def __init__(self, verifier: Verifier) -> None:
        self._verifier = verifier

    def check(self, name: str, check: Check, tensor: torch.Tensor) -> None:
        verifier = self._verifier
        if check.key and not verifier.first and not verifier.lacks_outputs and (got := key_of(tensor)) != check.key:
            verifier.first = Mismatch(Tensor(check.recorded).place, got)

    def unsupported(self, op_type: str, reason: str, *, bridged: bool) -> None:
        if not bridged:
            self._verifier.unsupported(op_type, reason, bridged=False)


def environment_differences(recorded: Mapping[str, str]) -> list[dict[str, Any]]:
    here = {**dict(_native.describe_machine()), **_numerics.build()}
    facts = ({"key": key, "a": recorded.get(key, ""), "b": here.get(key, "")} for key in _FACTS)
    return [fact for fact in facts if fact["a"] != fact["b"]]


def explain(*, same_environment: bool, repeatable: bool) -> str:
    if not repeatable:
        return "Its inputs were verified, and a second rerun gave yet other bits: the kernel is nondeterministic."
    if same_environment:
        return (
            "Its inputs were verified, and the environment is the same. The kernel is nondeterministic, or hardware is "
            "faulty, or code wrote to a tensor through a pointer and was not noticed."
        )
    return "This is another environment, whose kernels may round differently. --dtype float64 shows how much that is."
