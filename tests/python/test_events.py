"""Summaries and checkpoints as events, and a MindSpore dump configuration as the capture policy."""

import json

import numpy as np
import pytest

import steptape

WEIGHT = np.arange(6, dtype=np.float32).reshape(2, 3)
IMAGE = np.zeros((2, 3, 4, 5), np.uint8)


@pytest.fixture
def trace(path):
    with steptape.Recorder(path, strict=True) as rec:
        for step in range(2):
            with rec.step():
                rec.log("loss[:Scalar]", np.float16([step]))
                rec.log("w[:Histogram]", WEIGHT + step)
                rec.checkpoint(f"a-{step}.ckpt", {"w": WEIGHT.ravel(), "w_temp": WEIGHT, "_temp": np.int8(1)})
                rec.log("loss", np.int32([7]), kind="tensor")
                rec.log("seen", IMAGE, kind="image")
                rec.log("w[:3]", 2.5)
                rec.checkpoint("b.ckpt", {"w": -WEIGHT})
                rec.parameter("w", WEIGHT)
            rec.log("late", 1)
    return steptape.open(path)


def test_callbacks_get_everything_in_recorded_order(trace):
    seen = []
    report = trace.replay_events(on_summary=seen.append, on_checkpoint=seen.append, steps=1)
    assert (report.summaries, report.checkpoints, report.not_recorded) == (6, 2, [])
    assert [getattr(event, "path", None) or event.tagged_name for event in seen] == [
        *["loss[:Scalar]", "w[:Histogram]", "a-1.ckpt", "loss[:Tensor]", "seen[:Image]", "w[:3][:Scalar]"],
        *["b.ckpt", "late[:Scalar]"],
    ]
    assert {event.step for event in seen} == {1}
    loss, histogram, first, tensor, image, _, second, _ = seen
    np.testing.assert_array_equal(loss.values, np.float64([1]), strict=True)
    np.testing.assert_array_equal(histogram.values, WEIGHT + 1, strict=True)
    np.testing.assert_array_equal(tensor.values, np.int32([7]), strict=True)
    np.testing.assert_array_equal(image.values, IMAGE, strict=True)
    assert list(first.tensors) == ["_temp", "w"]
    np.testing.assert_array_equal(first.tensors["w"], WEIGHT, strict=True)  # In the shape that the graph has.
    np.testing.assert_array_equal(second.tensors["w"], -WEIGHT, strict=True)


def test_a_checkpoints_tensors_are_no_part_of_the_step(trace):
    assert trace.names == ["late", "loss", "seen", "w", "w[:3]"]
    assert next((e.kind, e.name, e.count) for e in trace.events() if e.kind == "checkpoint") == (
        "checkpoint",
        "a-0.ckpt",
        2,
    )


@pytest.mark.parametrize("failure", [lambda: False, lambda: 1 / 0], ids=["returns False", "raises"])
def test_a_failing_callback_stops_the_replay(trace, failure):
    seen = []
    with pytest.raises(steptape.CallbackFailed, match=r"the checkpoint 'a-0\.ckpt' of step 0"):
        trace.replay_events(on_summary=seen.append, on_checkpoint=lambda _: failure())
    assert len(seen) == 2


def test_a_checkpoint_without_tensors_has_the_steps_own(path):
    with steptape.Recorder(path, keep="*", keep_steps=0) as rec:
        for _ in range(2):
            with rec.step():
                rec.checkpoint("a.ckpt")
                rec.parameter("w", WEIGHT)
                rec.state("w_temp", WEIGHT)
    seen = []
    report = steptape.open(path).replay_events(on_checkpoint=seen.append)
    assert [(each.step, list(each.tensors)) for each in seen] == [(0, ["w"])]
    (lacking,) = report.not_recorded
    assert lacking.startswith("the checkpoint 'a.ckpt' of step 1: w in step 1 is not recorded")


def test_it_has_those_that_are_kept(path):
    with steptape.Recorder(path, keep="parameters") as rec, rec.step():
        rec.checkpoint("a.ckpt")
        rec.parameter("w", WEIGHT)
        rec.state("m", WEIGHT)
    seen = []
    (lacking,) = steptape.open(path).replay_events(on_checkpoint=seen.append).not_recorded
    assert list(seen[0].tensors) == ["w"]
    assert lacking.endswith("lacks 1 tensor whose values were not kept, such as m")


@pytest.mark.parametrize("name", ["x[:Scalar]", "x[:Image]"])
def test_a_value_that_does_not_fit_its_tag_is_a_fault_and_is_kept(path, capfd, name):
    with steptape.Recorder(path) as rec, rec.step():
        rec.log(name, np.ones((2, 2, 2)))
    assert (rec.stats.faults, "is recorded as a plain tensor" in capfd.readouterr().err) == (1, True)
    assert steptape.open(path).tensor("x", 0).values().shape == (2, 2, 2)


OPS = [
    "Default/net/Conv2D-op1",
    "Default/conv-Cell/ReLU-op2",
    "Gradients/Default/Conv2DBackprop-op3",
    "Default/Add-op4",
]


def configuration(tmp_path, encoding="utf-8", **settings):
    file = tmp_path / "dump.json"
    defaults = {"dump_mode": 0, "iteration": "all", "input_output": 0, "kernels": [], "support_device": [0, 1]}
    file.write_text(json.dumps({"common_dump_settings": defaults | settings}, indent=1), encoding, newline="\r\n")
    return file


@pytest.mark.parametrize(
    ("settings", "steps", "ops"),
    [
        ({}, [0, 1, 2, 3], [0, 1, 2, 3]),
        ({"iteration": "0|2-3", "kernels": ["Add"], "encoding": "utf-8"}, [0, 2, 3], [0, 1, 2, 3]),
        ({"dump_mode": 1, "kernels": ["CONV"], "encoding": "utf-8-sig"}, [0, 1, 2, 3], [0, 2]),
        ({"dump_mode": 1, "kernels": ["Default/ Add-op4", "ReLU-op2"]}, [0, 1, 2, 3], [3]),
        ({"dump_mode": 1, "kernels": ["name-regex(Default/.*-op[1-3])"]}, [0, 1, 2, 3], [0, 1]),
        ({"saved_data": "statistic"}, [], []),
        ({"support_device": [0]}, [], []),
    ],
)
def test_a_dump_configuration_picks_the_values(tmp_path, path, monkeypatch, settings, steps, ops):
    monkeypatch.setenv("DEVICE_ID", "1")
    with steptape.Recorder(path, dump_config=configuration(tmp_path, **settings)) as rec:
        for _ in range(4):
            with rec.step():
                for name in OPS:
                    rec.op(name, outputs=WEIGHT)
    trace = steptape.open(path)
    kept = [(step, op) for step in range(4) for op, name in enumerate(OPS) if trace.tensor(name, step).has_values]
    assert kept == [(step, op) for step in steps for op in ops]


def test_its_overflow_mode_is_a_trigger(tmp_path, path):
    with steptape.Recorder(path, dump_config=configuration(tmp_path, op_debug_mode=3)) as rec, rec.step():
        rec.overflow(stream=0, task=1)
        for task, name in enumerate(OPS):
            rec.op(name, outputs=WEIGHT, stream=0, task=task)
    assert [(trigger.reason, trigger.tensor) for trigger in steptape.open(path).triggers] == [("overflow", OPS[1])]


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"iteration": "3-x"}, {}, "iteration"),
        ({"iteration": 3}, {}, "iteration must be text"),
        ({"dump_mode": 2}, {}, "dump_mode is 2"),
        ({"dump_mode": 1, "kernels": ["name-regex(*)"]}, {}, "is not a regular expression"),
        ({}, {"keep": "*"}, "takes the place of keep"),
    ],
)
def test_a_wrong_configuration_fails_at_the_start(tmp_path, path, settings, options, cause):
    with pytest.raises(ValueError, match=f"dump_config.*{cause}"):
        steptape.Recorder(path, dump_config=configuration(tmp_path, **settings), **options)
