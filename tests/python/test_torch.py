"""What both levels record, and what they leave alone."""

import copy
import pickle
import signal
import sys
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import steptape
import steptape.torch
import workloads
from steptape.torch._capture import portable_summary
from support.models import Calls, module_names, record, small_model, train_step
from support.reports import assert_clean

pytestmark = pytest.mark.usefixtures("level")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("make", [workloads.gpt, workloads.mlp])
@pytest.mark.slow
def test_recording_changes_no_bit(path, make, autocast, level):
    def run(enabled):
        workload = make()
        with record(path, workload.model, workload.optimizer, keep=None, enabled=enabled):
            losses = [workload.step(autocast=autocast).detach() for _ in range(4)]
        parameters = list(workload.model.parameters())
        return [*losses, *parameters, *(p.grad for p in parameters), torch.get_rng_state()]

    assert all(torch.equal(on, off) for on, off in zip(run(True), run(False), strict=True))
    trace = steptape.open(path)
    assert trace.attempts[0].environment["torch.level"] == level
    assert_clean(trace.check())


def test_each_value_is_as_it_was_when_produced(path):
    model, optimizer = small_model()
    first, x = model[0], torch.randn(5, 3)
    initial, before_relu = first.weight.detach().clone(), first(x).detach()
    with record(path, model, optimizer) as rec:
        loss = model(x).sum()
        line = sys._getframe().f_lineno - 1
        loss.backward()
        gradient = first.weight.grad.clone()
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()
        rec.log("loss", loss)
        rec.log("batch", x)
        updated = first.weight.detach().clone()
        with torch.no_grad():
            first.weight.clamp_(min=0)  # Before the next forward call, so still in this step.
    trace = steptape.open(path)
    expected = {
        "input.0": x,
        "0": before_relu,
        "1": before_relu.relu(),
        "0.weight.grad": gradient,
        "0.weight": updated,
        "0.weight.written": first.weight,
        "loss": loss,
        "batch": x,
    }
    for name, value in expected.items():
        np.testing.assert_array_equal(trace.tensor(name, 0).values(), value.detach(), err_msg=name)
    np.testing.assert_array_equal(trace.tensor("0.weight", "initial").values(), initial)
    assert trace.tensor("0.weight", 0).change.abs_max == pytest.approx((updated - initial).abs().max().item())
    lines = (f"{__file__}:{line}", "loss = model(x).sum()") * 2
    assert trace.tensor("0", 0).place == steptape.Place(0, 0, 0, "0", 0, "Linear", "0", "forward", *lines, "")


def test_summaries_do_not_depend_on_torchs_thread_count(tmp_path):
    x, before, summaries = torch.randn(1_000_003), torch.get_num_threads(), []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        with record(tmp_path / str(threads), model := nn.Identity(), keep=None):
            model(x)
        summaries.append(steptape.open(tmp_path / str(threads)).tensor("Identity", 0).summary)
    torch.set_num_threads(before)
    assert summaries[0] == summaries[1]


def test_at_level_modules_edges_cross_the_code_between_modules(path):
    model = Calls(
        lambda m, *, x: m.out(m.a(x) * 2 + m.b(x).sin()) @ m.a.weight, a=nn.Linear(2, 2), b=nn.Tanh(), out=nn.GELU()
    )
    with record(path, model, level="modules"):
        model(x=torch.ones(1, 2, requires_grad=True))
    inputs = {op.name: set(op.inputs) for op in steptape.open(path).step(0).ops}
    assert inputs == {
        "input.x": set(),
        "a": {"input.x", "a.weight", "a.bias"},
        "b": {"input.x"},
        "out": {"a", "b"},
        "Calls": {"out", "a.weight"},
    }


def test_parameters_that_only_the_optimizer_knows_and_bad_initial_values(path):
    model, optimizer = small_model()
    optimizer.add_param_group({"params": [nn.Parameter(torch.tensor(torch.nan))]})
    with record(path, model, optimizer):
        train_step(model, optimizer)
    first = steptape.open(path).check().hits[0]
    assert (first.step, first.tensor) == ("initial", "optimizer0.group1.param0")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_odd_outputs_are_recorded_or_skipped(path):
    @dataclass
    class Box:
        inside: object

    x = torch.tensor([[1.0, -2.0]])
    readable = [
        x.bfloat16(),
        x.to(torch.float8_e5m2),
        x.expand(3, 2),
        x.T,
        (x * 1j).conj(),
        (x * 1j).conj().imag,
        x[:0],
        x > 0,
    ]
    unreadable = [
        x.to_sparse(),
        x.to_sparse_csr(),
        x.to("meta"),
        torch.nested.nested_tensor([x, x]),
        x.to(torch.complex32),
        torch.nested.nested_tensor([x, x], layout=torch.jagged),
        torch._efficientzerotensor(2),
        x.to_mkldnn(),
        x.clone()[0, 1:],
    ]
    unreadable[-1].untyped_storage().resize_(0)
    model = Calls(
        lambda m: (m.silent(), {"a": Box(readable), "b": [None, "text", unreadable]}), silent=Calls(lambda m: None)
    )
    with record(path, model):
        model()
    trace = steptape.open(path)
    tensors = trace.tensors(0)
    assert module_names(trace, 0) == ["silent", "Calls"]
    assert [tensor.has_summary for tensor in tensors] == [True] * len(readable) + [False] * len(unreadable)
    for tensor, value in zip(tensors, readable, strict=False):
        assert tensor.values().astype(complex).tolist() == value.to(torch.complex128).tolist()


def test_function_transforms_pass_through(path):
    model, _ = small_model()
    x = torch.randn(2, 3)
    expected = torch.func.vmap(torch.func.jacrev(model))(x)
    with record(path, model):
        assert torch.equal(torch.func.vmap(torch.func.jacrev(model))(x), expected)
    assert not steptape.open(path).tensor("0", 0).has_summary


def test_tied_lazy_frozen_and_sparse_parameters_and_buffers(path):
    model = nn.Sequential(
        nn.Embedding(4, 4, sparse=True), nn.LazyLinear(4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 4)
    )
    model[4].weight = model[3].weight
    model[4].bias.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())
    with record(path, model, optimizer):
        for _ in range(2):
            model(torch.tensor([0, 1])).sum().backward()
            optimizer.step()
            model[4].bias.requires_grad_(True)
    trace = steptape.open(path)
    assert {tensor.name for tensor in trace.tensors(1, "parameters")} == dict(model.named_parameters()).keys()
    assert [len(trace.tensors(step, "gradients")) for step in trace.steps] == [7, 8]
    assert trace.tensor("2.num_batches_tracked", 1).values() == 2
    lazy = trace.tensor("1.weight", "initial")
    assert not lazy.has_summary or lazy.shape == (0,)
    assert trace.tensor("1.weight", 0).shape == (4, 4)
    with pytest.raises(steptape.NotRecorded, match="sparse"):
        trace.tensor("0.weight.grad", 0).values()


def test_the_model_is_left_as_it_was(path):
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True).eval()
    x, pickled = torch.randn(2, 3, 8), pickle.dumps(layer)
    with record(path, layer), torch.no_grad():
        output = weakref.ref(layer(x))
        assert output() is None
        assert len(pickle.dumps(layer)) == len(pickled)
        copy.deepcopy(layer)(x)
    layer(x).sum().backward()
    trace = steptape.open(path)
    assert (trace.steps, module_names(trace, 0)) == (
        [0],
        ["TransformerEncoderLayer"],
    )  # On its fused path, it calls no child.
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize("how", ["before", "after", "in place"])
def test_a_compiled_model_stays_one_graph(path, how):
    torch.compiler.reset()
    model, optimizer = small_model()
    model, graphs = Calls(lambda m, x: m.body(x), body=model), []
    options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
    compiled = model if how == "in place" else torch.compile(model, **options)
    if how == "in place":
        model.compile(**options)
    with record(path, compiled if how == "before" else model, optimizer):
        for _ in range(3):
            train_step(compiled, optimizer)
    trace = steptape.open(path)
    assert (len(graphs), trace.steps) == (1, [0, 1, 2])
    assert module_names(trace, 2) == ["body.0", "body.1", "body.2", "body", "Calls"]
    np.testing.assert_array_equal(trace.tensor("body.0.weight.grad", 2).values(), model.body[0].weight.grad)


def test_ddp_adds_nothing_to_names(path, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, optimizer = small_model()
        wrapped = nn.parallel.DistributedDataParallel(model)
        with record(path, {"student": wrapped}, optimizer):
            train_step(wrapped, optimizer)
    finally:
        torch.distributed.destroy_process_group()
    assert module_names(steptape.open(path), 0) == ["student.0", "student.1", "student.2", "student"]


def test_wrong_arguments_raise_at_the_start(path):
    model, optimizer = small_model()
    for arguments, options, message in [
        ([optimizer], {}, "must be a torch.nn.Module"),
        ([model, model], {}, "must be a torch.optim.Optimizer"),
        ([model], {"level": "everything"}, "level is 'everything'"),
    ]:
        with pytest.raises(ValueError, match=message):
            record(path, *arguments, **options)
    assert not path.exists()


def test_inference_reads_large_weights_only_now_and_then(path):
    model = nn.Linear(4096, 3072)  # Just over 48 MiB.
    with record(path, model, keep=None), torch.no_grad():
        for _ in range(9):
            model(torch.ones(4096))
    trace = steptape.open(path)
    assert [step for step in trace.steps if trace.tensors(step, "parameters")] == [0, 4, 8]


def test_include_and_exclude(path):
    model, optimizer = small_model()
    with record(path, model, optimizer, include=["0*", "2*"], exclude="gradients") as rec:
        train_step(model, optimizer)
        rec.log("late", torch.ones(2))
    trace = steptape.open(path)
    read = {name: trace.tensor(name, 0).has_summary for name in ("0", "1", "2.bias", "2.bias.grad", "late")}
    assert read == {"0": True, "1": False, "2.bias": True, "2.bias.grad": False, "late": True}
    with pytest.raises(steptape.NotRecorded, match="include or exclude"):
        trace.tensor("1", 0).values()


def test_batch_shapes_may_vary(path):
    model, optimizer = small_model()
    with record(path, model, optimizer):
        for rows in (5, 1, 0, 9):
            model(torch.randn(rows, 3)).sum().backward()
            optimizer.step()
    trace = steptape.open(path)
    assert [trace.tensor("1", step).shape for step in trace.steps] == [(5, 4), (1, 4), (0, 4), (9, 4)]


def test_a_storage_that_is_too_small_and_a_write_that_no_op_made(path):
    def forward(module):
        x = torch.zeros(4)
        x.numpy()[:] = 7
        return module.dropout(x)

    model = Calls(forward, dropout=nn.Dropout(0))
    model.register_buffer("shrunk", torch.ones(1 << 22))
    model.shrunk.untyped_storage().resize_(4)
    with record(path, model):
        model()
    trace = steptape.open(path)
    assert (trace.tensor("dropout", 0).summary.max, trace.tensor("shrunk", 0).has_summary) == (7, False)


@pytest.mark.parametrize("raised", [SystemExit, TimeoutError])
def test_the_exception_of_a_signal_handler_reaches_the_loop(path, monkeypatch, raised):
    def handler(*_):
        raise raised

    def interrupted_once(*_):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGUSR1)

    model, before = nn.ReLU(), signal.signal(signal.SIGUSR1, handler)
    with record(path, model, strict=False, keep=None, force_device_path=True):
        monkeypatch.setattr(portable_summary, "summary_rows", interrupted_once)
        with pytest.raises(raised):
            model(torch.ones(1))
    signal.signal(signal.SIGUSR1, before)
    with pytest.raises(steptape.NotRecorded, match=f"reading it raised {raised.__name__}"):
        steptape.open(path).tensor("input.0", 0).values()


def test_a_lazy_parameter_is_not_recorded_until_it_is_initialised(path, level):
    model = nn.LazyLinear(2)
    with record(path, model, optimizer := torch.optim.SGD(model.parameters(), lr=0.1)):
        train_step(model, optimizer)
    with pytest.raises(steptape.NotRecorded, match="not initialised yet"):
        steptape.open(path).tensor("weight", "initial").values()
    np.testing.assert_array_equal(steptape.open(path).tensor("weight", 0).values(), model.weight.detach())
