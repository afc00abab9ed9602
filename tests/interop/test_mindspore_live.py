"""steptape.mindspore, with the real MindSpore. The expected values are those that MindSpore itself gave."""

import pickle
import re

import numpy as np
import pytest

import steptape
from support.commands import ROOT
from support.frameworks import PROGRAMS, run_in

STEPS = [0, 1, 2, 3]
CELLS = ["stem", "halves", "norm", "act", "head", "Net", "MSELoss"]
CALLBACK_RUNS = ["pynative", "graph", "graph-probed"]


class Runs:
    def __init__(self, folder):
        example = re.search(r"```python\n(.*?)```", (ROOT / "docs/mindspore.md").read_text(), re.DOTALL)[1]
        self.folder = folder
        self.stderr = run_in(
            "mindspore", PROGRAMS / "mindspore_live.py", cwd=folder, variables={"EXAMPLE": example}
        ).stderr
        self._results = pickle.loads((folder / "results.pickle").read_bytes())

    def __getitem__(self, name):
        if isinstance(result := self._results[name], Exception):
            raise result
        return result

    def plain(self, name):
        """The same mode's run without Steptape."""
        return self["graph-plain" if name.startswith(("graph", "sink")) else "pynative-plain"]

    def trace(self, name):
        self[name]
        return steptape.open(self.folder / name)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("mindspore-live"))


def bits(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def held(trace, step):
    return {tensor.name: tensor.values() for tensor in trace.tensors(step) if tensor.kind in ("parameter", "state")}


def scalars(trace, name):
    return {event.step: event.value for event in trace.events() if event.kind == "scalar" and event.name == name}


def ops_of(trace, kind, step=1):
    return [op for op in trace.step(step).ops if op.kind == kind]


def assert_same_run(actual, expected):
    assert actual["losses"] == expected["losses"]
    assert len(expected["losses"]) == len(STEPS)
    assert bits(actual["states"][STEPS[-1]]) == bits(expected["states"][STEPS[-1]])


@pytest.mark.parametrize("name", CALLBACK_RUNS)
def test_training_gives_the_same_bits(runs, name):
    assert_same_run(runs[name], runs.plain(name))


@pytest.mark.parametrize("name", [*CALLBACK_RUNS, "loop", "graph-loop"])
def test_parameters_state_and_batch_are_those_of_the_run(runs, name):
    trace = runs.trace(name)
    assert trace.steps == STEPS
    for step in ["initial", *STEPS]:
        assert bits(held(trace, step)) == bits(runs.plain(name)["states"][step])
    for step in STEPS:
        assert np.array_equal(trace.tensor("input.0", step).values(), runs["x"][step])
        assert np.array_equal(trace.tensor("input.1", step).values(), runs["y"][step])
    kinds = [trace.tensor(each, 0).kind for each in ("stem.weight", "norm.moving_mean", "moments.stem.weight")]
    assert kinds == ["parameter", "state", "state"]
    assert [trace.tensor(each, 0).place.phase for each in ("norm.moving_mean", "moments.stem.weight")] == [
        "forward",
        "optimizer",
    ]


@pytest.mark.parametrize("name", CALLBACK_RUNS)
def test_the_loss_is_logged(runs, name):
    assert scalars(runs.trace(name), "loss") == runs.plain(name)["losses"]


@pytest.mark.parametrize("name", ["pynative", "loop", "graph-probed", "graph-loop"])
def test_cell_outputs_and_gradients(runs, name):
    trace = runs.trace(name)
    assert [op.name for op in ops_of(trace, "output")] == CELLS
    tolerance = 1e-5 if name.startswith("graph") else 0  # The reference is computed in PyNative mode.
    for step, expected in enumerate(runs["reference"]):
        assert len(expected) == 14
        for tensor, values in expected.items():
            recorded = trace.tensor(tensor, step).values()
            np.testing.assert_allclose(recorded, values, tolerance, tolerance, err_msg=tensor, strict=True)


@pytest.mark.parametrize("name", ["pynative", "loop"])
def test_edges_lead_through_the_code_between_cells(runs, name):
    ops = {op.name: op for op in ops_of(runs.trace(name), "output")}
    assert set(ops["stem"].inputs) == {"input.0", "stem.weight", "stem.bias"}
    assert set(ops["head"].inputs) == {"act", "halves:1", "head.weight", "head.bias"}
    assert set(ops["MSELoss"].inputs) == {"Net", "input.1"}
    path, line = ops["stem"].source.rsplit(":", 1)
    assert "self.stem(x * 2)" in (ROOT / path).read_text().splitlines()[int(line) - 1]
    assert ops["stem"].op_type == "Dense"


def test_cells_in_a_graph_read_as_not_recorded(runs):
    trace = runs.trace("graph")
    assert {op.name for op in ops_of(trace, "output")} == set(CELLS)
    with pytest.raises(steptape.NotRecorded, match="compiled graph"):
        trace.tensor("act", 1).values()
    report = trace.check("nan on act")
    assert (report.hit_count, [each.tensor for each in report.not_recorded]) == (0, ["act"])


def test_cells_that_a_probe_misses_read_as_not_recorded(runs):
    outputs = [each for each in runs.trace("graph-listed").tensors(1) if each.kind == "output"]
    assert {each.name for each in outputs if not each.has_summary} == {"blocks.0", "blocks.1"}
    assert {"blocks", "blocks.0.stem"} <= {each.name for each in outputs}


def test_a_graph_that_returns_its_gradients(runs):
    trace = runs.trace("graph-returned")
    expected = {name: values for name, values in runs["reference"][1].items() if name.endswith(".grad")}
    assert {op.name for op in ops_of(trace, "gradient")} == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(trace.tensor(name, 1).values(), values, 1e-5, 1e-5)
    assert scalars(trace, "loss") == runs.plain("graph")["losses"]


@pytest.mark.parametrize("name", CALLBACK_RUNS)
def test_summaries_reach_both_the_trace_and_a_collector(runs, name):
    def collected(result):
        return {(step - 1, kind, tag): values for step, kind, tag, values in result["collected"]}

    expected, replayed = collected(runs.plain(name)), []
    assert len(expected) == 4 * len(STEPS)
    assert bits(collected(runs[name])) == bits(expected)
    runs.trace(name).replay_events(on_summary=replayed.append)
    recorded = {(each.step, each.kind, each.name): each.values for each in replayed if each.name != "loss"}
    assert recorded.keys() == expected.keys()
    for key, values in expected.items():
        assert np.array_equal(recorded[key], values.reshape(values.shape or (1,))), key


@pytest.mark.parametrize("name", CALLBACK_RUNS)
def test_checkpoints_belong_to_the_step_that_saved_them(runs, name):
    replayed = []
    runs.trace(name).replay_events(on_checkpoint=replayed.append)
    found = sorted((each.step, each.path.split("-")[-2:]) for each in replayed)
    assert found == [
        (1, ["before/net", "1_2.ckpt"]),
        (2, ["after/net", "1_3.ckpt"]),
        (3, ["after/net", "1_4.ckpt"]),  # When training ended.
        (3, ["before/net", "1_4.ckpt"]),
    ]
    for each in replayed:
        assert bits(each.tensors) == bits(runs[name]["saved"][each.path])
    kept = {event.count > 0 for event in runs.trace(name).events() if event.kind == "checkpoint"}
    assert kept == {name != "graph-probed"}  # That run has no keep_checkpoints.


@pytest.mark.parametrize("name", ["pynative-fit", "graph-fit"])
def test_evaluation_makes_no_steps(runs, name):
    trace = runs.trace(name)
    assert (trace.steps, len(trace.attempts)) == (list(range(8)), 1)
    assert [op.name for op in trace.step(3).ops if op.name != "eval/mae"] == [op.name for op in trace.step(2).ops]
    metrics = scalars(trace, "eval/mae")
    assert (list(metrics), metrics[7]) == ([3, 7], runs[name]["mae"])
    assert not (runs.folder / f"{name}-eval").exists()


def test_a_sink_keeps_the_numbers_of_the_device(runs):
    trace, unsunk = runs.trace("sink"), runs.plain("sink")
    assert trace.steps == [1, 3]
    assert scalars(trace, "loss") == {step: unsunk["losses"][step] for step in (1, 3)}
    for step in ("initial", 1, 3):
        assert bits(held(trace, step)) == bits(unsunk["states"][step])
    assert trace.step(3).tags == {"sink_size": "2"}
    assert not ops_of(trace, "input")
    assert trace.tensor("stem.weight", 3).change is None  # Its value one step earlier is unknown.
    with pytest.raises(steptape.NotRecorded):
        trace.tensor("stem.weight", 2).values()


def test_a_sink_that_every_always_misses_gets_a_warning(runs):
    assert runs.trace("sink-every").steps == []
    assert runs.stderr.count("no step will be recorded. Only steps 1, 3") == 1


def test_the_cpu_does_not_sink(runs):
    assert runs.trace("sink-refused").steps == STEPS


def test_repeated_compiled_and_recomputed_cells(runs):
    assert_same_run(runs["awkward"], runs["awkward-plain"])
    trace = runs.trace("awkward")
    ops = ops_of(trace, "output")
    assert [(op.call, op.inputs) for op in ops if op.name == "act"] == [(0, ("jitted",)), (1, ("act",))]
    first, second = (trace.tensor("act", 1, call=call).values() for call in (0, 1))
    np.testing.assert_allclose(second, np.tanh(first), 1e-5)
    assert [op.phase for op in ops if op.name == "block.0"] == ["forward", "recompute"]
    assert trace.tensor("jitted", 1).has_values
    assert not trace.tensor("jitted.fc", 1).has_summary


@pytest.mark.parametrize("compiler", ["jit-ast", "jit-bytecode", "jit-trace"])
def test_a_jitted_function_is_left_alone(runs, compiler):
    recorded, plain, trace = runs[compiler], runs[f"{compiler}-plain"], runs.trace(compiler)
    assert recorded["losses"] == plain["losses"]
    assert bits(recorded["states"]) == bits(plain["states"]) == bits(held(trace, 3))
    assert not trace.tensor("SequentialCell", 1).has_summary
    assert not (runs.folder / f"{compiler}-plain").exists()  # It had enabled=False.


def test_a_resumed_run_keeps_its_numbers(runs):
    losses = runs["resumed"]["losses"]
    assert scalars(runs.trace("resumed"), "loss") == {8: losses[0], 10: losses[2]}


def test_a_callback_that_is_used_again_goes_on_counting(runs):
    assert [attempt.steps for attempt in runs.trace("continued").attempts] == [[10, 11, 12, 13], [14, 15, 16, 17]]


@pytest.mark.parametrize(("name", "interrupted"), [("on_train_step_begin", True), ("on_train_step_end", False)])
def test_an_exception_of_the_run_passes_and_is_noted(runs, name, interrupted):
    trace = runs.trace(name)
    assert runs[name]["error"] == "ZeroDivisionError"
    assert [trace.step(step).interrupted for step in (0, 1)] == [False, interrupted]
    assert [(trigger.reason, trigger.step) for trigger in trace.triggers] == [("uncaught ZeroDivisionError", 1)]


def test_a_fault_of_the_adapter_is_logged_once_and_training_goes_on(runs):
    assert_same_run(runs["fault"], runs.plain("fault"))
    assert runs.stderr.count("a cell's output is not recorded: KeyError: 'planted'") == 1
    assert scalars(runs.trace("fault"), "loss") == runs["fault"]["losses"]
    assert runs.trace("fault").check("nan").not_recorded


def test_strict_raises_a_fault(runs):
    assert (runs["fault-strict"]["error"], runs["fault-strict"]["losses"]) == ("RecordingError", {})


@pytest.mark.parametrize("name", ["poisoned", "graph-poisoned"])
def test_a_trigger_stops_the_run_before_the_update(runs, name):
    assert (runs[name]["error"], list(runs[name]["losses"])) == ("Triggered", [0, 1])
    assert [(trigger.step, trigger.tensor) for trigger in runs.trace(name).triggers] == [(2, "input.0")]


def test_a_dump_configuration_is_the_policy(runs):
    trace = runs.trace("configured")
    kept = {
        step: {each.name for each in trace.tensors(step) if each.has_values and each.kind != "logged"} for step in STEPS
    }
    stem = {"stem"} | {
        form.format(f"stem.{part}") for part in ("weight", "bias") for form in ("{}", "{}.grad", "moments.{}")
    }
    assert kept == {0: set(), 1: stem, 2: stem, 3: set()}
    assert np.array_equal(trace.tensor("stem", 1).values(), runs["reference"][1]["stem"])


@pytest.mark.parametrize("name", ["Cast", "logged"])
def test_bfloat16_keeps_its_bits(runs, name):
    tensor = runs.trace("bfloat16").tensor(name, 0)
    assert tensor.dtype == "bfloat16"
    assert np.array_equal(tensor.values().view(np.uint16), runs["bfloat16"])


def test_a_lazy_parameter_is_not_initialised_by_recording(runs):
    (untouched, weight), trace = runs["lazy"], runs.trace("lazy")
    assert untouched
    assert not trace.tensor("weight", "initial").has_summary
    assert np.array_equal(trace.tensor("weight", 0).values(), weight)


def test_wrong_options_raise_at_the_start(runs):
    option, network, config = runs["refusals"]
    assert "Did you mean keep?" in option
    assert "must be a mindspore.nn.Cell" in network
    assert "missing.json" in config


def test_mindspore_is_left_as_it_was(runs):
    assert runs["restored"]
    assert runs["graph-loop"] == 0  # Hooks.


def test_the_example_in_the_docs(runs):
    assert runs["example"] is None
    trace, loop = steptape.open(runs.folder / "trace"), steptape.open(runs.folder / "loop-trace")
    assert (trace.steps, list(scalars(loop, "loss"))) == (list(range(8)), STEPS)
    assert trace.tensor("head.weight", 7).has_values
    assert loop.tensor("head.weight.grad", 3).has_values
