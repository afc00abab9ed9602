"""Whatever a step does, its recipe reproduces it, or names what it cannot."""

import ctypes

import numpy as np
import pytest
import torch
from torch import nn

import steptape
import steptape.torch
from python.reruns import assert_exact, dropout_model, record, train
from support.commands import steptape_command
from support.models import Calls, train_step


def poke(tensor):
    """Writes to it as a kernel of an extension would."""
    ctypes.c_float.from_address(tensor.data_ptr()).value = 0.25


class NumpySquare(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 2)

    @staticmethod
    def backward(context, gradient):
        return torch.from_numpy(2 * gradient.numpy() * context.saved_tensors[0].detach().numpy())


def test_views_aliases_and_what_enters_from_outside(path):
    own_generator, table, carried = torch.Generator().manual_seed(1), torch.randn(3_000_000), [torch.zeros(5, 4)]

    def forward(self, x):
        y = self.fc(x) + carried[0] + torch.randn(4, generator=own_generator) + table[torch.randint(1000, (4,))]
        y[:, ::2] *= 2
        y.t()[1].add_(1)
        pieces = torch.empty(5, 4)
        for column in range(4):
            pieces[:, column] = y[:, 3 - column]
        filled, shared, resized = torch.zeros(4), torch.ones(4), torch.empty(0)
        poke(filled)
        y = y * shared.clone() + filled
        shared.numpy()[1] = np.random.rand()
        torch.cumsum(shared, 0, out=resized)
        bits = y.detach().view(torch.int32).bitwise_and(1)
        spectrum = (torch.fft.rfft(y).conj() * 1j).real.sum()
        chosen = y[y > 0].sum() + torch.where(y > 0, y, 0.5).expand(2, 5, 4).mean()
        with pytest.raises(RuntimeError):
            y @ y
        carried[0] = y.detach().tanh()
        return NumpySquare.apply(pieces * resized + bits).mean() + 0.01 * (spectrum + chosen)

    torch.manual_seed(0)
    model = Calls(forward, fc=nn.Linear(3, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    with record(path, model, optimizer):
        for step in range(6):
            for _ in range(2):
                model(torch.from_numpy(np.random.rand(16).astype("f")[1:]).view(5, 3)).backward()
            if step == 1:
                poke(model.fc.bias.grad)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 2 == 0)
            if step == 2:
                poke(model.fc.weight)
            if step == 3:
                model.fc.bias.detach().numpy()[0] += 1
            model.fc.weight.data.clamp_(-0.4, 0.4)
    report = steptape.open(path).rerun("all")
    assert_exact(report)
    assert {"aten::cumsum", "fc.weight", "fc.bias"} <= report.written_without_op.keys()
    assert sum(file.stat().st_size for file in path.iterdir()) < table.nbytes / 10


def test_what_happens_between_steps_is_followed(path):
    saved = {}

    def between(step, model, optimizer):
        if step == 1:
            saved.update({key: value.clone() for key, value in model.state_dict().items()})
        if step in (2, 3):
            with torch.no_grad():
                for _ in range(step * step - 3):
                    model.eval()(torch.randn(2, 3))
            model.train().load_state_dict(saved)
        if step == 5:
            model[0].weight.data = torch.randn(16, 3)
            optimizer.state.clear()

    train(path, 8, between)
    assert_exact(steptape.open(path).rerun("all"))


def test_weights_that_are_swapped_for_an_evaluation_come_back(path):
    def between(step, model, optimizer):
        trained = model[0].weight.detach().clone()
        with torch.no_grad():
            model.eval()(torch.randn(2, 3))
            model[0].weight.mul_(0.5)
            for _ in range(5):
                model(torch.randn(2, 3))
            model.train()[0].weight.copy_(trained)

    train(path, 3, between)
    assert_exact(steptape.open(path).rerun(2))


@pytest.mark.parametrize("swaps", [False, True])
def test_writes_after_the_update_are_executed_and_not_stored(path, tmp_path, swaps):
    @torch.no_grad()
    def clamp(step, model, optimizer):
        weight = model[0].weight.clamp_(-0.2, 0.2)
        if swaps:
            trained, weight.data = weight.data, torch.zeros_like(weight)
            model.eval()(torch.ones(2, weight.shape[1]))
            model.train()
            weight.data = trained

    _, weights = train(path, 4, clamp)
    trace = steptape.open(path)
    report = trace.rerun(3)
    assert_exact(report)
    assert report.from_step == 0
    assert swaps or report.written_without_op == {}
    np.testing.assert_array_equal(trace.tensor("0.weight.written", 3).values(recompute=True), weights[3])
    trace.extract(3, tmp_path / "step.tape")
    extracted = steptape.open(tmp_path / "step.tape")
    assert_exact(extracted.rerun())
    np.testing.assert_array_equal(extracted.tensor("0.weight", "initial").values(), weights[2])
    stored = sum(file.stat().st_size for file in path.glob("*.values"))
    train(tmp_path / "plain", 4)
    assert swaps or stored < 1.1 * sum(file.stat().st_size for file in (tmp_path / "plain").glob("*.values"))


def test_a_long_loop_after_the_update_is_not_followed_to_its_end(path, tmp_path):
    def sample(count):
        def between(step, model, optimizer):
            with torch.no_grad():
                for _ in range(count):
                    model[0].weight.mul_(1.0001)

        return between

    for where, count in ((tmp_path / "short", 1000), (path, 20_000)):
        train(where, 2, sample(count))
    short, long = (sum(file.stat().st_size for file in where.iterdir()) for where in (tmp_path / "short", path))
    assert long < 1.1 * short
    report = steptape.open(path).rerun(1)
    assert_exact(report)
    assert report.written_without_op == {"0.weight": 1}


def test_an_lstm_s_workspace_is_neither_stored_nor_compared(path, tmp_path):
    for where in (path, tmp_path / "again"):
        torch.manual_seed(0)
        model = Calls(lambda self, x: self.lstm(x)[0], lstm=nn.LSTM(3, 4, num_layers=2))
        optimizer = torch.optim.Adam(model.parameters())
        with record(where, model, optimizer):
            for _ in range(3):
                torch.rand(100_000).add_(np.random.rand())  # Freed memory differs between the two.
                train_step(model, optimizer)
    trace = steptape.open(path)
    assert [tensor.name for tensor in trace.tensors(2, "inputs")] == ["input.0"]
    assert_exact(trace.rerun(2))
    assert steptape.diff(path, tmp_path / "again").equal


def test_an_exception_is_reproduced(path):
    model = nn.Sequential(nn.Embedding(4, 2))
    with pytest.raises(IndexError) as raised, record(path, model, torch.optim.SGD(model.parameters())):
        model(torch.tensor([1, 7]))
    report = steptape.open(path).rerun()
    assert report.interrupted == [0]
    assert report.raised == [steptape.Raised(0, "aten::embedding", f"IndexError: {raised.value}")]
    assert "so it does here" in steptape_command("rerun", path).stdout
    assert steptape.open(path).why().message.startswith("IndexError: index out of range")


def test_inference_reruns_from_the_first_snapshot_at_once(path):
    model = dropout_model()[0].eval()
    with record(path, model), torch.inference_mode():
        for size in range(1, 9):
            model(torch.randn(size, 3))
    report = steptape.open(path).rerun(7)
    assert_exact(report)
    assert report.from_step == 7
    assert steptape.open(path).extract(7, path.with_name("one")).rerunnable


def test_the_path_for_devices_reruns(path):
    train(path, 4, force_device_path=True)
    assert_exact(steptape.open(path).rerun(3))


def test_what_cannot_be_executed_is_named_and_bridged(path):
    @torch.library.custom_op("rerun_test::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + float(np.random.rand())

    noisy.register_autograd(lambda context, gradient: gradient)
    model = Calls(lambda self, x: noisy(self.fc(x)).sin(), fc=nn.Linear(3, 4))
    optimizer = torch.optim.Adam(model.parameters())
    with record(path, model, optimizer):
        for _ in range(3):
            train_step(model, optimizer)
    report = steptape.open(path).rerun(2)
    assert (report.mismatched, report.unverified, report.unsupported) == (0, 0, 1)
    assert {op.op_type: op.count for op in report.unsupported_ops if op.bridged} == {"rerun_test::noisy": 1}


def test_a_trace_cannot_touch_a_file(path, tmp_path):
    secret = tmp_path / "secret"
    np.ones(3, "f").tofile(secret)
    model = Calls(lambda self, x: self.fc(x * torch.from_file(str(secret), shared=True, size=3)), fc=nn.Linear(3, 1))
    with record(path, model):
        model(torch.randn(5, 3))
    secret.unlink()
    report = steptape.open(path).rerun(0)
    assert [(op.op_type, op.bridged) for op in report.unsupported_ops] == [("aten::from_file", True)]
    assert report.mismatched == report.unverified == 0
    assert not secret.exists()


def test_only_pure_tensor_ops_are_found():
    from steptape.torch._rerun import ops

    refused = (
        "aten::from_file.default aten::from_file.out aten::save.default aten::_print.default aten::manual_seed.default"
    )
    refused += " aten::set_.source_Storage aten::_backward.default aten::__class__.__init__ prim::Print.default"
    refused += " aten::_reshape_alias.default aten::resize_.default"
    refused += " c10d::allreduce_.default profiler::_record_function_enter.default os.system"
    for name in refused.split():
        with pytest.raises(ops.Refused):
            ops.Op(name)
    takes_text = set()
    for name in torch._C._dispatch_get_all_op_names():
        try:
            op = ops.Op(name if "." in name else name + ".default")
        except ops.Refused:
            continue
        for index, parameter in enumerate(op.parameters):
            if "str" in str(parameter.type):
                takes_text.add(parameter.name)
                with pytest.raises(ops.Refused):
                    op.bind([None] * index + ["/tmp/file"], None)
    assert "approximate" in takes_text
    assert not [name for name in takes_text if "file" in name or "path" in name]


def test_the_recorded_thread_count_is_used(path):
    model = Calls(lambda self, x: self.fc(x).exp().sum(), fc=nn.Linear(3, 1))
    threads = torch.get_num_threads()
    try:
        with record(path, model):
            for count in (1, 3, 5):
                torch.set_num_threads(count)
                model(torch.randn(300_000, 3))
    finally:
        torch.set_num_threads(threads)
    assert_exact(steptape.open(path).rerun("all"))
