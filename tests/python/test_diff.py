"""Each test changes one thing between two runs, and expects `diff` to name its step, op, line and cause."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import steptape
import steptape.testing
import steptape.torch
from support.commands import steptape_command, steptape_json
from support.models import line_of, small_model, train_step


class Net(nn.Module):
    def __init__(self, bug):
        super().__init__()
        self.bug = bug
        self.embed, self.head = nn.Embedding(8, 8), nn.Linear(8, 8, bias=False)
        self.head.weight = self.embed.weight
        self.mix, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(8, momentum=0.2 if bug == "momentum" else 0.1)
        self.drop = nn.Dropout(0.2)

    def forward(self, tokens, late):
        bug = self.bug if late else None
        x = self.embed(tokens)
        if bug == "harmless":
            x = x.clone() * 1 + 0 * x.mean().detach()
        if bug == "extra draw":
            torch.rand(1)
        y = self.norm(self.mix(x)) * 2
        y = y / (3 if bug == "constant" else 2)
        if bug == "extra op":
            y = y.clamp(-1, 1)
        y = y.relu() if bug == "activation" else y.tanh()
        y = self.drop(y)
        y = y.transpose(0, 1 if bug == "transpose" else 0)
        return self.head(y + (y if bug == "variable" else x))


def train(path, bug=None, *, steps=range(6), resume=None, **options):
    """Most bugs begin in step 3. Returns a checkpoint from just before that."""
    torch.manual_seed(1 if bug == "seed" else 0)
    model = Net(bug)
    if bug == "untied":
        model.head.weight = nn.Parameter(model.embed.weight.detach().clone())
    optimizer, checkpoint = torch.optim.AdamW(model.parameters(), lr=0.01, amsgrad=bug == "amsgrad"), None
    model.norm.bias.requires_grad_(bug != "frozen")
    if resume:
        model.load_state_dict(resume["model"])
        if bug != "no optimizer state":
            optimizer.load_state_dict(copy.deepcopy(resume["optimizer"]))
        if bug != "no generator state":
            torch.set_rng_state(resume["generator"])
    with steptape.torch.record(path, model, optimizer, start_step=steps[0], strict=True, **options) as recording:
        for step in steps:
            if step == 3:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                checkpoint = copy.deepcopy({**state, "generator": torch.get_rng_state()})
            late = step >= 3
            tokens = torch.from_numpy(np.random.default_rng(step - 3 * (bug == "batches")).integers(8, size=8))
            model.drop.train(not (late and bug == "eval"))
            loss = nn.functional.cross_entropy(model(tokens, late), tokens)
            if not (late and bug == "no zero_grad"):
                optimizer.zero_grad()
            loss.backward()
            if late and bug == "clip":
                nn.utils.clip_grad_value_(model.parameters(), 0.01)
            optimizer.param_groups[0]["lr"] = 0.02 if late and bug == "lr" else 0.01
            optimizer.step()
            if late and bug == "write":
                model.mix.bias.data[0] = 0
            if late and bug == "numpy":
                model.mix.bias.detach().numpy()[0] = 0
            if bug == "harmless":
                model.mix.bias.data.neg_()
                model.mix.bias.data.neg_()
            recording.log("loss", loss)
            recording.log("seconds", np.random.rand())
    return checkpoint


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    path = tmp_path_factory.mktemp("good") / "run"
    return path, train(path)


def test_two_healthy_runs_with_one_seed_are_equal(good, path):
    train(path)
    report = steptape_json("diff", good[0], path)
    assert (report["equal"], report["first"], report["cause"], report["steps"]) == (True, None, None, 6)
    assert "seconds" in report["notes"][0]
    assert steptape.diff(good[0], path, include="seconds").equal is False


@pytest.mark.parametrize(
    ("bug", "step", "op", "line", "cause", "words"),
    [
        ("seed", "initial", "", "", "state", "began"),
        ("untied", "initial", "", "", "state", "tied to embed.weight"),
        ("momentum", 0, "aten::native_batch_norm", "y = self.norm(", "program", "momentum=0.1 in A, and momentum=0.2"),
        ("extra draw", 3, "aten::bernoulli_", "y = self.drop(", "rng", "generator"),
        ("constant", 3, "aten::div", "y = y / (", "program", "other=2 in A, and other=3 in B"),
        ("extra op", 3, "aten::clamp", "y = y.clamp(", "program", "Only B"),
        ("activation", 3, "aten::relu", "y = y.relu()", "program", "Only B"),
        ("eval", 3, "aten::bernoulli_", "y = self.drop(", "program", "Only A"),
        ("transpose", 3, "aten::transpose", "y = y.transpose(", "program", "dim1=0 in A, and dim1=1"),
        ("variable", 3, "aten::add", "return self.head(", "program", "reads"),
        ("no zero_grad", 3, "aten::add_", "", "program", "Only B"),
        ("clip", 3, "aten::", "nn.utils.clip_grad_value_(", "program", "Only B"),
        ("lr", 3, "AdamW", "optimizer.step()", "program", "lr=0.01 in A, and lr=0.02 in B"),
        ("frozen", 0, "aten::native_batch_norm_backward", "y = self.norm(", "program", "output_mask"),
        ("amsgrad", 0, "", "optimizer.step()", "program", "settings differ"),
        ("write", 3, "aten::", "model.mix.bias.data[0] = 0", "state", "Only B writes to mix.bias after its update"),
        ("numpy", 3, "", "optimizer.step()", "state", "not recorded wrote to it"),
    ],
)
def test_a_planted_difference(good, path, bug, step, op, line, cause, words):
    train(path, bug)
    report = steptape.diff(good[0], path)
    assert (report.equal, report.first.step, report.cause) == (False, step, cause), report
    assert report.first.op_type.startswith(op)
    assert not line or line_of(report.first).startswith(line)
    assert words in report.message


@pytest.mark.parametrize(
    ("bug", "step", "tensor", "cause"),
    [
        ("batches", 3, "input.0", "input"),
        ("no generator state", 3, "drop/bernoulli_-0", "rng"),
        ("no optimizer state", 2, "embed.weight.opt.step", "state"),
    ],
)
def test_a_resume_that_goes_wrong(good, path, bug, step, tensor, cause):
    train(path, bug, steps=range(3, 6), resume=good[1])
    report = steptape_json("diff", good[0], path, status=1)
    assert (report["first"]["step"], report["first"]["tensor"], report["cause"]) == (step, tensor, cause)


def test_the_cause_is_found_behind_what_is_not_compared(good, path, tmp_path):
    train(path, "constant")
    for pattern in ("gradients", "parameters"):
        report = steptape.diff(good[0], path, include=pattern)
        assert (report.first.step, report.cause) == (3, "program"), report
    for name, bug in (("a", None), ("b", "lr")):
        train(tmp_path / name, bug, every=5)
    assert steptape.diff(tmp_path / "a", tmp_path / "b").cause == "state"


def test_an_update_in_the_middle_of_a_step(tmp_path):
    for name, rate in (("a", 0.1), ("b", 0.2)):
        torch.manual_seed(0)
        maker, critic = nn.Linear(2, 2), nn.Linear(2, 1)
        optimizers = [torch.optim.SGD(critic.parameters(), lr=rate), torch.optim.SGD(maker.parameters())]
        with steptape.torch.record(tmp_path / name, {"maker": maker, "critic": critic}, optimizers):
            fake = maker(torch.randn(4, 2))
            critic(fake.detach()).sum().backward()
            if name == "b":
                with torch.no_grad():
                    critic.weight.grad.norm()
            optimizers[0].step()
            critic(fake).sum().backward()
            optimizers[1].step()
    report = steptape.diff(tmp_path / "a", tmp_path / "b")
    assert (report.cause, line_of(report.first)) == ("program", "optimizers[0].step()")


def test_a_layer_that_shifts_the_names_of_the_others(tmp_path):
    for name, front in (("a", []), ("b", [nn.Identity()])):
        torch.manual_seed(0)
        model = nn.Sequential(*front, nn.Linear(3, 3), nn.Linear(3, 3), nn.LayerNorm(3))
        optimizer = torch.optim.Adam(model.parameters())
        with steptape.torch.record(tmp_path / name, model, optimizer):
            train_step(model, optimizer)
    assert steptape.diff(tmp_path / "a", tmp_path / "b").equal


def test_what_could_not_be_read_or_paired_is_not_equal(tmp_path):
    unread = [record_values(tmp_path / name, torch.eye(2).to_sparse()) for name in "ab"]
    assert steptape.diff(*unread).equal is None
    for name, values in (("Relu", np.ones(2)), ("Tanh", np.zeros(2))):
        with steptape.Recorder(tmp_path / name) as recorder, recorder.step():
            recorder.input("x", np.ones(2))
            recorder.op(name, type=name, inputs="x", outputs=values)
    assert steptape.diff(tmp_path / "Relu", tmp_path / "Tanh").cause == "program"


def test_the_attempts_of_one_trace_are_compared(path):
    train(path, steps=range(3, 6), resume=train(path))
    said = steptape_command("diff", path, path, "--attempt-a", 0, "--attempt-b", 1).stdout
    assert "equal, bit for bit" in said
    assert "Only A has steps 0-2" in said


def test_inserted_ops_and_renamed_scopes_are_tolerated(good, path, tmp_path):
    train(path, "harmless")
    report = steptape.diff(good[0], path)
    assert report.equal, report
    assert "Only B has these ops or tensors: Net/" in report.notes[0]

    for name in ("old", "new"):
        model, optimizer = small_model()
        with steptape.torch.record(tmp_path / name, {name: model}, optimizer):
            for _ in range(3):
                train_step(model, optimizer)
    assert steptape.diff(tmp_path / "old", tmp_path / "new").equal


@pytest.mark.slow
def test_the_order_of_a_set_and_the_processor_s_kernels(tmp_path):
    script = """
import sys, torch, steptape.torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(26, 64), torch.nn.Softmax(1))
model[0].weight.data = torch.arange(26 * 64).view(26, 64) % 17 / 8
with steptape.torch.record(sys.argv[1], model):
    model(torch.tensor([ord(letter) - 97 for letter in set("abcdefghijklm")]))
"""
    changes = {"base": {}, "hashed": {"PYTHONHASHSEED": "2"}, "scalar": {"ATEN_CPU_CAPABILITY": "default"}}
    for name, change in changes.items():
        subprocess.run(
            [sys.executable, "-c", script, tmp_path / name],
            env={**os.environ, "PYTHONHASHSEED": "1", **change},
            check=True,
        )
    report = steptape.diff(tmp_path / "base", tmp_path / "hashed")
    assert (report.cause, report.environment) == ("input", [steptape.Difference("env.PYTHONHASHSEED", "1", "2")])
    if torch.backends.cpu.get_cpu_capability() != "DEFAULT":
        report = steptape.diff(tmp_path / "base", tmp_path / "scalar")
        assert (report.cause, report.first.op_type) == ("kernel", "aten::_softmax")
        assert "torch.cpu_capability" in [fact.key for fact in report.environment]


def record_values(path, values, **options):
    with steptape.Recorder(path, **options) as recorder, recorder.step():
        recorder.op("y", type="MatMul", outputs=values)
    return path


def test_tolerances_give_the_figures_that_numpy_does(tmp_path):
    x = np.random.default_rng(0).normal(size=300_000).astype("f")
    y = x + np.random.default_rng(1).normal(size=x.size).astype("f") * np.float32(1e-5)
    a, b = record_values(tmp_path / "a", x, keep="*"), record_values(tmp_path / "b", y, keep="*")
    x, y = x.astype(float), y.astype(float)
    closeness = steptape_json("diff", a, b, "--close", status=1)["closeness"]
    assert closeness["mismatches"] == (~np.isclose(y, x, rtol=1.3e-6, atol=1e-5)).sum()
    assert closeness["max_abs_error"] == abs(y - x).max()
    assert closeness["max_rel_error"] == abs((y - x) / x).max()
    assert 1 - closeness["cosine"] == pytest.approx(1 - x @ y / np.linalg.norm(x) / np.linalg.norm(y), rel=1e-3)
    report = steptape.diff(a, b, atol=1e-3)
    assert (report.equal, report.farthest.closeness.mismatches) == (True, 0)
    assert "must be a number" in steptape_command("diff", a, b, "--rtol", "-1", status=2).stderr


@pytest.mark.parametrize(("ours", "theirs"), [(2.0**1021, 2.0**1021), (2**-1074, 2**-1074), (1e300, 1e-300)])
def test_the_cosine_does_not_depend_on_magnitude(tmp_path, ours, theirs):
    a = record_values(tmp_path / "a", np.array([0, 1, 2, 2, 4, np.inf]) * ours, keep="*")
    b = record_values(tmp_path / "b", np.array([4, 2, -1, 0, 2, 1.0]) * theirs, keep="*")
    assert steptape_json("diff", a, b, "--close", status=1)["closeness"]["cosine"] == pytest.approx(8 / 25, rel=1e-15)


def test_without_values_a_tolerance_is_decided_only_if_the_summaries_do(tmp_path):
    x = np.linspace(0, 1, 100, dtype="f")
    a, reordered, shifted = (
        record_values(tmp_path / str(i), values) for i, values in enumerate((x, x[::-1], x + 0.01))
    )
    assert steptape_json("diff", a, reordered, "--close", status=3)["equal"] is None
    assert steptape_json("diff", a, shifted, "--close", status=1)["cause"] == "kernel"


@pytest.mark.slow
def test_rerunnable_runs_are_compared_by_recomputing(tmp_path):
    for name, bug in (("a", None), ("b", "constant")):
        train(tmp_path / name, bug, rerunnable=True)
    closeness = steptape.diff(tmp_path / "a", tmp_path / "b", close=True, recompute=True).closeness
    assert (closeness.mismatches, closeness.max_rel_error) == (64, pytest.approx(1 / 3))


def test_runs_without_a_common_step(good, path):
    train(path, steps=range(7, 9))
    assert "no step to compare" in steptape_command("diff", good[0], path, status=3).stderr


def test_a_golden_trace_guards_numerics(tmp_path, monkeypatch):
    golden = tmp_path / "golden" / "small.tape"

    def run(change=1.0, steps=2, **options):
        model, optimizer = small_model()
        model[0].weight.data *= change
        with steptape.testing.golden(golden, model, optimizer, keep="*", **options):
            for _ in range(steps):
                train_step(model, optimizer)

    with pytest.raises(AssertionError, match="STEPTAPE_UPDATE_GOLDEN=1"):
        run()
    with monkeypatch.context() as patch:
        patch.setenv("STEPTAPE_UPDATE_GOLDEN", "1")
        run(2.0)
        run()
    assert [file.stat().st_size < 32 << 10 for file in golden.parent.iterdir()] == [True]
    run(exact=True)
    run(1 + 2e-7)
    with pytest.raises(AssertionError, match=r"0\.weight\. Cause: state"):
        run(1 + 2e-7, exact=True)
    with pytest.raises(AssertionError, match="12 of 12 numbers differ"):
        run(1.01)
    with pytest.raises(AssertionError, match="has steps"):
        run(steps=1)
