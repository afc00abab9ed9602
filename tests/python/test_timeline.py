import dataclasses
from pathlib import Path

import numpy as np
import pytest

import steptape

ADD, WEIGHT = "net.layer1/add", "net.layer1.weight"


@pytest.fixture(scope="module")
def trace(steptape_synth):
    return steptape_synth(f"steps 8\nnan(spread=1) on {ADD} at 2|5\nfreeze on {WEIGHT} at 4")


def where(stop):
    return stop.reason, stop.step, stop.op and stop.op.tensor


def test_moves(trace):
    timeline = trace.timeline()
    assert (timeline.step, timeline.op) == ("initial", None)
    assert where(timeline.next_op(2)) == ("arrived", 0, "net.layer0/matmul")
    assert where(timeline.next_step(3)) == ("arrived", 2, None)
    assert where(timeline.next_step(reverse=True)) == ("arrived", 1, None)
    assert where(timeline.next_op(reverse=True)) == ("arrived", 1, "net.layer0/matmul-grad")
    assert [timeline.goto(place).step for place in ("end", "start")] == [7, "initial"]
    assert where(timeline.resume()) == ("end", 7, None)
    assert where(timeline.resume(reverse=True)) == ("start", "initial", None)


def test_both_directions_stop_at_the_hits_of_check(trace):
    rules = ["nan", "tensor_not_changed(rtol=1e-9) on parameters"]
    timeline = trace.timeline()
    for rule in rules:
        timeline.watch(rule)

    def hits_on_the_way(reverse):
        return [hit for stop in iter(lambda: timeline.resume(reverse=reverse).hits, []) for hit in stop]

    expected = trace.check(rules).hits
    assert {hit.step for hit in expected} == {2, 4, 5}
    assert hits_on_the_way(reverse=False) == expected
    assert hits_on_the_way(reverse=True) == expected[::-1]
    assert timeline.goto(expected[2]).hits == expected[2:3]
    assert timeline.hits == expected[:3]


def test_breakpoints(trace):
    timeline = trace.timeline()
    on_op, on_step = timeline.break_at_op("ReduceMean"), timeline.break_at_step([1, 6])
    assert timeline.resume().breakpoints == [on_op]
    timeline.disable(on_op)
    assert where(timeline.resume()) == ("breakpoint", 1, None)
    timeline.delete(on_step)
    assert [(each.text, each.enabled) for each in timeline.breakpoints] == [("ReduceMean", False)]
    timeline.enable(on_op)
    assert where(timeline.resume(reverse=True)) == ("breakpoint", 1, "net/loss")


def test_what_is_visible_inside_a_step(trace):
    timeline = trace.timeline()
    timeline.goto(3, "net.layer1/matmul")
    np.testing.assert_array_equal(timeline.tensor().values(), trace.tensor("net.layer1/matmul", 3).values())
    assert timeline.previous().place.step == 2
    assert (timeline.tensor(WEIGHT).place.step, timeline.previous(WEIGHT).place.step) == (2, 1)
    assert [(each.name, each.tensor.place.step) for each in timeline.inputs()] == [("net.layer0/relu", 3), (WEIGHT, 2)]
    assert [(each.name, each.tensor) for each in timeline.users()] == [(ADD, None)]
    with pytest.raises(steptape.Error, match="has not run yet"):
        timeline.tensor(ADD)


def test_a_hit_in_the_initial_state_stops_the_first_move(steptape_synth):
    timeline = steptape_synth(f"zero on {WEIGHT} at initial").timeline()
    timeline.watch("tensor_initialization(zero_percentage_ge=100)")
    assert [(hit.step, hit.tensor) for hit in timeline.resume().hits] == [("initial", WEIGHT)]
    assert timeline.resume().reason == "end"


def test_no_hits_is_not_the_same_as_clean(steptape_synth):
    timeline = steptape_synth("keep none").timeline()
    timeline.watch(f"tensor_range(range_start_inclusive=0.3, range_end_inclusive=9, range_percentage_gt=30) on {ADD}")
    timeline.goto(1)
    assert timeline.hits == []
    assert [f"{ADD} in step 1" in sentence for sentence in timeline.not_recorded] == [True]


def test_why(trace):
    timeline = trace.timeline()
    timeline.goto(5, "net/loss")
    assert (timeline.why().origin.step, timeline.why().origin.tensor) == (5, ADD)


def test_a_refused_command_leaves_it_where_it_was(trace):
    timeline = trace.timeline()
    timeline.goto(1, ADD)
    for mistake in (
        lambda: timeline.goto(99),
        lambda: timeline.goto(2, "absent"),
        lambda: timeline.goto(2, call=1),
        lambda: timeline.goto(dataclasses.replace(timeline.op, step=2, rank=1)),
        lambda: timeline.next_op(-1),
        lambda: timeline.watch("nan on absent"),
        lambda: timeline.delete(1),
    ):
        with pytest.raises(steptape.Error):
            mistake()
    assert (timeline.step, timeline.op.tensor, timeline.breakpoints) == (1, ADD, [])


def test_a_step_that_the_trace_lacks_is_not_recorded(trace: steptape.Trace) -> None:
    for command in (trace.timeline().goto, trace.timeline().break_at_step):
        with pytest.raises(steptape.NotRecorded, match="0-7"):
            command(99)


@pytest.mark.parametrize("step", [0, 1])
def test_a_place_of_a_replaced_attempt_is_refused(path: Path, step: int) -> None:
    for steps in (2, 1):
        with steptape.Recorder(path) as rec:
            for _ in range(steps):
                with rec.step():
                    rec.op("x", outputs=np.ones(1))
    first = steptape.open(path, attempt=0)
    place = first.tensor("x", step).place
    assert first.timeline().goto(place).op == place
    with pytest.raises(steptape.InvalidArgument, match="in attempt 0"):
        steptape.open(path).timeline().goto(place)


def test_it_keeps_its_trace_open(trace):
    timeline = steptape.open(trace.path).timeline()
    assert timeline.resume().step == 7
