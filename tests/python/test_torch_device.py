"""The portable backend for ROCm and XPU, forced on the CPU and held to the native kernel."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import steptape
import workloads
from steptape.torch._capture import portable, portable_summary
from support import scripts
from support.models import record, small_model, train_step
from support.summaries import assert_agree, assert_same_events

DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float16", "bfloat16"),
        *("float32", "float64", "float8_e4m3fn", "float8_e5m2", "complex64", "complex128"),
    )
]


def summary_of(path, tensor, *, on_device):
    with record(path, model := nn.Identity(), level="modules", keep=None, force_device_path=on_device):
        model(tensor)
    return steptape.open(path).tensor("Identity", 0).summary


@st.composite
def tensors(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**32)))
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.sampled_from([0, 1, 2, 7, 45]), max_size=3))
    if draw(st.booleans()) and dtype is not torch.bool:  # Any bits: NaN, Inf, subnormals, the largest numbers.
        bits = torch.randint(256, [math.prod(shape) * dtype.itemsize], dtype=torch.uint8, generator=generator)
        tensor = bits.view(dtype).reshape(shape) if bits.numel() else torch.empty(shape, dtype=dtype)
    else:
        tensor = (torch.randn(shape, generator=generator) * 3 + draw(st.sampled_from([0, 3000]))).to(dtype)
    views = [lambda t: t, lambda t: t.permute([*reversed(range(t.dim()))]), lambda t: t.expand(3, *t.shape), torch.conj]
    return draw(st.sampled_from([*views, lambda t: t[None][..., ::2]]))(tensor)


@given(tensors(), st.sampled_from([100, 1500, 1 << 20]))
def test_it_gives_the_summary_of_the_native_kernel(tmp_path_factory, tensor, chunk):
    folder = tmp_path_factory.mktemp("device")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(portable_summary, "CHUNK_NUMBERS", chunk)
        on_device = summary_of(folder / "device", tensor, on_device=True)
    assert_agree(on_device, summary_of(folder / "native", tensor, on_device=False))


def test_a_tensor_beyond_the_cached_keys(tmp_path):
    tensor = torch.arange(2**24 + 5000, dtype=torch.int32)
    assert_agree(*(summary_of(tmp_path / str(on), tensor, on_device=on) for on in (True, False)))


def test_it_reads_nothing_on_the_host_and_its_scratch_is_bounded():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if not op.is_view:
                self.largest = max([self.largest, *(t.nbytes for t in tree_leaves(result))])
            return result

    # A meta tensor has no values, so whatever would wait for a device raises.
    tensor = torch.empty(3, 5, 2**20, device="meta").permute(1, 2, 0)
    with Sizes() as sizes:
        rows = portable_summary.summary_rows(tensor, 0)
    assert len(rows) >= 15
    assert sizes.largest <= 8 * (2**20 + 2048)


@pytest.mark.parametrize("level", ["ops", "modules"])
def test_a_whole_run(tmp_path, level):
    def run(on_device):
        workload = workloads.mlp()
        path, options = tmp_path / str(on_device), {"level": level, "keep": "*.bias", "force_device_path": on_device}
        with record(path, workload.model, workload.optimizer, **options) as rec:
            for _ in range(3):
                rec.log("loss", workload.step())
        return steptape.open(path), workload.model[0].weight

    (device, weight), (native, same_weight) = run(True), run(False)
    assert torch.equal(weight, same_weight)
    assert_same_events(device, native)
    for step in ["initial", *native.steps]:
        for ours, theirs in zip(device.tensors(step), native.tensors(step), strict=True):
            assert (ours.place, ours.shape, ours.has_values) == (theirs.place, theirs.shape, theirs.has_values)
            if theirs.name != "grad_norm":
                assert_agree(ours.summary, theirs.summary)
    np.testing.assert_array_equal(device.tensor("0.bias", 2).values(), native.tensor("0.bias", 2).values())
    assert {op.stream for op in device.step(1).ops if op.outputs and op.kind != "logged"} == {0}


def test_a_failure_is_a_fault_and_the_status_is_3(path, monkeypatch, capfd, level):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("HIP out of memory")

    model, optimizer = small_model()
    with record(path, model, optimizer, keep=None, strict=False, force_device_path=True):
        train_step(model, optimizer)
        monkeypatch.setattr(portable_summary, "summary_rows", out_of_memory)
        train_step(model, optimizer)
    assert "HIP out of memory" in capfd.readouterr().err
    assert scripts.verdict(path)["status"] == 3


def test_a_device_that_lags_is_not_waited_for(path, monkeypatch, level):
    flags = []
    monkeypatch.setattr(portable, "_flag_after", lambda _: flags.append(np.zeros(1)) or flags[-1])
    model, optimizer = small_model()
    with record(path, model, optimizer, every=2, force_device_path=True) as rec:
        losses = []
        for _ in range(12):
            rec.log("loss", loss := train_step(model, optimizer))
            losses.append(loss.item())
        rec.next_step()
        assert rec.stats.steps_written == 0
        for flag in flags:
            flag[0] = 1
    trace = steptape.open(path)
    assert {step: trace.tensor("loss", step).values() for step in trace.steps} == dict(list(enumerate(losses))[::2])
    assert trace.check().not_recorded[0].reason.startswith("the trace lacks steps 1")
    assert len(trace.check().not_recorded) == 1


@pytest.mark.slow
def test_it_says_once_what_it_costs(tmp_path):
    done = scripts.record(tmp_path, scripts.write(tmp_path, "train(*make(), range(3))"), STEPTAPE_FORCE_DEVICE_PATH=1)
    assert done.stderr.count("can make a step many times slower") == 1


def test_a_step_may_close_inside_a_function_transform(path, level):
    model, _ = small_model()
    with record(path, model, force_device_path=True):
        for _ in range(2):
            torch.func.jacrev(model)(torch.ones(3))
    np.testing.assert_array_equal(steptape.open(path).tensor("0.weight", 0).values(), model[0].weight.detach())
