"""`rerun` names a kernel that is wrong, and none that only rounds differently."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch._inductor import config, lowering

import steptape
from steptape.torch._rerun import graph_ops, ops
from support.commands import steptape_command, steptape_json
from support.models import Calls, line_with, record

pytestmark = pytest.mark.slow


def train(path, model, inputs, *, dtype=None, keep=()):
    torch.compiler.reset()
    optimizer, compiled = torch.optim.SGD(model.parameters(), lr=0.01), torch.compile(model)
    with record(path, model, optimizer, rerunnable=True, keep=keep):
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = compiled(inputs).float().square().mean()
            loss.backward()
            optimizer.step()
    return steptape.open(path)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def mlp(activation):
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), activation, nn.Linear(32, 4))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_inductors_own_faulty_relu(path, dtype):
    with config.patch({"cpp.inject_relu_bug_TESTING_ONLY": "accuracy"}):
        train(path, mlp(nn.ReLU()), torch.randn(8, 16), dtype=dtype)
    report = steptape_json("rerun", path, status=1)
    (wrong,) = report["wrong_kernels"]
    assert (wrong["scope"], wrong["phase"], [op["op_type"] for op in wrong["fused"]]) == ("3", "forward", ["relu"])
    assert wrong["error"] > 4 * wrong["tolerance"]
    assert report["first"]["tensor"] == wrong["tensor"]
    assert f"The compiled kernel {wrong['kernel']} is wrong" in steptape_command("rerun", path, status=1).stdout


def smallest_angle(m, x):
    angle = torch.atan2(m.y(x), m.x(x))
    return angle.amin(1)  # Its derivative compares for equality.


def test_a_backward_kernel_that_recomputes_with_other_rounding(path):
    """As in pytorch/pytorch#186799. Whether it happens depends on the processor, so eager gradients decide."""
    model, inputs = Calls(smallest_angle, x=nn.Linear(8, 3), y=nn.Linear(8, 3)), torch.randn(64, 8)
    (expected,) = torch.autograd.grad(model(inputs).square().mean(), model.x.weight)
    trace = train(path, model, inputs, keep="gradients")
    is_miscompiled = not np.allclose(trace.tensor("x.weight.grad", 0).values(), expected, rtol=1e-3, atol=1e-6)
    named = [(wrong.phase, wrong.source) for wrong in trace.rerun(0).wrong_kernels]
    assert named == [("backward", line_with(__file__, "compares for " + "equality"))] * is_miscompiled


@pytest.fixture
def faulty_lowering(monkeypatch):
    def install(op, replacement):
        monkeypatch.setitem(lowering.lowerings, op, replacement(lowering.lowerings[op]))

    with config.patch(force_disable_caches=True):
        yield install


def test_an_error_of_one_in_a_thousand(path, faulty_lowering):
    faulty_lowering(torch.ops.aten.erf.default, lambda erf: lambda x: lowering.mul(erf(x), 1.003))
    trace = train(path, mlp(nn.GELU()), torch.randn(8, 16))
    assert trace.rerun(0).wrong_kernels[0].scope == "3"


def test_kept_values_show_numbers_in_the_wrong_places(path, faulty_lowering):
    faulty_lowering(torch.ops.aten.sigmoid.default, lambda sigmoid: lambda x: lowering.rev(sigmoid(x), [0]))
    wrong = train(path, mlp(nn.Sigmoid()), torch.randn(8, 16), keep="*").rerun(0).wrong_kernels[0]
    assert (wrong.scope, wrong.compared) == ("3", "values")


def test_why_suspects_a_kernel_whose_ops_make_no_nan(path, faulty_lowering):
    faulty_lowering(torch.ops.aten.sigmoid.default, lambda _: lowering.sqrt)
    trace = train(path, mlp(nn.Sigmoid()), torch.randn(8, 16))
    assert "the compiled kernel may be wrong" in trace.why(recompute=True).message
    assert [(wrong.scope, wrong.error) for wrong in trace.rerun(0).wrong_kernels] == [("3", np.inf)]


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 8), nn.Parameter(torch.randn(8, 32))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        return x * (weights[..., None] * self.experts[chosen]).sum(-2)


def healthy_models():
    images = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3))
    encoder = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 4))
    return {
        "images": (images, torch.randn(4, 3, 16, 16)),
        "encoder": (encoder, torch.randn(4, 12, 16)),
        "routed": (mlp(Routed()), torch.randn(256, 16)),
    }


@pytest.mark.parametrize(("name", "dtype"), [("images", None), ("encoder", torch.bfloat16), ("routed", torch.bfloat16)])
def test_rounding_is_no_miscompile(path, name, dtype):
    trace = train(path, *healthy_models()[name], dtype=dtype)
    report = trace.rerun([0, 1], dtype="float64")
    assert (report.mismatched, report.wrong_kernels, report.unsupported) == (0, [], 0)
    assert report.close > 2 * (report.unchecked + report.unverified)
    assert any(error.op_type == "inductor::fused" and error.error > 0 for error in report.errors)
    assert "bit for bit:" not in steptape_command("rerun", path, status=3 if report.unverified else 0).stdout


def test_a_custom_op_stands_in_and_the_kernels_after_it_are_checked(path):
    @torch.library.custom_op("compiled_test::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + float(np.random.rand())

    noisy.register_fake(torch.empty_like)
    noisy.register_autograd(lambda _, gradient: gradient)
    model = Calls(lambda m, x: noisy(m.fc(x).erf()).sin(), fc=nn.Linear(16, 16))
    trace = train(path, model, torch.randn(8, 16))
    report = trace.rerun(1)
    assert [(op.op_type, op.reason) for op in report.unsupported_ops] == [("compiled_test::noisy", "it is a custom op")]
    assert (report.mismatched, report.unverified, report.unchecked) == (0, 0, 1)
    np.testing.assert_array_equal(trace.tensor("fc.weight.grad", 1).values(recompute=True), model.fc.weight.grad)


@pytest.mark.parametrize(
    "node",
    [
        '["aten.from_file.default", ["/etc/passwd"], {}]',
        '["aten._reshape_alias.default", [[], [9], [9]], {}]',
        '["aten.gelu.default", [[]], {"approximate": "a path/or so"}]',
        '["higher_order.triton_kernel_wrapper_mutation", [], {}]',
        '["python.eval", ["1"], {}]',
        '["python.Mult", ["text", 9], {}]',
        '["getitem", ["text", 0], {}]',
        '["prims.inductor_cvt_e8m0_rceil.default", [], {}]',
    ],
)
def test_a_stored_graph_can_call_only_tensor_ops(node):
    with pytest.raises(ops.Refused):
        graph_ops.call(*json.loads(node))
    with pytest.raises(ops.Refused):
        graph_ops.constant("torch", "load")


def test_a_custom_op_that_writes_in_place_is_no_miscompile(path):
    @torch.library.custom_op("compiled_test::scale_into", mutates_args=["out"])
    def scale_into(x: torch.Tensor, out: torch.Tensor) -> None:
        out.mul_(3).add_(x)

    def forward(m, x):
        out = x.cos()
        scale_into(x, out)
        return m.fc(out + 1).sin()

    report = train(path, Calls(forward, fc=nn.Linear(16, 16)), torch.randn(8, 16)).rerun(1)
    assert [(op.op_type, op.bridged) for op in report.unsupported_ops] == [("compiled_test::scale_into", True)]
    assert (report.mismatched, report.unverified) == (0, 0)


def test_a_branch_that_cannot_be_executed_is_not_called_verified(path):
    def forward(m, x):
        return m.last(torch.cond(x.sum() > 0, torch.sin, torch.cos, [m.first(x)]))

    train(path, Calls(forward, first=nn.Linear(16, 16), last=nn.Linear(16, 2)), torch.randn(8, 16))
    report = steptape_json("rerun", path, status=3)
    assert {(op["op_type"], op["reason"], op["bridged"]) for op in report["unsupported_ops"]} == {
        ("higher_order::cond", "it runs a graph of its own", False)
    }


def test_a_transposed_square_buffer_is_no_miscompile(path):
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16))
    report = train(path, model, torch.randn(2, 8, 16), dtype=torch.bfloat16, keep=("*",)).rerun(0)
    assert (report.mismatched, report.unverified) == (0, 0), report.message


def test_dropout_hides_no_error(path, faulty_lowering):
    faulty_lowering(torch.ops.aten.erf.default, lambda erf: lambda x: lowering.mul(erf(x), 1.02))
    trace = train(path, nn.Sequential(nn.Dropout(0.3), mlp(nn.GELU())), torch.randn(8, 16))
    assert trace.rerun(0).wrong_kernels[0].scope == "1.3"


class Stateful(nn.Module):
    """A queue with a pointer, a new tensor that is filled by index, and a buffer that is read and then updated."""

    def __init__(self):
        super().__init__()
        self.fc = nn.utils.parametrizations.spectral_norm(nn.Linear(16, 16))
        self.register_buffer("queue", torch.zeros(32, 16))
        self.register_buffer("count", torch.zeros((), dtype=torch.long))

    def forward(self, x):
        y = self.fc(x) * (self.count + 1)
        self.queue.index_copy_(0, (self.count + torch.arange(8)) % 32, y.detach())
        self.count += 8
        return torch.zeros(9, 16).index_add_(0, torch.arange(8) // 2, y) + torch.fft.rfft(y).abs().sum()


def test_writes_in_place_are_no_miscompile(path):
    report = train(path, Stateful(), torch.randn(8, 16)).rerun([0, 1])
    assert (report.mismatched, report.unverified, report.unsupported) == (0, 0, 0), report.message
