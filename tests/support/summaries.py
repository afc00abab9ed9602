"""Holds what a device has recorded to what the CPU has."""

import dataclasses
import math

_EXACT = ("count", "nan", "positive_inf", "negative_inf", "zero", "negative", "min", "max", "fingerprint")


def assert_agree(device, host):
    """Each side has the error that the format allows."""
    ours, theirs = dataclasses.asdict(device), dataclasses.asdict(host)
    scale = 0 if math.isnan(host.abs_mean) else host.abs_mean
    tolerances = dict.fromkeys(_EXACT, 0) | {"mean": 2e-6 * scale, "abs_mean": 2e-6 * scale, "std": 2e-5 * host.std}
    for key, tolerance in tolerances.items():
        a, b = ours[key], theirs[key]
        assert a == b or abs(a - b) <= tolerance or (math.isnan(a) and math.isnan(b)), f"{key}: {device} and {host}"


def assert_same_events(device, host):
    """The norm of the gradients comes from their summaries, and agrees as well as those do."""
    for ours, theirs in zip(device.events(), host.events(), strict=True):
        if theirs.name == "grad_norm" and math.isclose(ours.value, theirs.value, rel_tol=2e-5):
            ours = dataclasses.replace(ours, value=theirs.value)
        assert repr(ours) == repr(theirs)


def assert_same_traces(device, host):
    assert device.steps == host.steps
    assert_same_events(device, host)
    for step in ["initial", *host.steps]:
        for ours, theirs in zip(device.step(step).ops, host.step(step).ops, strict=True):
            assert (ours.name, ours.op_type, ours.phase, ours.inputs) == (
                theirs.name,
                theirs.op_type,
                theirs.phase,
                theirs.inputs,
            )
        for ours, theirs in zip(device.tensors(step), host.tensors(step), strict=True):
            assert (ours.place, ours.shape, ours.has_values) == (theirs.place, theirs.shape, theirs.has_values)
            assert (ours.has_summary, ours.change is None) == (theirs.has_summary, theirs.change is None), ours
            if theirs.name == "grad_norm":
                continue
            if theirs.has_summary:
                assert_agree(ours.summary, theirs.summary)
            if theirs.change:
                assert math.isclose(ours.change.abs_mean, theirs.change.abs_mean, rel_tol=2e-6), ours
            if theirs.has_values:
                assert ours.values().tobytes() == theirs.values().tobytes(), ours
