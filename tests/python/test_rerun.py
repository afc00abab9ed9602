"""Steps are recorded here and executed again in other processes."""

import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import steptape
import steptape.torch
from support.commands import steptape_command, steptape_json
from support.models import Calls, line_of, small_model, train_step


def record(*arguments, **options):
    return steptape.torch.record(*arguments, **{"rerunnable": True, "strict": True, **options})


def dropout_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 1))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(path, steps, between=lambda step, model, optimizer: None, **options):
    """Returns what PyTorch itself had as the activation and the weight of each step."""
    model, optimizer = dropout_model()
    activations, weights = [], []
    model[3].register_forward_hook(lambda *call: activations.append(call[2].detach().clone()))
    with record(path, model, optimizer, **options):
        for step in range(steps):
            train_step(model, optimizer)
            between(step, model, optimizer)
            weights.append(model[0].weight.detach().clone())
    return activations, weights


def assert_exact(report):
    assert (report.mismatched, report.unverified, report.unsupported) == (0, 0, 0), report
    assert report.verified > 0


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("rerunnable") / "run"
    return path, *train(path, 12, snapshot_every=5)


def test_every_output_of_a_step_is_verified(run):
    trace = steptape.open(run[0])
    report = trace.rerun(8)
    assert_exact(report)
    assert (report.from_step, report.same_environment) == (5, True)
    made = [tensor for tensor in trace.tensors(8) if tensor.kind != "input" and tensor.summary.count]
    assert report.verified == len(made)


def test_being_rerunnable_changes_no_bit_and_no_name(run, path):
    _, weights = train(path, 12, rerunnable=False)
    assert torch.equal(weights[-1], run[2][-1])
    assert steptape.diff(path, run[0]).equal
    plain, rerunnable = ([t.name for t in steptape.open(trace).tensors(10)] for trace in (path, run[0]))
    assert plain == rerunnable


def test_any_tensor_is_recomputed(run):
    path, activations, weights = run
    with pytest.raises(steptape.NotRecorded, match="recompute=True"):
        steptape.open(path).tensor("3", 7).values()
    trace = steptape.open(path, recompute=True)
    for step in (7, 8, 2, 11, 0):
        np.testing.assert_array_equal(trace.tensor("3", step).values(), activations[step])
        np.testing.assert_array_equal(trace.tensor("0.weight", step)[2:4], weights[step][2:4])
    assert all(tensor.has_values for tensor in trace.tensors(3))
    np.testing.assert_array_equal(steptape.open(path).tensor("3", 1).values(recompute=True), activations[1])


def test_a_snapshot_reads_as_the_values_of_the_step_before(run):
    np.testing.assert_array_equal(steptape.open(run[0]).tensor("0.weight", 4).values(), run[2][4])
    assert steptape.open(run[0]).tensor("0.weight", "initial").has_values


def test_the_commands_recompute(run):
    path, activations, _ = run
    steptape_command("show", path, "3", "--step", 6, "--values", status=3)
    shown = steptape_json("show", path, "3", "--step", 6, "--values", "--recompute")
    np.testing.assert_array_equal(np.float32(shown["values"]), activations[6])

    rule = "tensor_range(range_start_inclusive=0.1, range_end_inclusive=0.5, range_percentage_gt=0) on 3"
    steptape_command("check", path, "--watch", rule, status=3)
    hits = steptape_json("check", path, "--watch", rule, "--recompute", status=1)["hits"]
    shares = [100 * ((x >= 0.1) & (x <= 0.5)).double().mean().item() for x in activations]
    assert [hit["params"][2]["actual_value"] for hit in hits] == pytest.approx([share for share in shares if share])


def test_an_extracted_step_stands_alone(run, tmp_path):
    path, activations, _ = run
    said = steptape_command("extract", path, "--step", 8, "-o", tmp_path / "bug.tape").stdout
    assert all(word in said for word in ("weights", "batch", "source lines"))
    assert os.listdir(tmp_path) == ["bug.tape"]
    assert "reran bit for bit" in steptape_command("rerun", "bug.tape", cwd=tmp_path).stdout
    trace = steptape.open(tmp_path / "bug.tape", recompute=True)
    assert trace.steps == [8]
    np.testing.assert_array_equal(trace.tensor("3", 8).values(), activations[8])
    assert steptape.diff(path, trace).equal
    steptape_command("verify", tmp_path / "bug.tape")
    assert "exists" in steptape_command("extract", path, "--step", 7, "-o", tmp_path / "bug.tape", status=2).stderr

    (tmp_path / "unpacked").mkdir()
    subprocess.run(["tar", "xf", "../bug.tape"], cwd=tmp_path / "unpacked", check=True)
    assert steptape.open(tmp_path / "unpacked").steps == [8]


def test_without_python_an_extract_brings_the_steps_since_the_snapshot(run, tmp_path):
    no_python = {**os.environ, "STEPTAPE_RERUN_PYTHON": str(tmp_path / "absent")}
    assert "STEPTAPE_RERUN_PYTHON" in steptape_command("rerun", run[0], env=no_python, status=2).stderr
    steptape_command("extract", run[0], "--step", 7, "-o", tmp_path / "bug.tape", env=no_python)
    trace = steptape.open(tmp_path / "bug.tape")
    assert trace.steps == [5, 6, 7]
    assert_exact(trace.rerun(7))


def test_a_recovered_copy_reruns(run, path):
    steptape_command("recover", run[0], "-o", path)
    assert_exact(steptape.open(path).rerun(6))


@pytest.mark.parametrize(
    "op", ["0/addmm-0", "2/bernoulli_-0", "1/native_batch_norm-0/backward/native_batch_norm_backward-0"]
)
def test_an_op_becomes_a_short_script(run, tmp_path, op):
    written = steptape.open(run[0]).extract_op(op, 7, tmp_path / "repro.py")
    assert written.verified
    text = (tmp_path / "repro.py").read_text()
    assert len(text.splitlines()) <= 10
    assert "steptape" not in text
    subprocess.run([sys.executable, "repro.py"], cwd=tmp_path, check=True, capture_output=True)


def test_a_module_is_no_op_to_extract(run, tmp_path):
    with pytest.raises(ValueError, match="is no op"):
        steptape.open(run[0]).extract_op("0", 7, tmp_path / "repro")
    assert not os.listdir(tmp_path)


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
    assert {"aten::cumsum", "aten::clamp_", "fc.bias"} <= report.written_without_op.keys()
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
    assert "uncaught IndexError" in steptape.open(path).why().message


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
    compiled = torch.compile(lambda x: x.sin() * 2, backend="aot_eager")
    model = Calls(lambda self, x: compiled(noisy(self.fc(x))), fc=nn.Linear(3, 4))
    optimizer = torch.optim.Adam(model.parameters())
    with record(path, model, optimizer):
        for _ in range(3):
            train_step(model, optimizer)
    report = steptape.open(path).rerun(2)
    assert (report.mismatched, report.unverified, report.unsupported) == (0, 0, 3)
    assert {op.op_type: op.count for op in report.unsupported_ops if op.bridged} == {
        "rerun_test::noisy": 1,
        "compiled": 2,
    }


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


@pytest.mark.filterwarnings("ignore:.*Overriding a previously registered kernel")
def test_a_wrong_result_in_the_same_environment_is_found(path):
    """A kernel is replaced while the run is recorded, as faulty hardware would bend it."""
    model, optimizer = dropout_model()
    with record(path, model, optimizer):
        train_step(model, optimizer)
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("tanh", lambda x: torch.sinh(x) / torch.cosh(x) + 1e-6, "CPU")
            train_step(model, optimizer)
        train_step(model, optimizer)
    assert_exact(steptape.open(path).rerun(0))
    report = steptape_json("rerun", path, "--step", 2, status=1)
    assert (report["first"]["step"], report["first"]["tensor"]) == (1, "3/tanh-0")
    assert report["mismatched"] > 0
    assert report["same_environment"]
    assert report["repeatable"]

    trace = steptape.open(path, recompute=True)
    assert trace.tensor("0", 1).has_values
    with pytest.raises(steptape.NotRecorded, match="other bits"):
        trace.tensor("3", 1).values()


def test_a_mismatch_in_another_environment_says_so(run):
    if torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has only one set of kernels")
    done = steptape_command(
        "rerun", run[0], "--step", 3, env={**os.environ, "ATEN_CPU_CAPABILITY": "default"}, status=1
    )
    assert "another environment" in done.stdout
    assert "torch.cpu_capability" in done.stdout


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


def test_float64_ranks_the_op_that_cancels_first(path):
    def forward(self, x):
        y = self.fc(x) + 300
        variance = (y * y).mean(1) - y.mean(1) ** 2
        return variance.sum()

    torch.manual_seed(0)
    model, x = Calls(forward, fc=nn.Linear(3, 8)), torch.randn(5, 3)
    with record(path, model), torch.no_grad():
        model(x)
        y = model.fc(x) + 300
        narrow = (y * y).mean(1) - y.mean(1) ** 2
    right = nn.functional.linear(x.double(), model.fc.weight.double(), model.fc.bias.double()).var(1, correction=0)
    worst = steptape.open(path).rerun(0, dtype="float64").errors[0]
    assert (worst.op_type, line_of(worst)) == ("aten::sub", "variance = (y * y).mean(1) - y.mean(1) ** 2")
    assert worst.error == pytest.approx(((narrow - right).norm() / max(narrow.norm(), right.norm())).item(), rel=1e-4)


def test_float64_shows_what_autocast_costs(path):
    model, optimizer = dropout_model()
    with record(path, model, optimizer):
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(torch.randn(50, 3)).float().square().mean()
            loss.backward()
            optimizer.step()
    report = steptape_json("rerun", path, "--step", 1, "--dtype", "float64")
    added = [op["added"] for op in report["errors"]]
    assert added == sorted(added, reverse=True)
    cast = next(op for op in report["errors"] if op["tensor"] == "0/_to_copy-0")
    assert 2**-12 < cast["added"] < 2**-8
    assert "ADDS" in steptape_command("rerun", path, "--dtype", "float64").stdout


def test_a_range_of_steps(path):
    train(path, 8, rerunnable="3-5")
    assert_exact(steptape.open(path).rerun("3-5"))
    for step in (2, 6):
        assert "not recorded with rerunnable" in steptape_command("rerun", path, "--step", step, status=3).stderr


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
