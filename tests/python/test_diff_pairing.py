"""`diff` pairs a gradient and an optimizer's state by their parameter, in whatever order they arrive."""

import pytest
import torch
from torch import nn

import steptape
from support.models import Calls, record


def train(path, *, compiled=False, spoiled=None, names=("first", "second"), batches=1):
    torch.manual_seed(0)
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Sequential(nn.Linear(8, 8), nn.GELU()))
    if spoiled:
        model.get_parameter(spoiled).register_hook(lambda gradient: gradient * 2)
    run = torch.compile(model, backend="aot_eager") if compiled else model
    optimizer = torch.optim.Adam(model.parameters())
    with record(path, model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            for _ in range(batches):
                run(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
    return model.state_dict()


def gradients_of(path):
    return [tensor.name for tensor in steptape.open(path).tensors(1, "gradients")]


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
@pytest.mark.parametrize("batches", [1, 3])
@pytest.mark.slow
def test_eager_against_compiled(tmp_path, level, batches):
    eager, compiled, spoiled = (tmp_path / name for name in ("eager", "compiled", "spoiled"))
    weights = train(eager, batches=batches), train(compiled, compiled=True, batches=batches)
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert gradients_of(eager) != gradients_of(compiled)
    for report in (steptape.diff(eager, compiled), steptape.diff(compiled, eager)):
        assert report.equal, report

    train(spoiled, compiled=True, spoiled="first.0.bias", batches=batches)
    report = steptape.diff(eager, spoiled, include="gradients")
    assert (report.first.step, report.evidence.split()[0]) == (0, "first.0.bias.grad")


def test_a_renamed_parameter_takes_its_gradient_along(tmp_path, level):
    train(tmp_path / "a")
    train(tmp_path / "b", names=("second", "third"), spoiled="third.0.weight")
    report = steptape.diff(tmp_path / "a", tmp_path / "b", include="gradients")
    assert (report.first.step, report.evidence.split()[0]) == (0, "third.0.weight.grad")


def test_the_state_of_one_parameter_is_not_that_of_another(tmp_path):
    for trained in ("left", "right"):
        torch.manual_seed(0)
        model = Calls(lambda self, x: self.left(x) + self.right(x), left=nn.Linear(2, 2), right=nn.Linear(2, 2))
        optimizer = torch.optim.Adam(getattr(model, trained).parameters())
        with record(tmp_path / trained, model, optimizer):
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    report = steptape.diff(tmp_path / "left", tmp_path / "right", include="state")
    assert (report.equal, report.first.tensor.rpartition(".opt.")[0]) == (False, "right.weight")


def test_gradients_without_their_parameters(tmp_path):
    gradients = {"a": torch.ones(2), "b": torch.zeros(3)}
    for run, order in (("forwards", "ab"), ("backwards", "ba")):
        with steptape.Recorder(tmp_path / run) as recorder, recorder.step():
            for name in order:
                recorder.gradient(name, gradients[name])
    report = steptape.diff(tmp_path / "forwards", tmp_path / "backwards")
    assert (report.equal, report.tensors, report.notes) == (True, 2, [])
