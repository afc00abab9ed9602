"""Level "ops". What ran, and what it gave, comes from a dispatch mode on a second run."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import steptape
import workloads
from steptape.torch import _losses
from support.commands import ROOT
from support.models import Calls, line_of, ops_of, record, small_model, train_step


def by_name(trace, step=0):
    return {op.name: op for op in trace.step(step).ops}


def run_once(path, function, *inputs, **children):
    with record(path, model := Calls(function, **children)):
        model(*inputs)
    return steptape.open(path)


class Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        name = op._schema.name
        if not (op.is_view or "empty" in name or name == "aten::_unsafe_view" or name.startswith("profiler")):
            self.ops.append((name, [t.clone() for t in tree_leaves(result) if isinstance(t, torch.Tensor)]))
        return result


@pytest.mark.parametrize("autocast", [False, True])
def test_every_op_and_value_of_forward_and_backward(path, autocast):
    def run(model):
        torch.manual_seed(1)
        with torch.autocast("cpu", enabled=autocast):
            loss = model(tokens).square().mean()
        loss.backward()

    torch.manual_seed(0)
    model, tokens = workloads.GPT(blocks=1, width=8, heads=2, length=4), torch.randint(256, (2, 4))
    with record(path, model):
        run(model)
    model.zero_grad()
    with Log() as log:
        run(model)
    trace = steptape.open(path)
    recorded = [op for op in ops_of(trace, 0) if op.outputs]
    # Under a mode autograd adds out of place.
    assert [op.op_type.rstrip("_") for op in recorded] == [name.rstrip("_") for name, _ in log.ops]
    assert len(recorded) > 60
    for op, (_, values) in zip(recorded, log.ops, strict=True):
        for slot, value in enumerate(values):
            stored = trace.tensor(f"{op.name}:{slot}", 0, call=op.call).values()
            np.testing.assert_array_equal(stored.astype(float), value.detach().double(), err_msg=op.name)


def test_names_scopes_lines_and_edges(path):
    def forward(m, x):
        hidden = m.fc(x).sin()
        return hidden.sin() + hidden[0]

    model = Calls(forward, fc=nn.Linear(2, 2))
    with record(path, model, optimizer := torch.optim.SGD(model.parameters())):
        model(torch.ones(3, 2)).sum().backward()
        optimizer.step()
    ops = by_name(steptape.open(path))
    described = {name: (op.scope, op.phase, set(op.inputs), line_of(op)) for name, op in ops.items() if op.source}
    first, second = "hidden = m.fc(x).sin()", "return hidden.sin() + hidden[0]"
    expected = {
        "fc/addmm-0": ("fc", "forward", {"input.0", "fc.weight", "fc.bias"}, first),
        "fc": ("fc", "forward", {"fc/addmm-0"}, first),
        "Calls/sin-0": ("", "forward", {"fc/addmm-0"}, first),
        "Calls/sin-1": ("", "forward", {"Calls/sin-0"}, second),
        "Calls/add-0": ("", "forward", {"Calls/sin-1", "Calls/sin-0"}, second),
        "sum-0": ("", "forward", {"Calls/add-0"}, "model(torch.ones(3, 2)).sum().backward()"),
        "Calls/sin-0/backward/cos-0": ("", "backward", {"fc/addmm-0"}, first),
        "fc.weight.grad": ("fc", "backward", {"fc/addmm-0/backward/mm-0"}, first),
        "optimizer": ("", "optimizer", set(), "optimizer.step()"),
    }
    assert {name: described[name] for name in expected} == expected
    weight = steptape.open(path).tensor("fc.weight", 0).place
    assert (weight.scope, weight.phase, line_of(weight)) == ("fc", "optimizer", "optimizer.step()")


def test_every_backward_op_points_to_its_forward_op(path):
    workload = workloads.gpt()
    with record(path, workload.model, workload.optimizer, keep=None):
        workload.step()
    ops = steptape.open(path).step(0).ops
    backward = [op for op in ops if op.phase == "backward" and ".grad" not in op.name]
    assert len(backward) > 300
    for op in backward:
        calls = [other for other in ops if other.name == op.forward]
        assert ("forward", op.source, op.scope) in [(call.phase, call.source, call.scope) for call in calls]
        assert (op.op_type == "aten::gelu_backward") == (calls[0].op_type == "aten::gelu")


def test_an_inserted_op_renames_nothing_outside_its_module(tmp_path):
    def names(extra):
        model = nn.Sequential(Calls(lambda m, x: x.exp().exp() if extra else x.exp()), Calls(lambda m, x: x.exp()))
        with record(tmp_path / str(extra), model):
            model(torch.ones(1, requires_grad=True)).backward()
        return {name for name in steptape.open(tmp_path / str(extra)).names if not name.startswith("0/")}

    assert names(True) == names(False)


def test_each_value_is_read_before_a_later_op_overwrites_it(path):
    def forward(m, x):
        a, b = x + 1, x * 3
        a[0].mul_(10)
        torch._foreach_add_([a, b], 1)
        torch.neg(a, out=b)
        return b.sum()

    trace = run_once(path, forward, torch.ones(2))
    names = ["add-0", "mul_-0", "_foreach_add_-0:0", "_foreach_add_-0:1", "neg-0"]
    assert [trace.tensor(f"Calls/{name}", 0).values().tolist() for name in names] == [
        [2, 2],
        20,
        [21, 3],
        [4, 4],
        [-21, -3],
    ]
    ops = by_name(trace)
    assert set(ops["Calls/_foreach_add_-0"].inputs) == {"Calls/mul_-0", "Calls/add-0", "Calls/mul-0"}
    assert (ops["Calls/neg-0"].inputs, ops["Calls/sum-0"].inputs) == (("Calls/_foreach_add_-0",), ("Calls/neg-0",))


@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("temporaries", [False, True])
def test_the_optimizer_and_its_state(path, kind, temporaries):
    model, _ = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), **kind)
    with record(path, model, optimizer, optimizer_temporaries=temporaries):
        for _ in range(2):
            train_step(model, optimizer)
    trace, weight = steptape.open(path), model[0].weight
    for key, value in optimizer.state[weight].items():
        np.testing.assert_array_equal(trace.tensor(f"0.weight.opt.{key}", 1).values(), value)
    assert by_name(trace, 1)["optimizer"].op_type == "AdamW"
    written = [tensor.summary.fingerprint for tensor in trace.tensors(1, "outputs:optimizer/*")]
    assert (trace.tensor("0.weight", 1).summary.fingerprint in written) == bool(written) == temporaries


def test_clipping_belongs_to_the_update(path):
    model, optimizer = small_model()
    with record(path, model, optimizer):
        model(torch.ones(3)).sum().backward()
        nn.utils.clip_grad_value_(model.parameters(), 0.01, foreach=True)
        optimizer.step()
    trace = steptape.open(path)
    assert by_name(trace)["_foreach_clamp_max_-0"].phase == "optimizer"
    np.testing.assert_array_equal(trace.tensor("_foreach_clamp_max_-0:3", 0).values(), model[2].bias.grad)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_ops(path, reentrant):
    model = Calls(
        lambda m, x: checkpoint(lambda y: m.fc(y.sin()).exp(), x, use_reentrant=reentrant), fc=nn.Linear(2, 2)
    )
    with record(path, model):
        model(torch.ones(1, 2, requires_grad=True)).sum().backward()
    trace = steptape.open(path)
    assert [op.phase for op in ops_of(trace, 0) if op.op_type == "aten::sin"] == ["forward", "recompute"]
    first, again = trace.tensors(0, "fc/addmm-0")
    assert (again.place.phase, again.summary) == ("recompute", first.summary)
    assert by_name(trace)["fc/addmm-0/backward/mm-0"].phase == "backward"


def test_a_kernel_that_bypasses_torch(path):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            result = torch.empty_like(x)
            result.numpy()[:] = x.detach().numpy() * 2
            return result

        @staticmethod
        def backward(context, gradient):
            result = torch.zeros_like(gradient)
            result.numpy()[:] = gradient.numpy() * 2
            return result

    model = Calls(lambda m: Double.apply(m.weight).sum())
    model.weight = nn.Parameter(torch.ones(2))
    with record(path, model):
        model().backward()
    trace = steptape.open(path)
    ops = by_name(trace)
    assert trace.tensor(ops["Calls/sum-0"].inputs[0], 0).values().tolist() == [2, 2]
    assert line_of(ops["Calls/Double-0/backward/zeros_like-0"]).startswith("result = torch.zeros_like")
    assert line_of(ops[ops["Calls/Double-0/backward/zeros_like-0"].forward]).startswith("model = Calls")
    assert trace.tensor("weight.grad", 0).summary.max == 2


def test_uninitialised_memory_is_never_read(path):
    def forward(m, x):
        room = torch.empty(4)
        room.index_copy_(0, torch.tensor([1]), x)
        other = x.new_empty(4)
        other[:1] = x
        return nn.functional.dropout(other[:1], training=True), m.lstm(x[None])

    torch.use_deterministic_algorithms(True)  # Then `empty` gives NaN.
    try:
        trace = run_once(path, forward, torch.ones(1), lstm=nn.LSTM(1, 2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert by_name(trace)["Calls/empty-0"].outputs == 0
    assert not trace.tensor("Calls/index_copy_-0", 0).has_summary
    assert trace.check("nan").hits == []


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("force_device_path", [False, True])
def test_ops_on_odd_tensors(path, force_device_path):
    class Tagged(torch.Tensor):
        pass

    from torch.testing._internal.two_tensor import TwoTensor

    x = torch.tensor([[1.0, -2.0]])
    cases = {
        "sparse": lambda: x.to_sparse() * 2,
        "nested": lambda: torch.nested.nested_tensor([x, x]) * 2,
        "subclass": lambda: TwoTensor(x, x) * 2,
        "meta": lambda: x.to("meta") * 2,
        "quantised": lambda: torch.quantize_per_tensor(x, 0.5, 0, torch.qint8),
        "dtype": lambda: x.to(torch.complex32),
        "complex": lambda: (x * 1j).conj() * 2,
        "conjugate": lambda: (x * 1j).conj().mul_(2),
        "expanded": lambda: x.expand(3, 2) * 2,
        "empty": lambda: x[:0] * 2,
        "tagged": lambda: x.as_subclass(Tagged) * 2,
    }
    model = Calls(lambda m, case: cases[case]())
    with record(path, model, force_device_path=force_device_path):
        results = [model(case) for case in cases]
    trace = steptape.open(path)
    for step, (case, result) in enumerate(zip(cases, results, strict=True)):
        last = trace.tensor([op for op in ops_of(trace, step) if op.outputs][-1].name, step)
        if step < 6:
            with pytest.raises(steptape.NotRecorded, match=case):
                last.values()
        else:
            assert last.values().tolist() == result.tolist()


def test_conjugate_views_on_one_thread_while_another_runs_ops_under_the_gil(path):
    def forward(m, x, conjugate):
        return [x.conj() if conjugate else (torch.tensor([1.0]), x[0], x.T) for _ in range(20)]

    model, interval = Calls(forward, unused=nn.Linear(1, 1)), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    with record(path, model, torch.optim.SGD(model.parameters()), keep=None), ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda i: model(torch.full([2, 2], 1j), i % 2), range(400)))
    sys.setswitchinterval(interval)
    assert sum(tensor.summary.min == -1 for tensor in steptape.open(path).tensors(0, "Calls")) == 200 * 20


def test_an_op_that_raises_is_the_last_of_its_step(path):
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        run_once(path, lambda m, x: x.exp() @ x, torch.ones(2, 3))
    assert [(op.op_type, op.outputs) for op in ops_of(steptape.open(path), 0)] == [("aten::exp", 1), ("aten::mm", 0)]


def test_no_python_runs_for_an_op(path):
    def calls_into_python(ops):
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(frame) if event == "call" else None)
        model(ops).backward()
        sys.setprofile(None)
        return len(calls)

    def forward(m, ops):
        x = torch.ones(1, requires_grad=True)
        for _ in range(ops):
            x = x.sin()
        return x

    with record(path, model := Calls(forward)):
        counts = [calls_into_python(ops) for ops in (1, 1, 500)]
    assert counts[2] < counts[1] + 10
    assert len(ops_of(steptape.open(path), 2)) > 1500


def test_no_tensor_outlives_its_last_use(path):
    def forward(m):
        references.append(torch.multiprocessing.reductions.StorageWeakRef(torch.ones(4).exp().untyped_storage()))
        assert references[0].expired()

    references = []
    run_once(path, forward)


def test_the_profiler_sees_the_same_ops_beside_it(path):
    def profiled():
        with torch.profiler.profile() as profile:
            train_step(model, optimizer)
        return sorted(event.name for event in profile.events())

    _losses.watch()  # As a trainer's callback does, for the rest of the process.
    model, optimizer = small_model()
    expected = profiled()
    with record(path, model, optimizer):
        assert profiled() == expected
    assert steptape.open(path).tensor("0/addmm-0", 0).shape == (5, 4)


def test_a_functional_model_begins_its_step_with_the_backward_pass(path):
    model = nn.Linear(2, 1)
    with record(path, model, optimizer := torch.optim.SGD(model.parameters())):
        for _ in range(3):
            model.weight.sin().sum().backward()
            optimizer.step()
    trace = steptape.open(path)
    assert trace.steps == [0, 1, 2]
    assert trace.tensor("backward/SinBackward0/cos-0", 2).shape == (1, 2)


def test_a_whole_step_may_be_compiled(path):
    torch.compiler.reset()
    model, optimizer = small_model()
    step = torch.compile(lambda: train_step(model, optimizer), backend="aot_eager")
    with record(path, model, optimizer):
        for _ in range(3):
            step()
    trace = steptape.open(path)
    assert trace.steps == [0, 1, 2]
    np.testing.assert_array_equal(trace.tensor("0.weight", 2).values(), model[0].weight.detach())
    np.testing.assert_array_equal(trace.tensor("0.weight.grad", 2).values(), model[0].weight.grad)


def test_a_second_recording_at_once_takes_modules(tmp_path):
    a, b = nn.Linear(1, 1), nn.Linear(1, 1)
    with record(tmp_path / "a", a) as first, record(tmp_path / "b", b) as second:
        (a(torch.ones(1)) + b(torch.ones(1))).backward()
    assert (first.level, second.level) == ("ops", "modules")
    assert [len(steptape.open(tmp_path / name).tensors(0, "gradients")) for name in "ab"] == [2, 2]


SCRIPT = """
import sys, torch, steptape.torch
for _ in range(2):
    with steptape.torch.record(sys.argv[1], model := torch.nn.ReLU()) as rec:
        model(torch.ones(1))
print(rec.level)
"""


def start_script(path, **variables):
    return subprocess.Popen(
        [sys.executable, "-W", "error::UserWarning", "-c", SCRIPT, path],
        env={**os.environ, **{name: str(value) for name, value in variables.items()}},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        cwd=ROOT,
    )


@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "no C++ compiler"), ("false", "did not compile")])
@pytest.mark.slow
def test_without_a_compiler_there_is_one_warning_and_level_modules(path, tmp_path, compiler, cause):
    output, errors = start_script(path, CXX=compiler, STEPTAPE_CACHE=tmp_path / "cache").communicate()
    assert (output, errors.count("recording modules, not ops"), cause in errors) == ("modules\n", 1, True)
    assert steptape.open(path).names == ["ReLU", "input.0"]


@pytest.mark.slow
def test_a_compiler_that_fails_is_quoted_and_not_said_to_be_missing(path, tmp_path):
    _, errors = start_script(path, CXX="c++ -include absent.h", STEPTAPE_CACHE=tmp_path / "cache").communicate()
    assert ("absent.h: No such file" in errors, "Install" in errors) == (True, False)


@pytest.mark.slow
def test_ranks_that_start_at_once_compile_once_and_the_result_needs_no_compiler(tmp_path):
    cache = tmp_path / "cache"
    ranks = [start_script(tmp_path / str(rank), STEPTAPE_CACHE=cache) for rank in range(3)]
    outputs, errors = zip(*(rank.communicate() for rank in ranks), strict=True)
    assert (outputs, "".join(errors).count("compiling the probe")) == (("ops\n",) * 3, 1)

    moved = cache.rename(tmp_path / "moved")
    build = [sys.executable, "-m", "steptape.torch", "build"]
    done = subprocess.run(
        build, env={**os.environ, "STEPTAPE_CACHE": moved, "CXX": "none"}, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.strip()) == (0, str(*moved.glob("probes/*.so")))


def test_the_probe_is_compiled_against_the_recorders_own_header():
    link = ROOT / "python/steptape/torch/probe/recorder_c.h"  # A formatter that edits in place turns it into a copy.
    assert link.samefile(ROOT / "recorder/include/steptape/recorder_c.h")
