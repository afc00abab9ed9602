"""The bits of `error_code`, as MindSpore's engine sets them: 1 for NaN, 2 for Inf, 4 for no previous value."""

import numpy as np
import pytest

import steptape

RULES = [
    "tensor_change_too_large(abs_mean_update_ratio_gt=0.1)",
    "tensor_change_too_small(abs_mean_update_ratio_lt=0.1)",
    "tensor_not_changed",
]


def record(path, *values, **options):
    with steptape.Recorder(path, **options) as recorder:
        for value in values:
            with recorder.step():
                recorder.parameter("w", np.float32(value))
    return steptape.open(path)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("value", "code"), [([np.nan, np.inf], 7), ([np.nan, 1], 5), ([-np.inf, 1], 6)])
def test_a_first_step_without_an_initial_state(path, rule, value, code):
    hits = record(path, value, value).check(rule).hits
    assert [(hit.step, hit.error_code) for hit in hits] == [(0, code), (1, code - 4)]


def test_a_step_after_one_that_was_not_recorded(path):
    report = record(path, [1, 1], [1, 1], [np.nan, np.inf], every=2).check(RULES[0])
    assert [(hit.step, hit.error_code) for hit in report.hits] == [(2, 7)]
    assert [missing.step for missing in report.not_recorded if missing.tensor == "w"] == [0]
