"""What a rerunnable trace gives: verdicts, recomputed values, extracts and rounding errors."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import steptape
import steptape.torch
from python.reruns import assert_exact, dropout_model, record, train
from support.commands import steptape_command, steptape_json
from support.models import Calls, line_of, train_step


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("rerunnable") / "run"
    return path, *train(path, 12, snapshot_every=5)


@pytest.mark.slow
def test_every_output_of_a_step_is_verified(run):
    trace = steptape.open(run[0])
    report = trace.rerun(8)
    assert_exact(report)
    assert (report.from_step, report.same_environment) == (5, True)
    made = [tensor for tensor in trace.tensors(8) if tensor.kind != "input" and tensor.summary.count]
    assert report.verified == len(made) - len(["lr", "grad_norm"])  # No op computes those.


def test_check_says_how_to_send_a_rerunnable_step(run: tuple[Path, object, object], tmp_path: Path) -> None:
    flags = "--watch", "max_gt(param=0) on 3", "--steps", "5-"
    advice = steptape_command("check", run[0], *flags, status=1).stdout.partition("To send the step:   steptape ")[2]
    assert advice == f"extract {run[0]} --step 5 -o step-5.tape\n"
    assert steptape_json(*advice.split(), cwd=tmp_path)["rerunnable"]
    train(tmp_path / "plain", 6, rerunnable=False)
    for other in ("plain", "step-5.tape"):
        assert "extract" not in steptape_command("check", other, *flags, status=1, cwd=tmp_path).stdout


def test_being_rerunnable_changes_no_bit_and_no_name(run, path):
    _, weights = train(path, 12, rerunnable=False)
    assert torch.equal(weights[-1], run[2][-1])
    assert steptape.diff(path, run[0]).equal
    plain, rerunnable = ([t.name for t in steptape.open(trace).tensors(10)] for trace in (path, run[0]))
    assert plain == rerunnable


@pytest.mark.slow
def test_any_tensor_is_recomputed(run):
    path, activations, weights = run
    with pytest.raises(steptape.NotRecorded, match="recompute=True"):
        steptape.open(path).tensor("3", 7).values()
    trace = steptape.open(path, recompute=True)
    for step in (7, 8, 2, 11, 0):
        np.testing.assert_array_equal(trace.tensor("3", step).values(), activations[step])
        np.testing.assert_array_equal(trace.tensor("0.weight", step)[2:4], weights[step][2:4])
    assert all(tensor.has_values for tensor in trace.tensors(3))
    np.testing.assert_array_equal(steptape.open(path).tensor("3", 1).values(recompute=True), activations[1])


def test_a_snapshot_reads_as_the_values_of_the_step_before(run):
    np.testing.assert_array_equal(steptape.open(run[0]).tensor("0.weight", 4).values(), run[2][4])
    assert steptape.open(run[0]).tensor("0.weight", "initial").has_values


@pytest.mark.slow
def test_the_commands_recompute(run):
    path, activations, _ = run
    steptape_command("show", path, "3", "--step", 6, "--values", status=3)
    shown = steptape_json("show", path, "3", "--step", 6, "--values", "--recompute")
    np.testing.assert_array_equal(np.float32(shown["values"]), activations[6])

    rule = "tensor_range(range_start_inclusive=0.1, range_end_inclusive=0.5, range_percentage_gt=0) on 3"
    steptape_command("check", path, "--watch", rule, status=3)
    hits = steptape_json("check", path, "--watch", rule, "--recompute", status=1)["hits"]
    shares = [100 * ((x >= 0.1) & (x <= 0.5)).double().mean().item() for x in activations]
    assert [hit["params"][2]["actual_value"] for hit in hits] == pytest.approx([share for share in shares if share])


@pytest.mark.slow
def test_an_extracted_step_stands_alone(run, tmp_path):
    path, activations, _ = run
    said = steptape_command("extract", path, "--step", 8, "-o", tmp_path / "bug.tape").stdout
    assert all(word in said for word in ("weights", "batch", "source lines"))
    assert os.listdir(tmp_path) == ["bug.tape"]
    assert "reran bit for bit" in steptape_command("rerun", "bug.tape", cwd=tmp_path).stdout
    trace = steptape.open(tmp_path / "bug.tape", recompute=True)
    assert trace.steps == [8]
    np.testing.assert_array_equal(trace.tensor("3", 8).values(), activations[8])
    assert steptape.diff(path, trace).equal
    steptape_command("verify", tmp_path / "bug.tape")
    assert "exists" in steptape_command("extract", path, "--step", 7, "-o", tmp_path / "bug.tape", status=2).stderr

    (tmp_path / "unpacked").mkdir()
    subprocess.run(["tar", "xf", "../bug.tape"], cwd=tmp_path / "unpacked", check=True)
    assert steptape.open(tmp_path / "unpacked").steps == [8]


@pytest.mark.slow
def test_without_python_an_extract_brings_the_steps_since_the_snapshot(run, tmp_path):
    no_python = {**os.environ, "STEPTAPE_RERUN_PYTHON": str(tmp_path / "absent")}
    assert "STEPTAPE_RERUN_PYTHON" in steptape_command("rerun", run[0], env=no_python, status=2).stderr
    steptape_command("extract", run[0], "--step", 7, "-o", tmp_path / "bug.tape", env=no_python)
    trace = steptape.open(tmp_path / "bug.tape")
    assert trace.steps == [5, 6, 7]
    assert_exact(trace.rerun(7))


def test_a_recovered_copy_reruns(run, path):
    steptape_command("recover", run[0], "-o", path)
    assert_exact(steptape.open(path).rerun(6))


@pytest.mark.parametrize(
    "op", ["0/addmm-0", "2/bernoulli_-0", "1/native_batch_norm-0/backward/native_batch_norm_backward-0"]
)
@pytest.mark.slow
def test_an_op_becomes_a_short_script(run, tmp_path, op):
    written = steptape.open(run[0]).extract_op(op, 7, tmp_path / "repro.py")
    assert written.verified
    text = (tmp_path / "repro.py").read_text()
    assert len(text.splitlines()) <= 10
    assert "steptape" not in text
    subprocess.run([sys.executable, "repro.py"], cwd=tmp_path, check=True, capture_output=True)


def test_a_module_is_no_op_to_extract(run, tmp_path):
    with pytest.raises(ValueError, match="is no op"):
        steptape.open(run[0]).extract_op("0", 7, tmp_path / "repro")
    assert not os.listdir(tmp_path)


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
@pytest.mark.slow
def test_a_wrong_result_in_the_same_environment_is_found(path):
    """A kernel is replaced while the run is recorded, as faulty hardware would bend it."""
    model, optimizer = dropout_model()
    with record(path, model, optimizer):
        train_step(model, optimizer)
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("tanh", lambda x: torch.sinh(x) / torch.cosh(x) + 1e-6, "CPU")
            train_step(model, optimizer)
        train_step(model, optimizer)
    assert_exact(steptape.open(path).rerun(0))
    report = steptape_json("rerun", path, "--step", 2, status=1)
    assert (report["first"]["step"], report["first"]["tensor"]) == (1, "3/tanh-0")
    assert report["mismatched"] > 0
    assert report["same_environment"]
    assert report["repeatable"]

    trace = steptape.open(path, recompute=True)
    assert trace.tensor("0", 1).has_values
    with pytest.raises(steptape.NotRecorded, match="other bits"):
        trace.tensor("3", 1).values()


def test_a_mismatch_in_another_environment_says_so(run):
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has only one set of kernels")
    done = steptape_command(
        "rerun", run[0], "--step", 3, env={**os.environ, "ATEN_CPU_CAPABILITY": "default"}, status=1
    )
    assert "another environment" in done.stdout
    assert "torch.cpu_capability" in done.stdout


def test_float64_ranks_the_op_that_cancels_first(path):
    def forward(self, x):
        y = self.fc(x) + 300
        variance = (y * y).mean(1) - y.mean(1) ** 2
        return variance.sum()

    torch.manual_seed(0)
    model, x = Calls(forward, fc=nn.Linear(3, 8)), torch.randn(5, 3)
    with record(path, model), torch.no_grad():
        model(x)
        y = model.fc(x) + 300
        narrow = (y * y).mean(1) - y.mean(1) ** 2
    right = nn.functional.linear(x.double(), model.fc.weight.double(), model.fc.bias.double()).var(1, correction=0)
    worst = steptape.open(path).rerun(0, dtype="float64").errors[0]
    assert (worst.op_type, line_of(worst)) == ("aten::sub", "variance = (y * y).mean(1) - y.mean(1) ** 2")
    assert worst.error == pytest.approx(((narrow - right).norm() / max(narrow.norm(), right.norm())).item(), rel=1e-4)


@pytest.mark.slow
def test_float64_shows_what_autocast_costs(path):
    model, optimizer = dropout_model()
    with record(path, model, optimizer):
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(torch.randn(50, 3)).float().square().mean()
            loss.backward()
            optimizer.step()
    report = steptape_json("rerun", path, "--step", 1, "--dtype", "float64")
    added = [op["added"] for op in report["errors"]]
    assert added == sorted(added, reverse=True)
    cast = next(op for op in report["errors"] if op["tensor"] == "0/_to_copy-0")
    assert 2**-12 < cast["added"] < 2**-8
    assert "ADDS" in steptape_command("rerun", path, "--dtype", "float64").stdout


@pytest.mark.slow
def test_only_a_step_that_raised_is_called_interrupted(path):
    model = nn.Sequential(nn.Embedding(4, 2))
    optimizer = torch.optim.SGD(model.parameters())

    def run():
        for last_id in (2, 3, 7):
            model(torch.tensor([1, last_id])).sum().backward()
            optimizer.step()

    with pytest.raises(IndexError), record(path, model, optimizer):
        run()
    assert "exception" not in steptape_command("rerun", path, "--steps", "1").stdout
    assert steptape.open(path).rerun("all").interrupted == [2]
