"""What a trace says about its nodes: effects, roles, owners, modes, strides, and the lines of code behind them."""

import importlib
import json
import linecache
import signal
import sys

import pytest
import torch
from torch import nn

import steptape
import steptape.torch
from support.commands import ROOT, steptape_command, steptape_json
from support.models import Calls, record, small_model, train_step


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = tmp_path_factory.mktemp("meanings") / "run"
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4).eval(), nn.Dropout(), nn.Linear(4, 4), nn.Linear(4, 1))
    model[0].bias.requires_grad_(False)
    optimizers = [torch.optim.Adam(model[0].parameters()), torch.optim.SGD(model[4].parameters())]
    with record(path, model, optimizers):
        model(torch.ones(3, 5).T).relu_().clone().sum().backward()
        for optimizer in optimizers:
            optimizer.step()
    return steptape.open(path)


@pytest.mark.parametrize(
    ("op_type", "effect"),
    [
        ("aten::t", "view"),
        ("aten::clone", "copy"),
        ("aten::ones_like", "fill"),
        ("aten::bernoulli_", "random"),
        ("aten::relu_", "in_place"),
        ("Adam", "update"),
        ("Linear", "module"),
    ],
)
def test_an_op_has_its_effects(trace, op_type, effect):
    ops = trace.step(0).ops
    assert {effect in op.meaning.effects for op in ops if op.op_type == op_type} == {True}
    assert {effect in op.meaning.effects for op in ops if op.op_type == "aten::addmm"} == {False}


def test_a_tensor_has_its_role_and_owner(trace):
    expected = {
        "input.0": ("batch", None),
        "Sequential": ("model_output", None),
        "0.weight": ("weight", None),
        "0.weight.grad": ("gradient", "0.weight"),
        "0.weight.opt.exp_avg": ("optimizer_state", "0.weight"),
        "1.running_mean": ("buffer", None),
    }
    meanings = {name: trace.tensor(name, 0).meaning for name in expected}
    assert {name: (meaning.role, meaning.owner) for name, meaning in meanings.items()} == expected


def test_a_parameter_says_whether_and_by_what_it_is_trained(trace):
    meanings = [trace.tensor(name, 0).meaning for name in ("0.weight", "0.bias", "3.weight", "4.weight")]
    assert [(each.trainable, each.optimizer) for each in meanings] == [(True, 0), (False, 0), (True, None), (True, 1)]


def test_a_module_has_its_mode_and_a_tensor_its_strides(trace):
    assert [trace.tensor(name, 0).meaning.training for name in "012"] == [True, False, True]
    assert [trace.tensor(name, 0).strides for name in ("input.0", "0")] == [(1, 5), None]


def test_a_name_that_looks_like_a_role_has_none(path):
    grad = nn.Linear(3, 3)
    model = Calls(lambda m, x: m.weight(x), weight=Calls(lambda m, x: m.grad(x), grad=grad))
    with record(path, model, optimizer := torch.optim.SGD(model.parameters())):
        train_step(model, optimizer)
    trace = steptape.open(path)
    assert (trace.tensor("weight.grad", 0).meaning.role, trace.tensor("weight.grad", 0).meaning.owner) == (None, None)
    assert trace.tensor("weight.grad.bias.grad", 0).meaning.owner == "weight.grad.bias"
    assert trace.tensor("grad_norm", 0).values() == pytest.approx(
        nn.utils.get_total_norm([grad.weight.grad, grad.bias.grad]).item(), rel=1e-5
    )


def test_a_trace_of_format_1_0_gets_them_when_it_is_opened():
    old = steptape.open(ROOT / "tests/golden/1.0/rerunnable.tape")
    ops, tensors = old.step(old.steps[-1]).ops, old.tensors(old.steps[-1])
    assert {"view" in op.meaning.effects for op in ops if op.op_type == "aten::t"} == {True}
    assert [op.name for op in ops if "update" in op.meaning.effects] == ["optimizer"]
    gradients = {tensor.name: tensor.meaning.owner for tensor in tensors if tensor.meaning.role == "gradient"}
    assert gradients == {f"{tensor.name}.grad": tensor.name for tensor in tensors if tensor.kind == "parameter"}
    assert {tensor.meaning.trainable for tensor in tensors} == {None}


@pytest.mark.parametrize("layer", [lambda: nn.LSTM(3, 4), lambda: nn.GRU(3, 4)])
def test_a_workspace_is_no_gap(path, layer):
    model = Calls(lambda m, x: m.recurrent(x[None])[0], recurrent=layer())
    with record(path, model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1)):
        train_step(model, optimizer)
    report = steptape_json("check", path)
    assert (report["verdict"], report["not_recorded"], report["notes"]) == ("clean", [], [])


@pytest.fixture
def inside_a_library(tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "some_losses.py").write_text("def surprise(p):\n    return -p.log()  # café\n")
    monkeypatch.syspath_prepend(packages)
    surprise = importlib.import_module("some_losses").surprise
    model, optimizer = small_model()
    with record(tmp_path / "run", model, optimizer, rerunnable=True):
        loss = surprise(-model(torch.ones(1, 3)).abs())  # a secret
        loss.sum().backward()
        optimizer.step()
    return steptape.open(tmp_path / "run")


def test_a_place_has_the_librarys_line_and_the_users(inside_a_library):
    hit = inside_a_library.check().hits[0]
    assert (hit.source.rpartition("/")[2], hit.source_text) == ("some_losses.py:2", "return -p.log()  # café")
    assert hit.user_source.rpartition(":")[0] == __file__
    assert hit.user_source_text.startswith("loss = surprise(")
    for verb in ("check", "why"):
        text = steptape_command(verb, inside_a_library.path, status=1).stdout
        assert all(part in text for part in (hit.source_text, hit.user_source_text, "test_meanings.py"))


def test_an_extract_has_source_text_only_if_asked(inside_a_library, tmp_path):
    inside_a_library.extract(0, tmp_path / "plain.tape")
    steptape_command("extract", inside_a_library.path, "--steps", 0, "--source", "-o", tmp_path / "full.tape")
    for name, has_text in (("plain.tape", False), ("full.tape", True)):
        everything = json.dumps([steptape_json("ls", tmp_path / name, "--all"), steptape_json("info", tmp_path / name)])
        assert ("a secret" in everything, "some_losses.py:2" in everything) == (has_text, True)


def test_a_signal_that_arrives_while_a_line_is_read_still_ends_the_run(path, monkeypatch):
    def interrupted(*_):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)

    def train():
        with steptape.torch.record(path, model, optimizer):
            output = model(torch.ones(3))
            monkeypatch.setattr(linecache, "getline", interrupted)
            output.exp()
            for _ in range(100):
                train_step(model, optimizer)

    model, optimizer = small_model()
    earlier = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
    try:
        with pytest.raises(SystemExit, match="7"):
            train()
    finally:
        signal.signal(signal.SIGUSR1, earlier)
