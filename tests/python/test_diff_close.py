"""`diff --close` ranks what is not close, and blames neither a name nor an earlier rounding for a later jump."""

import numpy as np
import pytest
import torch
from torch import nn

import steptape
from support.commands import steptape_command, steptape_json
from support.gpt2_port import BUGS, Port, reference, tokens
from support.models import record


def run(path, model, batch=None, **options):
    with torch.no_grad(), record(path, model, **options):
        model(tokens() if batch is None else batch)
    return path


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_a_port(tmp_path, level, bug):
    a, b = run(tmp_path / "a", reference()), run(tmp_path / "b", Port(reference(), bug))
    for close in (True, False):
        report = steptape.diff(a, b, close=close)
        assert (report.b.tensor, report.a.tensor) == BUGS[bug], report
        assert report.cause == ("state" if bug == "weight" else "program")
    said = steptape_command("diff", a, b, "--close", status=1).stdout
    assert "steptape compare" in said
    assert "largest relative L2 error" in said
    assert "stages.0" not in said


def test_a_correct_port(tmp_path, level):
    a, b = run(tmp_path / "a", reference()), run(tmp_path / "b", Port(reference()))
    report = steptape.diff(a, b, close=True)
    assert (report.equal, report.tensors > 30, report.ranking) == (True, True, []), report
    report = steptape.diff(a, b)
    assert (report.cause, "no jump above rounding" in report.message) == ("unknown", True)
    other = run(tmp_path / "other", Port(reference()), tokens(seed=2))
    assert steptape.diff(a, other, close=True).cause == "input"
    report = steptape.diff(a, run(tmp_path / "gelu", Port(reference(), "gelu")), atol=0.1)
    assert report.equal
    assert any("jumps" in note and "stages.2.bend" in note for note in report.notes)


def test_a_port_without_values_is_judged_by_its_results(tmp_path, level):
    a = run(tmp_path / "a", reference(), keep=[])
    assert steptape.diff(a, run(tmp_path / "b", Port(reference()), keep=[]), close=True).equal is None
    report = steptape.diff(a, run(tmp_path / "c", Port(reference(), "scale"), keep=[]), close=True)
    assert (report.first.tensor, report.cause, "keep the values" in report.message) == ("Port", "unknown", True)


def test_the_gradients_of_two_programs_are_not_called_close(tmp_path):
    for name, model in (("a", reference()), ("b", Port(reference()))):
        with record(tmp_path / name, model):
            output = model(tokens())
            getattr(output, "logits", output).mean().backward()
    report = steptape.diff(tmp_path / "a", tmp_path / "b", close=True)
    assert (report.equal, "gradients" in report.why_not_recorded) == (None, True)


@pytest.mark.parametrize("earlier", ["setting", "weight"])
@pytest.mark.parametrize("bug", ["gelu", "scale"])
def test_a_small_earlier_difference_is_not_the_cause_of_a_jump(tmp_path, level, earlier, bug):
    spoiled = Port(reference(), bug)
    if earlier == "setting":
        spoiled.stages[0].before.eps *= 1.001
    else:
        spoiled.stages[0].merge.weight.data *= 1 + 2e-7
    a, b = run(tmp_path / "a", Port(reference())), run(tmp_path / "b", spoiled)
    assert steptape.diff(a, b).first.tensor.startswith("stages.0")
    report = steptape.diff(a, b, close=True)
    assert report.first.tensor.startswith("stages.2"), report
    assert "stages.0" not in report.message
    if level == "ops":
        assert (report.cause, {"gelu": "approximate", "scale": "scale=1"}[bug] in report.message) == ("program", True)
    else:
        assert (report.first.tensor, report.cause) == (BUGS[bug][0], "unknown")


def test_rounding_beyond_the_tolerance_gives_way_to_a_later_jump(tmp_path, level):
    a = run(tmp_path / "a", Port(reference()))
    for name, bug in (("rounded", None), ("spoiled", "gelu")):
        model = Port(reference(), bug)
        model.stages[0].before.eps *= 1.001
        run(tmp_path / name, model)
    assert steptape.diff(a, tmp_path / "rounded", rtol=0, atol=1e-9).first.tensor.startswith("stages.0.before")
    report = steptape.diff(a, tmp_path / "spoiled", rtol=0, atol=1e-9)
    assert report.first.tensor.startswith("stages.2.bend"), report
    assert "Before it, stages.0.before" in report.message


def test_a_jump_within_the_tolerance_is_the_cause_of_what_it_grows_into(tmp_path):
    def model(first, second):
        torch.manual_seed(0)
        last = nn.Linear(8, 8, bias=False)
        last.weight.data *= 1000
        return nn.Sequential(nn.LayerNorm(8, eps=first), nn.LeakyReLU(second), last)

    batch = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))
    a, b = run(tmp_path / "a", model(1e-5, 0.1), batch), run(tmp_path / "b", model(1.02e-5, 0.1001), batch)
    report = steptape.diff(a, b, atol=1e-3)
    assert (report.first.op_type, report.cause, "negative_slope" in report.message) == ("aten::mm", "program", True)


def test_what_is_inside_a_module_is_unknown(tmp_path):
    a = run(tmp_path / "a", Port(reference()), level="modules")
    report = steptape.diff(a, run(tmp_path / "b", Port(reference(), "gelu"), level="modules"))
    assert (report.first.tensor, report.cause) == ("stages.2.bend", "unknown")


def test_the_ranking_has_the_errors_that_numpy_gives(tmp_path):
    values, noise = np.random.default_rng(0).normal(size=(2, 5, 100))
    sizes = {"same": 0, "first": 1e-3, "close": 1e-12, "worst": 0.5, "second": 1e-2}
    for side, factor in (("a", 0), ("b", 1)):
        with steptape.Recorder(tmp_path / side, keep="*") as recorder, recorder.step():
            for name, size in sizes.items():
                recorder.op(name, outputs=values + factor * size * noise)
    expected = {
        name: np.linalg.norm(sizes[name] * noise) / max(map(np.linalg.norm, (values, values + sizes[name] * noise)))
        for name in ("worst", "second", "first")
    }
    report = steptape.diff(tmp_path / "a", tmp_path / "b", close=True)
    assert (report.first.tensor, report.not_close) == ("first", 3)
    assert [tensor.tensor for tensor in report.ranking] == list(expected)
    assert [tensor.error for tensor in report.ranking] == pytest.approx(list(expected.values()), rel=1e-9)
    ranking = steptape_json("diff", tmp_path / "a", tmp_path / "b", "--close", status=1)["ranking"]
    assert [(row["tensor"], row["error"]) for row in ranking] == [(t.tensor, t.error) for t in report.ranking]
    assert steptape.diff(tmp_path / "a", tmp_path / "b").ranking == []
