"""Tells the training pass from evaluation, generation and rollouts."""

import traceback
from types import CodeType, FrameType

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

_Site = tuple[int, int, int]  # A module, and the code and instruction that call it.


class CallKinds:
    """A call without gradients after an update belongs to that step, unless it is known to prepare the next one."""

    def __init__(self, names: ModelNames) -> None:
        self._names = names
        self._sites_within_steps: set[_Site] = set()
        self._training_sites: set[_Site] = set()
        self._training_code: set[CodeType] = set()  # The functions that have led to those.
        self._models_in_training: set[int] = set()
        self._guessed_site: _Site | None = None  # Of the last call, if it had gradients and counted as an evaluation.

    def of(self, model: int, module: nn.Module | None, caller: FrameType | None, tracker: StepTracker) -> Call:
        """`module` is None for a compiled graph that stands for the call."""
        training = module is None or module.training
        if torch.is_grad_enabled() or _compat.is_inside_autograd_function():
            if module is not None and self._only_evaluates(model, training, caller, tracker):
                return Call(model, EVALUATION)
            return Call(model, may_train=training and module is not None)
        if not tracker.trains:
            return Call(model, NO_GRAD)
        named, leads = self._said_by_callers(caller)
        if leads is None:
            site = _site_of(model, caller)
            is_within = not tracker.updated and (tracker.is_open or not tracker.has_opened)
            may_lead = is_within or site in self._sites_within_steps
            # A teacher in eval() mode looks like an evaluation, but is frozen while its student trains.
            leads = may_lead and (module is None or training or self._names.is_frozen_helper(module))
            if leads and len(self._sites_within_steps) < _MOST_SITES:
                self._sites_within_steps.add(site)
            is_mid_step = bool(tracker.training_calls) and not tracker.updated
            return Call(model, named or (NO_GRAD if leads or is_mid_step else EVALUATION), leads)
        return Call(model, named or (NO_GRAD if leads else EVALUATION), leads)

    def _only_evaluates(self, model: int, training: bool, caller: FrameType | None, tracker: StepTracker) -> bool:
        """A validation may lack `no_grad`, and a training loop may lack `train()`. They call from different lines."""
        guessed, self._guessed_site = self._guessed_site, None
        if guessed and tracker.stepped and not tracker.training_calls:  # An update has followed it after all.
            self._training_sites.add(guessed)
        if (site := _site_of(model, caller)) in self._training_sites or len(self._training_sites) >= _MOST_SITES:
            return False
        if not training and tracker.updated and tracker.stepped and model in self._models_in_training:
            self._guessed_site = site
            return True
        self._training_sites.add(site)
        self._training_code.update(frame.f_code for frame, _ in traceback.walk_stack(caller))
        if training:
            self._models_in_training.add(model)
        return False

    def _said_by_callers(self, frame: FrameType | None) -> tuple[str, bool | None]:
        """The name of the pass or "", and whether it leads to an update if that is known."""
        named = ""
        while frame is not None:
            name = frame.f_code.co_name
            if name in _GENERATION_FUNCTIONS:
                named = named or GENERATION
            elif name in _TRAINING_FUNCTIONS or name in _EVALUATION_FUNCTIONS:
                return named, name in _TRAINING_FUNCTIONS
            elif "rollout" in name and not name.startswith("test") and frame.f_code not in self._training_code:
                return named or ROLLOUT, True
            frame = frame.f_back
        return named, None


def _site_of(model: int, frame: FrameType | None) -> _Site:
    while frame is not None and frame.f_code.co_filename.startswith(_hooks.FRAMEWORK):
        frame = frame.f_back
    return (model, 0, 0) if frame is None else (model, id(frame.f_code), frame.f_lasti)
