"""Tells the training pass from evaluation, generation and rollouts."""

from types import FrameType

import torch
from torch import nn

from ..._write.step_tracker import EVALUATION, GENERATION, NO_GRAD, ROLLOUT, Call, StepTracker
from .. import _compat, _hooks
from .._model.names import ModelNames

# The functions by which Transformers, Lightning and Stable-Baselines3 say what they are doing.
_TRAINING_FUNCTIONS = frozenset({"training_step"})
_EVALUATION_FUNCTIONS = frozenset({"evaluation_loop", "evaluate_policy", "validation_step", "test_step"})
_GENERATION_FUNCTIONS = frozenset({"generate"})
_MOST_SITES = 4096


class CallKinds:
    """A call without gradients after an update belongs to that step, unless it is known to prepare the next one."""

    def __init__(self, names: ModelNames) -> None:
        self._names = names
        self._sites_within_steps: set[tuple[int, int, int]] = set()  # A module, and the code and line that call it.

    def of(self, model: int, module: nn.Module | None, caller: FrameType | None, tracker: StepTracker) -> Call:
        """`module` is None for a compiled graph that stands for the call."""
        training = module is None or module.training
        if torch.is_grad_enabled() or _compat.is_inside_autograd_function():
            return Call(model, may_train=training and module is not None)
        if not tracker.trains:
            return Call(model, NO_GRAD)
        named, leads, site = _said_by_callers(model, caller)
        if leads is None:
            is_within = not tracker.updated and (tracker.is_open or not tracker.has_opened)
            may_lead = is_within or site in self._sites_within_steps
            # A teacher in eval() mode looks like an evaluation, but is frozen while its student trains.
            leads = may_lead and (module is None or training or self._names.is_frozen_helper(module))
            if leads and len(self._sites_within_steps) < _MOST_SITES:
                self._sites_within_steps.add(site)
            is_mid_step = bool(tracker.training_calls) and not tracker.updated
            return Call(model, named or (NO_GRAD if leads or is_mid_step else EVALUATION), leads)
        return Call(model, named or (NO_GRAD if leads else EVALUATION), leads)


def _said_by_callers(model: int, frame: FrameType | None) -> tuple[str, bool | None, tuple[int, int, int]]:
    """The name of the pass or "", whether it leads to an update if that is known, and the site of the call."""
    named, site = "", None
    while frame is not None:
        code = frame.f_code
        if site is None and not code.co_filename.startswith(_hooks.FRAMEWORK):
            site = (model, id(code), frame.f_lineno)
        name = code.co_name
        if name in _GENERATION_FUNCTIONS:
            named = named or GENERATION
        elif name in _TRAINING_FUNCTIONS or name in _EVALUATION_FUNCTIONS:
            return named, name in _TRAINING_FUNCTIONS, site or (model, 0, 0)
        elif "rollout" in name and not name.startswith("test"):
            return named or ROLLOUT, True, site or (model, 0, 0)
        frame = frame.f_back
    return named, None, site or (model, 0, 0)
