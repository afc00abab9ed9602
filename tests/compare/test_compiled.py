"""Eager against compiled."""

import copy

import pytest
import torch
from torch import nn
from torch._inductor import config
from torch._inductor.codegen import cpp

from compare.implementations import llama, logits_and_gradients, text, trained_looking
from support.comparing import assert_blames, assert_same, compare_calls

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


class Gated(nn.Module):
    def __init__(self, share=0.0):
        super().__init__()
        self.inner, self.norm, self.outer = nn.Linear(12, 24), nn.LayerNorm(12), nn.Linear(12, 5)
        self.drop, self.gain = nn.Dropout(share), 0.3

    def forward(self, x):
        gate, value = self.inner(x).chunk(2, -1)
        mixed = torch.relu(gate) * value / 7
        mixed = mixed + self.gain * x
        return self.outer(self.drop(self.norm(mixed)))


def with_gradients(model, x, autocast=False):
    def call():
        with torch.autocast("cpu", enabled=autocast):
            y = model(x)
        y.float().square().mean().backward()
        return y

    return call


@pytest.mark.parametrize(("backend", "autocast"), [("inductor", False), ("inductor", True), ("aot_eager", False)])
def test_one_model_eager_and_compiled(tmp_path, backend, autocast):
    model, x = trained_looking(Gated()), torch.randn(9, 12)
    report = compare_calls(
        tmp_path, with_gradients(model, x), with_gradients(torch.compile(model, backend=backend), x, autocast)
    )
    assert_same(report)
    assert "the gradients of step 0" in [result.name for result in report.results]
    assert any(row.name.endswith("inner") for row in report.profile)


def test_a_bug_inside_a_fused_kernel_gets_its_own_line(tmp_path):
    model, x = trained_looking(Gated()), torch.randn(9, 12)
    wrong = copy.deepcopy(model)
    wrong.gain = 0.3001
    report = compare_calls(tmp_path, with_gradients(model, x), torch.compile(lambda: wrong(x)))
    assert_blames(report, "self.gain * x")
    assert (report.constants[0].a, report.constants[0].b) == ("0.3", "0.3001")


def test_a_compiled_llama(tmp_path):
    ids = text(2, 7)
    assert_same(
        compare_calls(
            tmp_path, logits_and_gradients(llama("eager"), ids), logits_and_gradients(torch.compile(llama()), ids)
        )
    )


def test_a_miscompiled_kernel_is_different_though_its_ops_are_right(tmp_path):
    model, x = trained_looking(Gated()), torch.randn(9, 12)
    with config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
        report = compare_calls(tmp_path, with_gradients(model, x), with_gradients(torch.compile(model), x))
    assert_blames(report, "torch.relu(gate)")
    assert report.gap < 1e-12 < 0.01 < report.error
    assert "does not compute what its ops say" in report.message


@pytest.mark.parametrize(("gain", "outcome"), [(1.0, "equivalent"), (1.00004, "unverified"), (1.001, "different")])
def test_a_kernel_that_is_a_little_off_is_never_equivalent(tmp_path, monkeypatch, gain, outcome):
    monkeypatch.setattr(cpp.CppVecOverrides, "erf", staticmethod(lambda x: f"({x}.erf() * decltype({x})({gain}))"))
    with config.patch(fx_graph_cache=False):
        report = compare_calls(tmp_path, torch.erf, torch.compile(lambda x: x.erf()), torch.randn(32, 64))
    assert (report.reason or report.verdict) == outcome, report


def test_a_default_that_follows_the_dtype_inside_a_graph(tmp_path):
    low_rank = torch.randn(9, 2) @ torch.randn(2, 6)
    assert_same(compare_calls(tmp_path, torch.linalg.pinv, torch.compile(lambda x: torch.linalg.pinv(x)), low_rank))


def test_a_constant_that_the_compiler_folds(tmp_path):
    def scaled(factor):
        return lambda x: (x * (torch.ones(12, dtype=x.dtype) / factor)).sum(0)

    x = torch.randn(9, 12)
    report = compare_calls(tmp_path / "1", scaled(3), torch.compile(scaled(3)), x)
    assert (report.verdict, report.resolution < 1e-6) == ("equivalent", True), report
    assert "Only B has constants that the compiler folded" in str(report)
    assert compare_calls(tmp_path / "2", scaled(3.0001), torch.compile(scaled(3)), x).verdict == "different"
    assert compare_calls(tmp_path / "3", scaled(3), torch.compile(scaled(3)), x.bfloat16()).reason == "rounded_input"


@pytest.mark.parametrize("decay", [0.9, 0.8])
def test_a_compiled_average_of_the_weights(tmp_path, decay):
    model, x = Gated(), torch.randn(9, 12)

    def averaging(decay, wrap):
        averages = [each.detach().cos() for each in model.parameters()]

        def update(weights):
            for average, weight in zip(averages, weights, strict=True):
                average.lerp_(weight, 1 - decay)

        return lambda: (model(x), wrap(update)([each.detach() for each in model.parameters()]))[0]

    report = compare_calls(tmp_path, averaging(0.9, lambda f: f), averaging(decay, torch.compile))
    assert report.verdict == ("equivalent" if decay == 0.9 else "different"), report


@pytest.mark.parametrize("falls_back", [False, True])
def test_dropout(tmp_path, falls_back):
    model, x = trained_looking(Gated(0.3)).train(), torch.randn(9, 12)
    with config.patch(fallback_random=falls_back):
        report = compare_calls(tmp_path, with_gradients(model, x), with_gradients(torch.compile(model), x))
    if falls_back:
        assert_same(report)
    else:
        assert (report.verdict, report.reason) == ("undecided", "random"), report
