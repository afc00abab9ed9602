"""Holds traces of real MXNet runs to MXNet's own values. programs/mxnet_runs.py makes both."""

import json
import re

import numpy as np
import pytest

import steptape
from support.commands import ROOT
from support.frameworks import PROGRAMS, run_in
from support.reports import assert_clean


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mxnet")
    run_in("mxnet", PROGRAMS / "mxnet_runs.py", cwd=folder, variables={"OMP_NUM_THREADS": "1"})
    return folder


@pytest.fixture(scope="module")
def facts(runs):
    return json.loads((runs / "facts.json").read_text())


def bits(array):
    return array.dtype, array.shape, array.tobytes()


def own_values(runs, name):
    return {key: bits(array) for key, array in np.load(runs / f"{name}.npz").items()}


def ops_of(trace, step):
    return {op.name: op for op in reversed(trace.step(step).ops)}


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize(
    ("name", "steps"),
    [("executor", 6), ("inference", 5), ("fused", 1), ("module", 4), ("plain", 4), ("hybrid", 4), ("static", 4)],
)
def test_the_trace_has_the_values_of_mxnet(runs, facts, name, steps):
    trace, expected = steptape.open(runs / name), own_values(runs, name)
    assert trace.steps == list(range(steps))
    assert expected
    for key, value in expected.items():
        step, tensor = key.split("/", 1)
        assert bits(trace.tensor(tensor, step if step == "initial" else int(step)).values()) == value, key
    assert facts[f"{name}.faults"] == 0
    assert trace.attempts[0].environment["mxnet"] == "1.9.1"


@pytest.mark.parametrize("name", ["executor", "module", "plain", "hybrid", "static"])
def test_training_has_the_same_bits_without_it(runs, name):
    assert own_values(runs, name) == own_values(runs, f"{name}-bare")


@pytest.mark.parametrize("name", ["executor", "inference", "fused", "module", "plain", "hybrid"])
def test_every_tensor_is_read_and_every_edge_leads_to_one(runs, name):
    trace = steptape.open(runs / name)
    thinned = ["The later calls of each 'evaluation' pass were checked for NaN and Inf only."]
    assert_clean(trace.check("nan"), notes=thinned if name == "module" else [])
    for step in trace.steps:
        assert all(tensor.has_summary for tensor in trace.tensors(step))
        for op in trace.step(step).ops:
            assert all(trace.tensor(source, step).has_summary for source in op.inputs)


def test_reshapes_keep_the_program(runs):
    trace = steptape.open(runs / "executor")
    assert [trace.tensor("conv", step).shape[0] for step in trace.steps] == [8, 8, 3, 3, 12, 12]
    assert all(trace.step(step).ops == trace.step(0).ops for step in trace.steps)


def test_weights_that_reshapes_share_are_stored_once(runs):
    weight = steptape.open(runs / "inference").tensor("fc_weight", 4).values()
    assert weight.nbytes / 2 < size_of(runs / "inference") < weight.nbytes * 1.2


def test_the_graph_of_an_executor(runs):
    trace = steptape.open(runs / "executor")
    ops = ops_of(trace, 0)
    forward = [op.name for op in trace.step(0).ops if op.phase == "forward"]
    assert forward[:6] == ["data", "softmax_label", "conv", "bn", "act", "_plus0"]
    assert (ops["conv"].op_type, ops["conv"].arguments) == ("Convolution", "kernel=(3, 3), num_filter=16")
    assert ops["conv"].inputs == ("data", "conv_weight", "conv_bias")
    assert ops["_mul0"].inputs == ("halves", "halves:1")
    assert ops["_plus1"].inputs == ("tanh",)  # MXNet has merged tanh_again with it.
    assert (ops["fc_backward"].phase, ops["fc_backward"].forward) == ("backward", "fc")
    assert ops["fc_backward"].inputs == ("softmax_backward", "_plus1", "fc_weight")
    assert ops["fc_weight.grad"].inputs == ("fc_backward:1",)
    assert ops["tied_weight.grad"].inputs == ("sum_grad",)
    assert [trace.tensor(name, 0).kind for name in ("data", "bn_gamma", "bn_moving_var", "bn_gamma.opt.0")] == [
        "input",
        "parameter",
        "state",
        "state",
    ]


def test_backward_ops_hold_the_gradients(runs):
    trace, expected = steptape.open(runs / "executor"), own_values(runs, "executor")
    for step in trace.steps:
        for op, parameter in [("conv_backward:1", "conv_weight"), ("bn_backward:2", "bn_beta")]:
            assert bits(trace.tensor(op, step).values()) == expected[f"{step}/{parameter}.grad"]


def test_a_fused_graph_is_recorded_as_it_ran(runs):
    assert "_sg_mkldnn_fully_connected" in {op.op_type for op in steptape.open(runs / "fused").step(0).ops}


def test_why_finds_a_bad_batch(runs):
    found = steptape.open(runs / "executor-nan").why("fc_weight", 5)
    assert (found.origin.step, found.origin.tensor, found.outside) == (3, "data", "input")
    assert not any(link.inferred for link in found.chain)


def test_why_finds_a_backward_op(runs):
    trace = steptape.open(runs / "root")
    found = trace.why("w.grad")
    assert (found.origin.tensor, found.forward.tensor) == ("root_backward", "root")
    assert "_head_grad_0" in ops_of(trace, 0)["_head_grad_0_id"].inputs


def test_why_crosses_code_between_blocks(runs):
    found = steptape.open(runs / "plain-inf").why("loss", 2)
    assert [link.tensor for link in found.chain if link.kind == "output"][-1] == "norm"


def test_diff(runs):
    assert steptape.diff(runs / "executor", runs / "executor-again").equal
    assert steptape.diff(runs / "hybrid", runs / "hybrid-again").equal
    faster = steptape.diff(runs / "executor", runs / "executor-faster")
    assert (faster.first.step, faster.first.tensor, faster.cause) == (0, "optimizer", "program")
    poisoned = steptape.diff(runs / "executor", runs / "executor-nan")
    assert (poisoned.first.step, poisoned.first.tensor, poisoned.cause) == (3, "data", "input")


def test_plain_blocks(runs):
    trace = steptape.open(runs / "plain")
    ops = ops_of(trace, 2)
    forward = [op.name for op in trace.step(2).ops if op.kind in ("input", "output")]
    assert forward == ["input.0", "conv", "norm", "drop", "head", "Net", "input.1", "loss", "optimizer"]
    assert ops["conv"].inputs == ("input.0", "conv.weight", "conv.bias")
    assert ops["drop"].inputs == ("input.0", "conv", "norm")  # A guess, since a sum came between.
    assert ops["loss"].inputs == ("Net", "input.1")
    assert re.search(r"mxnet_runs.py:\d+$", ops["conv"].source)
    assert trace.tensor("norm.running_var", 2).kind == "state"
    assert [event.step for event in trace.events() if event.name == "mean_loss"] == [0, 1, 2, 3]


def test_hybridized_blocks(runs):
    trace, plain = steptape.open(runs / "hybrid"), steptape.open(runs / "plain")
    ops = ops_of(trace, 0)
    assert ops["Net/conv0_fwd"].inputs == ("input.0", "conv.weight", "conv.bias")
    assert ops["Net/_plus0"].inputs == ("Net/conv0_fwd", "Net/relu0")
    assert ops["Net"].inputs == ("Net/dense0_fwd",)
    for op, block in [("conv0_fwd", "conv"), ("batchnorm0_fwd", "norm")]:
        assert bits(trace.tensor(f"Net/{op}", 0).values()) == bits(plain.tensor(block, 0).values())


@pytest.mark.parametrize(("name", "output", "calls"), [("plain", "Net", 1), ("module", "softmax", 4)])
def test_an_evaluation_joins_the_step_before(runs, name, output, calls):
    graphs = [op.graph for op in steptape.open(runs / name).step(1).ops if op.name == output]
    assert graphs == ["", *["evaluation"] * calls]


def test_the_later_calls_of_an_evaluation_are_counted(runs):
    trace = steptape.open(runs / "module")  # Each epoch has 2 steps, and then evaluates 8 batches.
    assert [trace.step(step).thinned for step in trace.steps] == [{}, {"evaluation": 4}] * 2


def test_what_mxnet_does_not_report_is_not_recorded(runs, facts):
    assert facts["monitored"] == 4  # The user's monitor goes on working, also after a reshape.
    for name, op in [("executor-monitored", "conv"), ("static", "Net/relu0")]:
        with pytest.raises(steptape.NotRecorded, match="MXNet did not report it"):
            steptape.open(runs / name).tensor(op, 3).values()


def test_gaps_show_as_gaps(runs, facts):
    trace = steptape.open(runs / "gaps")
    assert trace.steps == [0, 2, 3]
    assert steptape.open(runs / "gaps-second").steps == [0, 1, 2, 3]
    sparse, thread = trace.check("nan", steps=3).not_recorded
    assert (sparse.tensor, sparse.reason) == ("weight.grad", "it was skipped: it is sparse")
    assert "second thread" in thread.reason
    assert facts["gaps.faults"] == 1


def test_sampling(runs):
    assert steptape.open(runs / "executor-sampled").steps == [0, 2, 4]
    assert own_values(runs, "executor-sampled") == own_values(runs, "executor-bare")


def test_a_trigger_stops_the_run_before_the_update(runs, facts):
    assert facts["stopped"].startswith("Triggered: trigger 'nan' fired in step 3")
    assert steptape.open(runs / "executor-stopped").tensor("fc_weight", 3).summary.nan == 0


def test_a_fault_leaves_training_alone_unless_strict(runs, facts):
    assert facts["executor-faulty.faults"] > 0
    assert own_values(runs, "executor-faulty") == own_values(runs, "executor-bare")
    assert re.fullmatch("RecordingError: .*a bug.*", facts["strict"])


def test_the_errors_of_the_run_reach_it(facts):
    assert facts["interrupted"].startswith("KeyboardInterrupt")
    assert facts["failing.raised"].startswith("MXNetError")
    assert facts["failing.faults"] == 0


def test_closing_removes_the_hooks(facts):
    assert facts["restored"]
    for name in ("plain", "hybrid", "static"):
        assert facts[f"{name}.hooks"] == 0
        assert facts[f"{name}.after"] == facts[f"{name}-bare.after"]


def test_wrong_arguments_raise_at_once(runs, facts):
    assert [error.split(",")[0] for error in facts["refused"]] == [
        "InvalidArgument: the model is a Symbol",
        "InvalidArgument: inputs has 'date'",
        "InvalidArgument: the optimizer is a SGD",
    ]
    assert not (runs / "refused").exists()


def test_the_manual(tmp_path):
    (example,) = re.findall("```python\n(.*?)```", (ROOT / "docs/mxnet.md").read_text(), re.DOTALL)
    assert example.endswith("# " + run_in("mxnet", "-c", example, cwd=tmp_path).stdout)
