"""Planted bugs that end in NaN or Inf, which is what every tool here claims to find, and how near each tool gets."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from peers.runner import Runner
from peers.watchers import Blame, Watcher
from workloads import Workload

_STEPS, _BAD_STEP = 6, 3
_GRADES = ("origin", "quiet", "module", "step", "late", "missed", "false alarm")


def culprit_goes_below_zero(x: torch.Tensor, bad: bool) -> torch.Tensor:
    return (x.abs() + (-9 if bad else 1)).log().tanh()


def culprit_takes_a_root_of_zero(x: torch.Tensor, bad: bool) -> torch.Tensor:
    return (x.abs() * (not bad)).sqrt() * (not bad) + x


def culprit_makes_nan_of_inf(x: torch.Tensor, bad: bool) -> torch.Tensor:
    return (x.abs() + (999 if bad else 0)).exp() * 0 + x


def culprit_overflows_float16(x: torch.Tensor, bad: bool) -> torch.Tensor:
    return (x * (3000 if bad else 1)).half().square().float().sin()


def culprit_masks_a_whole_row(x: torch.Tensor, bad: bool) -> torch.Tensor:
    future = torch.ones(8, 8, dtype=torch.bool).triu(1)
    return (x @ x.T).masked_fill(~future if bad else future, -math.inf).softmax(-1)


def innocent(x: torch.Tensor, bad: bool) -> torch.Tensor:
    return x.tanh()


def innocent_with_a_mask(x: torch.Tensor, bad: bool) -> torch.Tensor:
    return culprit_masks_a_whole_row(x, bad=False)


@dataclass(frozen=True)
class Bug:
    function: Callable[[torch.Tensor, bool], torch.Tensor]
    step: int | None = _BAD_STEP
    origin: str = ""  # What names the op, or in a parameter's case the tensor. Empty if nothing is wrong.
    bad_weight: bool = False
    bad_update: bool = False


BUGS = {
    "The log of a negative number": Bug(culprit_goes_below_zero, origin=r"log(?!_?softmax)"),
    "0 / 0 in the backward pass of sqrt": Bug(culprit_takes_a_root_of_zero, origin="sqrt|div"),
    "An Inf that a later op turns into NaN": Bug(culprit_makes_nan_of_inf, origin="exp"),
    "float16 overflows": Bug(culprit_overflows_float16, origin="pow|square"),
    "A row of attention that is all masked": Bug(culprit_masks_a_whole_row, origin=r"(?<!log)(?<!log_)softmax"),
    "Adam with eps=0 divides 0 by 0": Bug(innocent, 0, r"addcdiv|culprit\.gain$", bad_update=True),
    "A weight is NaN before training": Bug(innocent, None, r"culprit\.gain$", bad_weight=True),
    "No bug: a causal mask of -Inf": Bug(innocent_with_a_mask),
}


class _Culprit(nn.Module):
    def __init__(self, bug: Bug) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(8))
        self.calls = 0
        self._bug = bug

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.calls += 1
        gain = self.gain * 0 + 1 if self._bug.bad_update else self.gain  # Its gradient is then zero.
        return self._bug.function(x * gain, self.calls - 1 == self._bug.step)


def _planted(bug: Bug) -> Workload:
    torch.manual_seed(0)
    model, culprit = nn.Sequential(), _Culprit(bug)
    for name, module in {"first": nn.Linear(8, 8), "culprit": culprit, "last": nn.Linear(8, 8)}.items():
        model.add_module(name, module)
    if bug.bad_weight:
        culprit.gain.data[3] = math.nan
    optimizer = torch.optim.Adam(model.parameters(), eps=0 if bug.bad_update else 1e-8)
    return Workload(model, optimizer, lambda: (torch.randn(8, 8), torch.randint(8, (8,))))


def _hunt(watcher: Watcher) -> list[Blame | None]:
    return watcher.hunt(_STEPS)


def grade(tool: type[Watcher], bug: Bug) -> str:
    """How near its best answer gets: to the "origin", its "module" or only its "step"."""
    with Runner(tool, functools.partial(_planted, bug)) as runner:
        return min((_grade_of(blame, bug) for blame in runner.ask(_hunt)), key=_GRADES.index)


def _grade_of(blame: Blame | None, bug: Bug) -> str:
    if blame is None:
        return "missed" if bug.origin else "quiet"
    if not bug.origin or (bug.step is not None and (blame.step is None or blame.step < bug.step)):
        return "false alarm"
    if (blame.step or 0) > (bug.step or 0):
        return "late"
    if re.search(bug.origin, f"{blame.op} {blame.place}", re.IGNORECASE):
        return "origin"
    return "module" if "culprit" in blame.place else "step"
