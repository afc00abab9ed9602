"""Planted NaNs in compiled code, and healthy code that looks like them."""

import contextlib
import inspect
import math

import pytest
import torch
from torch import nn

import steptape
from peers import bugs
from support.commands import steptape_command
from support.models import Calls, line_with, record

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def lines_of(function):
    text, first = inspect.getsourcelines(function)
    return [f"{inspect.getsourcefile(function)}:{first + offset}" for offset in range(len(text))]


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("The log of a negative number", "aten::log"),
        ("0 / 0 in the backward pass of sqrt", "aten::div"),
        ("An Inf that a later op turns into NaN", "aten::exp"),
        ("float16 overflows", "aten::pow"),
        ("A row of attention that is all masked", "aten::sub"),
        ("Adam with eps=0 divides 0 by 0", None),
        ("A weight is NaN before training", None),
        ("No bug: a causal mask of -Inf", None),
    ],
)
def test_the_benchmarks_bugs(path, name, op):
    bug = bugs.BUGS[name]
    workload = bugs._planted(bug)
    workload.model.compile()
    # By default a kernel stays in float32 between its ops, and so that bug makes no Inf.
    like_eager = torch._inductor.config.patch(emulate_precision_casts=True)
    rounding = like_eager if "float16" in name else contextlib.nullcontext()
    with rounding, record(path, workload.model, workload.optimizer, rerunnable=True, keep=()) as recording:
        for _ in range(5):
            recording.log("loss", workload.step())
    trace = steptape.open(path)
    hits, origin = trace.check().hits, trace.why(recompute=True).origin
    if not bug.origin:
        assert (hits, origin) == ([], None)
        return
    if all(parameter.isfinite().all() for parameter in workload.model.parameters()):
        # An older Inductor folds the product with zero away, and does not round to float16 inside a kernel.
        assert (torch.__version__ < "2.16", op in ("aten::div", "aten::pow")) == (True, True)
        assert not {"nan", "inf", "overflow"} & {hit.condition for hit in hits}
        return
    assert (hits[0].scope, hits[0].step) == ("culprit", "initial" if bug.step is None else bug.step)
    assert origin.scope == "culprit"
    if op:
        assert (origin.op_type, origin.source) == (op, lines_of(bug.function)[-1])
    else:
        assert origin.tensor == "culprit.gain"


class Root(nn.Module):
    def forward(self, x, scale):
        return x + (x * scale).square().sum(-1, keepdim=True).sqrt()  # A root of zero has no derivative.


def train(path, model, batches, **options):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    compiled = torch.compile(model)
    with record(path, model, optimizer, keep=(), **options):
        for batch in batches:
            optimizer.zero_grad()
            compiled(*batch).square().mean().backward()
            optimizer.step()
    return steptape.open(path)


def test_a_backward_kernel_that_is_fused_with_its_neighbours(path):
    model = Calls(
        lambda m, x, scale: m.last(m.norm(m.drop(m.root(m.first(x).tanh(), scale)))),
        first=nn.Linear(8, 8),
        root=Root(),
        drop=nn.Dropout(0.2),
        norm=nn.LayerNorm(8),
        last=nn.Linear(8, 2),
    )
    batches = [(torch.randn(4, 8), torch.tensor([[1.0], [1.0], [scale], [1.0]])) for scale in (1.0, 0.0)]
    trace = train(path, model, batches, rerunnable=True)
    (hit,), found = trace.check().hits, trace.why(recompute=True)
    line = line_with(__file__, "has no " + "derivative")
    assert (hit.step, hit.scope, hit.phase, hit.source) == (1, "root", "backward", line)
    assert (found.origin.op_type, found.origin.scope, found.origin.source) == ("aten::div", "root", line)
    assert (found.forward.op_type, found.forward.source) == ("sqrt", line)
    assert "--rerunnable, and pass --recompute" in trace.why().message

    steptape_command("extract", path, "--step", "1", "-o", path.with_name("bug.tape"))
    sent = steptape.open(path.with_name("bug.tape"))
    assert sent.why(recompute=True).origin.source == line
    assert {inner.source_text for op in sent.step(1).ops for inner in op.fused} == {""}


def test_masks_and_discarded_nans_raise_no_alarm(path):
    def forward(m, x):
        h = m.first(x)
        future = torch.ones(6, 6, dtype=torch.bool).triu(1)
        scores = (h @ h.T).masked_fill(future, -math.inf)
        mixed = (scores.softmax(-1) + scores.log_softmax(-1).exp()) @ h
        mixed = nn.functional.scaled_dot_product_attention(*[mixed[None, None]] * 3, attn_mask=~future)[0, 0]
        return m.last(mixed + torch.where(x > 0, x.log(), 0))

    model = Calls(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 2))
    trace = train(path, model, [(torch.randn(6, 8),) for _ in range(3)], rerunnable=True)
    assert any(tensor.summary.negative_inf for tensor in trace.tensors(1) if "fused" in tensor.name)
    assert (trace.check().hits, trace.check().not_recorded) == ([], [])
    assert (trace.rerun(1).mismatched, trace.rerun(1).unverified) == (0, 0)


def test_level_modules_has_the_outputs_that_are_buffers(path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Softplus(), nn.Linear(8, 8), nn.Linear(8, 2))
    batches = [(torch.randn(4, 8),), (torch.full((4, 8), math.inf),)]
    trace = train(path, model, batches, level="modules")
    outputs = [op.name for op in trace.step(0).ops if op.kind == "output" and op.outputs]
    assert outputs[-4:] == ["1", "2", "3", "Sequential"]
    assert trace.tensor("2", 1).summary.nan > 0


def test_a_dropout_that_was_fused_away_still_shows_its_mode(path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh(), nn.Linear(8, 2))
    optimizer, compiled = torch.optim.SGD(model.parameters(), lr=0.01), torch.compile(model)
    with record(path, model, optimizer):
        for step in range(12):
            optimizer.zero_grad()
            compiled(torch.randn(4, 8)).square().mean().backward()
            optimizer.step()
            if step == 3:
                model.eval()
                with torch.no_grad():
                    compiled(torch.randn(4, 8))
    assert [(hit.condition, hit.step) for hit in steptape.open(path).check().hits] == [("wrong_mode", 4)]


class Nested(nn.Module):
    def __init__(self, offset):
        super().__init__()
        self.fc = nn.Linear(8, 8)
        self.register_buffer("offset", torch.tensor(offset))

    @torch.compiler.nested_compile_region
    def forward(self, x):
        return (self.fc(x).square() + self.offset).log()


def test_blocks_that_share_a_nested_region_keep_their_names(path):
    model = nn.Sequential(nn.Linear(8, 8), Nested(1.0), Nested(-9.0), Nested(1.0))
    trace = train(path, model, [(torch.randn(4, 8),)])
    assert trace.check().hits[0].scope == "2"
    ops = {op.name: op for op in trace.step(0).ops}
    for block in "123":
        (product,) = ops[f"{block}.fc.weight.grad"].inputs
        assert ops[product].scope == block


class Rms(nn.Module):
    def forward(self, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


class Angle(nn.Module):
    def forward(self, x):
        return x.acos()


def test_an_op_with_an_epsilon_is_less_likely_than_one_without(path):
    model = nn.Sequential(nn.Linear(8, 8), Rms(), Angle(), Rms(), nn.Linear(8, 2))
    trace = train(path, model, [(torch.randn(4, 8),)], rerunnable=True)
    assert trace.check().hits[0].scope == "2"
    assert "The op is in 2." in trace.why(recompute=True).message


def test_a_validation_in_training_mode(path):
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Dropout(0.3), nn.Linear(16, 4))
    optimizer, compiled = torch.optim.SGD(model.parameters(), lr=0.01), torch.compile(model)
    with record(path, model, optimizer, keep=()):
        for step in range(10):
            optimizer.zero_grad()
            compiled(torch.randn(8, 8)).square().mean().backward()
            optimizer.step()
            for _ in range(3 * (step == 4)):
                with torch.no_grad():
                    nn.functional.mse_loss(compiled(torch.randn(8, 8)), torch.zeros(8, 4)).item()
    (hit,) = steptape.open(path).check().hits
    assert (hit.condition, "validated in training mode" in hit.message) == ("wrong_mode", True)


def test_diff_holds_a_compiled_run_to_an_eager_one_by_its_modules(tmp_path):
    for name, scale in (("eager", 1), ("compiled", 1), ("other", 1.1)):
        torch.compiler.reset()  # Dynamo has no guard on a module's hooks.
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 20), nn.GELU(), Rms(), nn.Linear(20, 16), nn.Linear(16, 2))
        model[3].register_forward_hook(lambda _, __, output, scale=scale: output * scale)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with record(tmp_path / name, model, optimizer):
            (model if name == "eager" else torch.compile(model))(torch.randn(8, 8)).square().mean().backward()
            optimizer.step()
    assert steptape.diff(tmp_path / "eager", tmp_path / "compiled", rtol=1e-3, atol=1e-5).equal
    assert steptape.diff(tmp_path / "eager", tmp_path / "other", rtol=1e-3, atol=1e-5).first.scope in ("3", "4")
