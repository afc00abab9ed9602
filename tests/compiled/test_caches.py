"""Graphs from a cache have today's names and lines, also for a real Llama."""

import contextlib
import runpy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.utils.checkpoint import checkpoint

import steptape
from steptape.torch._capture.probe_library import load
from support.models import record

pytestmark = pytest.mark.slow

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x).exp()
        return self.second(hidden).sqrt()
"""


@pytest.fixture
def caches(tmp_path, monkeypatch):
    """Both are empty. Calling it takes Steptape's away again."""
    assert load() is None
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    folders = (tmp_path / f"steptape-{number}" for number in range(9))

    def forget_notes():
        monkeypatch.setenv("STEPTAPE_CACHE", str(next(folders)))

    forget_notes()
    return forget_notes


def train(path, model, loss_of, **options):
    """Returns the trace, and whether all graphs came from Inductor's cache."""
    torch.compiler.reset()
    counters.clear()
    optimizer, compiled = torch.optim.SGD(model.parameters(), lr=0.01), torch.compile(model)
    with record(path, model, optimizer, **options) if path else contextlib.nullcontext():
        loss_of(compiled).backward()
        optimizer.step()
    return path and steptape.open(path), not counters["inductor"]["fxgraph_cache_miss"]


def kernels_of(trace):
    """With the products and the other fallback ops, which is all that the compiled graphs launch."""
    ops = trace.step(0).ops
    return [op for op in ops if "::" in op.op_type and op.outputs and op.name != "ones_like-0"]


@pytest.mark.parametrize("has_notes", [True, False])
def test_an_edited_script_never_gets_a_stale_line_or_name(tmp_path, caches, has_notes):
    def run(name, text):
        (tmp_path / f"{name}.py").write_text(text)
        model = runpy.run_path(str(tmp_path / f"{name}.py"))["Net"]()
        return train(tmp_path / name, model, lambda run: run(torch.ones(4, 8)).nansum())

    run("old", MODEL)
    if not has_notes:
        caches()
    trace, was_cached = run("new", "\n" * 20 + MODEL.replace("second", "later"))
    assert was_cached
    ops = [op for op in kernels_of(trace) if op.name.startswith(("Net/", "first/", "later/"))]
    places = [*ops, *(inner for op in ops for inner in op.fused)]
    assert {op.scope for op in ops} == {"", "first", "later"}
    lines = {f"{tmp_path}/new.py:31": "hidden = self.first(x).exp()"}
    lines |= {f"{tmp_path}/new.py:32": "return self.later(hidden).sqrt()"} if has_notes else {"": ""}
    assert {place.source: place.source_text for place in places} == lines


class UsesItsBatchTwice(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        return self.fc(x) * x.sqrt()


def test_an_op_on_the_batch_is_not_put_in_a_module_that_reads_the_batch_on_that_line(tmp_path, caches):
    train(None, UsesItsBatchTwice(), lambda run: run(torch.ones(4, 8)).sum())
    caches()
    trace, was_cached = train(tmp_path / "run", UsesItsBatchTwice(), lambda run: run(-torch.ones(4, 8)).sum())
    hit = trace.check().hits[0]
    assert (was_cached, hit.scope) == (True, "")
    assert ("sqrt", "") in [(inner.op_type, inner.scope) for op in kernels_of(trace) for inner in op.fused]


class CheckpointedDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.head = nn.Linear(8, 16), nn.Linear(16, 4)
        self.block = nn.Sequential(nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 16), nn.Dropout(0.1), nn.LayerNorm(16))

    def forward(self, x):
        return self.head(checkpoint(self.block, self.fc(x), use_reentrant=False))


def test_a_buffer_whose_node_is_a_guess_makes_no_later_kernel_wrong(tmp_path, caches):
    def loss_of(run):
        return run(torch.randn(2, 3, 8)).square().mean()

    train(None, CheckpointedDropout(), loss_of)
    caches()
    trace, was_cached = train(tmp_path / "run", CheckpointedDropout(), loss_of, rerunnable=True)
    report = trace.rerun(0)
    assert (was_cached, report.mismatched, len(report.wrong_kernels)) == (True, 0, 0), report.message
    assert report.verified > 0


def test_a_llama_has_its_kernels_in_their_modules(tmp_path, caches):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    settings = transformers.LlamaConfig(vocab_size=100, num_hidden_layers=4, use_cache=False, **sizes)
    tokens, mask = torch.arange(32).view(2, 16), (torch.arange(32) < 29).view(2, 16)

    def run(name):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(settings)
        return train(tmp_path / name, model, lambda run: run(tokens, attention_mask=mask, labels=tokens).loss)

    (cold, was_cached), warm = run("cold"), run("warm")
    caches()
    foreign = run("foreign")
    assert (was_cached, warm[1], foreign[1]) == (False, True, True)
    expected = [(op.scope, op.source) for op in kernels_of(cold)]
    for trace in (cold, warm[0], foreign[0]):
        kernels = kernels_of(trace)
        assert sum(bool(op.scope) for op in kernels) >= 0.95 * len(kernels)
        assert all(op.name.startswith("LlamaForCausalLM/") for op in kernels if not op.scope)  # Those of the loss.
        assert [(op.scope, op.source) for op in kernels] == expected
        for op in kernels:  # A product is in the module whose weight it reads.
            weights = [name for name in op.inputs if name.endswith("_proj.weight")]
            assert not weights or weights == [f"{op.scope}.weight"]
        assert all(op.user_source.startswith(__file__) and "transformers" in op.source for op in kernels)


def test_a_graph_with_kernels_that_cannot_be_read_is_one_op(path, capfd):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
    with config.patch(cpp_wrapper=True):
        trace, _ = train(path, model, lambda run: run(torch.ones(4, 8)).sum(), rerunnable=True)
    forward, backward = (op for op in trace.step(0).ops if op.op_type == "compiled")
    assert forward.arguments.startswith("unknown_kernels=")
    assert (set(forward.inputs), backward.forward) == ({"input.0", "0.weight", "0.bias"}, forward.name)
    assert trace.tensor(forward.name, 0).summary == trace.tensor("Sequential", 0).summary
    assert "a compiled graph is recorded as one op" in capfd.readouterr().err
    report = trace.rerun(0)
    assert ([(op.op_type, op.count) for op in report.unsupported_ops], report.mismatched) == ([("compiled", 2)], 0)


def test_a_model_that_was_compiled_before_the_import(tmp_path):
    script = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
optimizer, compiled = torch.optim.SGD(model.parameters(), lr=0.1), torch.compile(model)
compiled(torch.ones(4, 8)).sum().backward()
import steptape.torch
with steptape.torch.record("run", model, optimizer, strict=True, rerunnable=True):
    compiled(torch.ones(4, 8)).sum().backward()
    optimizer.step()
assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    trace = steptape.open(tmp_path / "run")
    kernel = next(op for op in trace.step(0).ops if op.op_type == "inductor::fused")
    assert (kernel.name, kernel.source, kernel.fused[0].op_type) == ("Sequential/fused-0", "", "tanh")
    assert (trace.rerun(0).mismatched, trace.rerun(0).unverified) == (0, 0)
