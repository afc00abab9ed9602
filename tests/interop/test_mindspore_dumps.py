"""LeNet, trained by an old and a current MindSpore with dumps on."""

import collections
import json
import re

import numpy as np
import pytest

import steptape
from offline_engine import CONDITIONS, ask_engine, random_watchpoints, rule_of
from support.frameworks import PROGRAMS
from support.importing import imported, ops_of, same
from support.mindinsight import Server, unfolded

NO_PREVIOUS = 4
RELEASES = pytest.mark.parametrize("release", ["old-mindspore", "mindspore"])
FILE = re.compile(r"[^.]+\.(.+)\.0\.0\.\d+\.(input|output)\.(\d+)\.")


def finder_of(names):
    """From a name in a file to that in the trace. MindSpore 2.10 may write another number than its graph has."""
    forms = {}
    for name in names:
        flat = re.sub(r"[/.]", "_", name)
        forms |= {name.rpartition("/")[2]: name, flat: name}
    unnumbered = {form.rpartition("-op")[0]: name for form, name in forms.items()}
    return lambda written: forms.get(written) or unnumbered[written.rpartition("-op")[0]]


def execution_order(folder):
    """It depends on the processor: with AVX-512, MindSpore fuses more ops."""
    return (folder / "dump/rank_0/execution_order/ms_execution_order_graph_0.csv").read_text().split()[1:]


@RELEASES
def test_every_tensor_equals_its_file(lenet, release):
    folder, trace = lenet(release)
    name_of = finder_of(trace.names)
    assert trace.steps == list(range(6))
    unseen = {(name, step, io) for name in execution_order(folder) for step in range(6) for io in ("input", "output")}
    for file in folder.glob("dump/rank_0/LeNet/0/*/*.npy"):
        written, io, slot = FILE.match(file.name).groups()
        step = 0 if file.parent.name == "constants" else int(file.parent.name)
        if io == "output":
            candidates = [trace.tensor(f"{name_of(written)}:{slot}", step)]
        else:
            op = ops_of(trace, step)[name_of(written)]
            candidates = [trace.tensor(op.inputs[int(slot)], step)]
            # An op reads a weight as the step began. Only the optimizer's files show it updated.
            if candidates[0].kind == "parameter" and op.phase != "optimizer":
                candidates = [trace.tensor(candidates[0].name, step - 1 if step else "initial")]
        assert same(candidates[0].values(), np.load(file)), file.name
        unseen.discard((name_of(written), step, io))
    assert unseen == set()


@RELEASES
def test_it_has_the_runs_order_losses_and_checkpoint(lenet, release):
    folder, trace = lenet(release)
    order = execution_order(folder)
    assert [op.name for op in trace.step(3).ops if op.name in order or op.op_type not in ("", "Identity")] == order
    loss = next(name for name in order if name.startswith("Default") and "CrossEntropy" in name)
    assert [trace.tensor(loss, step).values() for step in trace.steps] == json.loads(
        (folder / "losses.json").read_text()
    )
    assert ops_of(trace, 0)[order[0]].source.startswith(str(PROGRAMS))
    saved, _, _ = imported(folder / "saved", folder / "lenet.ckpt")
    assert len(saved.names) == 8
    assert all(same(saved.tensor(name, 0).values(), trace.tensor(name, 5).values()) for name in saved.names)
    assert sorted(tensor.name for tensor in trace.tensors(0, "gradients")) == [f"{name}.grad" for name in saved.names]


@RELEASES
def test_check_and_why_find_the_bad_batch(lenet, release):
    _, trace = lenet(release)
    assert [(hit.step, hit.tensor) for hit in trace.check().hits] == [(4, "inputs0")]
    assert trace.check(steps="0-3").hits == []
    chain = trace.why("conv1.weight").chain
    assert (chain[0].tensor, chain[-1].tensor, chain[-1].step) == ("conv1.weight", "inputs0", 4)


def test_diff_pairs_the_two_releases(lenet):
    old, new = (lenet(release)[1] for release in ("old-mindspore", "mindspore"))
    assert steptape.diff(old, new, steps="0-3", include="parameters", rtol=1e-3, atol=1e-5).equal


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    started = Server(tmp_path_factory.mktemp("mindinsight"))
    yield started
    started.kill()


@RELEASES
def test_it_replays_to_mindinsight(lenet, server, release):
    folder, trace = lenet(release)
    convolution = next(op.name for op in trace.step(0).ops if op.op_type == "Conv2D")
    with server.replay(folder / "run") as session:
        assert len(session.search(category="weight")) >= 8
        session.watch("tensor_overflow")
        step, node = session.run_steps(6)
        assert (step, unfolded(node)) == (5, "Default/inputs0")
        assert unfolded(session.run_steps()[1]) == convolution
        shown = session.values(session.find(convolution.partition("/")[2]), part="[3,0,:,:]")
    (file,) = (file for file in folder.glob("dump/*/*/0/4/Conv2D.*output*") if np.load(file).shape[1] == 6)
    np.testing.assert_array_equal(shown.astype(np.float32), np.load(file)[3, 0])


def known_difference(trace, watchpoint, step, theirs, ours):
    """Why the two answers may differ, if they may. Each is None, or an error code and the parameters that hit."""
    condition, (name,) = CONDITIONS[watchpoint["condition"]][0], watchpoint["nodes"]
    if condition == "tensor_initialization" and step == "initial":
        return "the engine has no initial state"
    if "change" in condition and step == 0 and theirs == (NO_PREVIOUS, {}):
        return "the engine has no initial state"
    if "change" in condition and step > 0 and not np.isfinite(trace.tensor(name, step - 1).values()).all():
        return theirs is None and ours == (NO_PREVIOUS, {}) and "the engine is silent after a NaN or Inf"
    # The gradients of a softmax add up to zero. Their mean, and so a threshold near it, is below a summary's error.
    tensor = trace.tensor(name, step)
    x = tensor.values().astype(np.float64)
    error = 1e-6 * abs(x).mean()
    thresholds = [value for key, value in watchpoint["parameters"] if value is not None and "mean" in condition + key]
    cancels = abs(x.mean()) <= error and abs(tensor.summary.mean - x.mean()) <= error
    return cancels and any(abs(x.mean() - each) <= error for each in thresholds) and "the mean is rounding noise"


def test_1000_random_watchpoints_hit_as_in_mindspores_engine(lenet, tmp_path):
    folder, trace = lenet("old-mindspore")
    watchpoints = random_watchpoints(trace, 1000, steps=range(4))
    answer = ask_engine(tmp_path, folder / "dump", "LeNet", watchpoints, trace.steps)
    theirs = {(hit["watchpoint"], hit["step"]): (hit["error_code"], hit["params"]) for hit in answer["hits"]}

    numbers = collections.defaultdict(list)
    for number, watchpoint in enumerate(watchpoints):
        numbers[rule_of(watchpoint)].append(number)
    ours = {
        (number, hit.step): (hit.error_code, {each.name: each.actual_value for each in hit.params if each.hit})
        for hit in trace.check(list(numbers)).hits
        for number in numbers[hit.rule]
    }
    outcomes = collections.Counter()
    for number, step in theirs.keys() | ours.keys():
        a, b = theirs.get((number, step)), ours.get((number, step))
        agree = a and b and a[0] == b[0] and a[1] == pytest.approx(b[1], rel=1e-4, abs=1e-9)
        outcome = "the same" if agree else known_difference(trace, watchpoints[number], step, a, b)
        assert outcome, (rule_of(watchpoints[number]), step, a, b)
        outcomes[outcome] += 1
    print(dict(outcomes))
    assert outcomes["the same"] > 3000
