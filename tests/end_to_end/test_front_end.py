"""Synthetic traces and faults, as the real MindInsight server sees them through the pytest fixtures."""

import numpy as np
import pytest

from steptape.replayer import ReplayFailed
from support.commands import wait_for
from support.mindinsight import Session, free_port, unfolded

pytestmark = pytest.mark.slow

RELU = "Default/net/layer1/relu"
LIMITS = {"range_start_inclusive": -2, "range_end_inclusive": 2, "range_percentage_lt": 100}
WEIGHT = ("net.layer1.weight", "Default/net/layer1/net.layer1.weight")
GRADIENT = ("net.layer1.weight.grad", "Gradients/Default/net/layer1/net.layer1.weight.grad")
OP, ACTIVATION = ("net.layer1/add", "Default/net/layer1/add"), ("net.layer1/relu", RELU)

# By the server's name for it: its parameters, the event that is to meet it, and where that is planted.
CONDITIONS = {
    "operator_overflow": ({}, "overflow", OP),
    "tensor_overflow": ({}, "nan", OP),
    "weight_overflow": ({}, "inf", WEIGHT),
    "gradient_exploding": ({}, "inf", GRADIENT),
    "weight_initialization": ({"zero_percentage_ge": 100}, "zero", WEIGHT),
    "tensor_too_large": ({"max_gt": 10}, "explode", OP),
    "weight_too_large": ({"abs_mean_gt": 10}, "explode", WEIGHT),
    "gradient_too_large": ({"abs_mean_gt": 0.1}, "explode(scale=1000)", GRADIENT),
    "tensor_too_small": ({"abs_mean_lt": 1e-4}, "vanish", OP),
    "weight_too_small": ({"abs_mean_lt": 1e-2}, "vanish", WEIGHT),
    "gradient_vanishing": ({"abs_mean_lt": 1e-9}, "vanish", GRADIENT),
    "tensor_all_zero": ({"zero_percentage_ge": 100}, "zero", ACTIVATION),
    "weight_change_too_large": ({"abs_mean_update_ratio_gt": 0.1}, "update", WEIGHT),
    "weight_change_too_small": ({"abs_mean_update_ratio_lt": 1e-4}, "update(ratio=1e-5)", WEIGHT),
    "weight_not_changed": ({"rtol": 1e-5}, "freeze", WEIGHT),
    "tensor_range": (LIMITS, "shift", OP),
    "activation_range": (LIMITS, "shift(by=5)", ACTIVATION),
}


@pytest.fixture(scope="module")
def trace(steptape_synth):
    return steptape_synth("steps 6")


@pytest.fixture
def start(server, steptape_replay):
    def started(trace, **options):
        replayer = steptape_replay(trace, server.address, **options)
        session = Session(server)
        session.settle()
        return replayer, session

    return started


def test_these_are_all_the_conditions_on_offer(start, trace):
    _, session = start(trace, backend="Ascend")
    offered = [each["id"] for group in session.get("condition-collections") for each in group["conditions"]]
    assert sorted(offered) == sorted(CONDITIONS)
    assert len(offered) == 17


@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_condition_fires_where_it_is_planted_and_nowhere_else(start, steptape_synth, condition):
    params, event, (tensor, node) = CONDITIONS[condition]
    when = "initial" if condition == "weight_initialization" else 3
    _, session = start(steptape_synth(f"steps 6\ngraph streams=2\n{event} on {tensor} at {when}"), backend="Ascend")
    session.watch(condition, **params)
    hits = {"initial": session.recheck()}
    for step in range(6):
        assert session.run_steps() == (step + 1, "")
        hits[step] = session.hits()
    assert [(step, name, code) for step in hits for (_, name, _), (code, _) in hits[step].items()] == [(when, node, 0)]


def test_every_dtype_in_several_graphs(start, steptape_synth):
    trace = steptape_synth("steps 1\ngraph a nodes=56 dtype=all shape=6\ngraph b dtype=float64 shape=scalar")
    _, session = start(trace)
    session.run_steps()
    tensors = [op for op in trace.tensors(0, "outputs:a.*") if op.place.phase == "forward"]
    assert len({tensor.dtype for tensor in tensors}) == 17
    for tensor in tensors:
        values = tensor.values()
        expected = np.stack([values.real, values.imag], -1) if "complex" in tensor.dtype else values.astype(np.float64)
        node = "Default/" + tensor.name.replace(".", "/")
        np.testing.assert_array_equal(session.values(node, graph="kernel_graph_0"), expected)
    assert session.values("Default/b/loss", graph="kernel_graph_1") == trace.tensor("b/loss", 0).values()


@pytest.mark.parametrize("show_the_file", [False, True])
def test_a_graph_from_a_mindspore_file(start, steptape_synth, outside_data, show_the_file):
    file = outside_data / "mindinsight/lenet.pb"
    trace = steptape_synth(
        f"steps 3\ngraph lenet file={file}\nkeep parameters\nfreeze on fc2.bias at 1\nnan on */ReLU-op12 at 2"
    )
    _, session = start(trace, backend="Ascend", graph=file if show_the_file else None)
    session.watch("weight_not_changed", rtol=1e-5)
    assert session.run_steps(-1) == (2, "")
    assert {node.rsplit("/", 1)[1] for _, node, _ in session.hits()} == {"fc2.bias"}
    session.watch("tensor_overflow")
    assert session.run_steps(-1) == (3, "")
    assert [unfolded(node) for _, node, _ in session.hits()] == [name for name in trace.names if "/ReLU-op12" in name]


def test_training_that_ends_early(start, trace):
    replayer, session = start(trace, fault="end at 2")
    session.post("control", mode="continue", level="step", steps=-1)
    result = replayer.wait()
    assert (result.ended_by, result.last_step) == ("fault", 1)
    assert session.metadata()["state"] == "pending"


def test_a_disconnect_leaves_the_server_running_until_the_replayer_is_back(start, trace):
    replayer, session = start(trace, fault="disconnect(seconds=2) on net.layer1/relu at 2")
    session.post("control", mode="continue", level="step", steps=-1)
    wait_for(lambda: "on purpose" in replayer.messages, "the disconnect")
    assert replayer.where() == (2, "net.layer1/relu")
    assert session.settle() == (3, RELU)
    np.testing.assert_array_equal(session.values(RELU), trace.tensor("net.layer1/relu", 2).values())
    assert session.run_steps(2) == (4, "")


def test_lost_heartbeats_make_the_server_drop_the_session(start, trace):
    replayer, session = start(trace, fault="lost_heartbeats at 1")
    assert session.run_steps(2) == (2, "")
    wait_for(lambda: session.metadata()["state"] == "pending", "the watchdog")
    assert replayer.where() == (1, None)  # The server does not tell it.


def test_a_version_mismatch(server, steptape_replay, trace):
    replayer = steptape_replay(trace, server.address, fault="version_mismatch")
    session = Session(server)
    assert session.metadata()["state"] == "mismatch"
    session.post("control", mode="terminate")
    assert replayer.wait().ended_by == "debugger"


def test_a_missing_and_an_oversized_tensor(start, trace):
    _, session = start(trace, fault=["missing_tensor on net.layer0/add", "oversized_tensor on net.layer1/relu at 0"])
    session.run_steps()

    def entry(node):
        return session.post("tensor-history", name=node)["tensor_history"][0]

    assert session.history(RELU)[0]["shape"] == [2**29]
    assert entry(RELU)["tensor_status"] == "oversize"
    assert wait_for(lambda: entry("Default/net/layer0/add").get("tensor_status"), "an answer") == "empty"
    session.run_steps()
    np.testing.assert_array_equal(session.values(RELU), trace.tensor("net.layer1/relu", 1).values())


def test_the_servers_side_against_a_transcript(start, trace, tmp_path):
    def converse(steps, questions, **options):
        replayer, session = start(trace, **options)
        session.run_steps(steps)
        for _ in range(questions):
            replayer.where()
        session.post("control", mode="terminate")
        return replayer.wait()

    converse(2, 0, transcript=tmp_path / "golden.txt")
    assert converse(2, 3, expect=tmp_path / "golden.txt").last_step == 1
    with pytest.raises(ReplayFailed, match=r"(?s)expected: < WaitCMD run_cmd.*actual: +< WaitCMD exit"):
        converse(1, 0, expect=tmp_path / "golden.txt")


def test_the_fixture_says_why_it_cannot_start(server, steptape_replay, trace):
    with pytest.raises(ReplayFailed, match="no debugger answers"):
        steptape_replay(trace, f"127.0.0.1:{free_port()}", timeout=1)
    with pytest.raises(ReplayFailed, match="there is no fault 'crash'"):
        steptape_replay(trace, server.address, fault="crash")
