"""Which steps are rerunnable, and where their state comes from."""

import numpy as np
import pytest
import torch
from torch import nn

import steptape
import steptape.torch
from python.reruns import assert_exact, dropout_model, record, train
from support.commands import steptape_command, steptape_json
from support.models import small_model, train_step


def test_a_range_of_steps(path):
    train(path, 8, rerunnable="3-5")
    assert_exact(steptape.open(path).rerun("3-5"))
    for step in (2, 6):
        assert "not recorded with rerunnable" in steptape_command("rerun", path, "--step", step, status=3).stderr


@pytest.mark.slow
def test_a_trigger_arms_it(path):
    model, optimizer = dropout_model()
    with record(path, model, optimizer, rerunnable="trigger", trigger="nan"):
        for step in range(7):
            optimizer.zero_grad()
            (model(torch.randn(5, 3)).square().mean() - (9 if step == 4 else 0)).sqrt().backward()
            optimizer.step()
    trace = steptape.open(path)
    report = trace.rerun()
    assert_exact(report)
    assert (report.steps, report.from_step) == ([4], 4)
    assert_exact(trace.rerun(6))
    with pytest.raises(steptape.NotRecorded, match="--state"):
        trace.rerun(3)


@pytest.mark.slow
def test_a_checkpoint_stands_in_for_a_snapshot(path, tmp_path):
    def save(step, model, optimizer):
        if step == 2:
            torch.save({"epoch": 0, "net": model.state_dict(), "opt": optimizer.state_dict()}, tmp_path / "whole.pt")
            torch.save(model.state_dict(), tmp_path / "weights.pt")

    activations, _ = train(path, 7, save, snapshot_every=0)
    assert steptape_json("rerun", path, "--step", 5, "--state", tmp_path / "whole.pt")["from_step"] == 3
    refusal = steptape_command("rerun", path, "--step", 5, "--state", tmp_path / "weights.pt", status=3).stderr
    assert "step 3, which comes nearest, lacks 0.weight.opt" in refusal
    trace = steptape.open(path, state=tmp_path / "whole.pt")
    np.testing.assert_array_equal(trace.tensor("3", 4).values(), activations[4])
    for step in (3, 5):
        assert trace.extract(step, tmp_path / f"{step}.tape").rerunnable

    torch.save(dropout_model()[0], tmp_path / "pickled.pt")
    assert "could run code" in steptape_command("rerun", path, "--state", tmp_path / "pickled.pt", status=2).stderr


@pytest.mark.slow
def test_the_ring_keeps_the_latest_steps_rerunnable(path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 400), nn.Tanh(), nn.Linear(400, 400), nn.Linear(400, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="two snapshots"):
        record(path, model, optimizer, budget="3MiB")
    with record(path, model, optimizer, budget="5MiB", snapshot_every=40):
        for _ in range(800):
            train_step(model, optimizer)
    trace = steptape.open(path)
    assert trace.evicted
    assert_exact(trace.rerun(799))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"level": "modules"}, "needs level 'ops'"),
        ({"exclude": "*.bias"}, "needs every tensor"),
        ({"rerunnable": "soon"}, "must be True"),
        ({"rerunnable": 1}, "True or False"),
        ({"snapshot_every": -1}, "whole number"),
    ],
)
def test_wrong_options_are_refused(path, options, cause):
    with pytest.raises(ValueError, match=cause):
        record(path, *small_model(), **options)
    assert not path.exists()
