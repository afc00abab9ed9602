"""E8M0, FNUZ and FP4, on every path into and out of a trace. ml_dtypes says what their bits mean."""

import json
import struct

import ml_dtypes
import numpy as np
import pyarrow.parquet
import pytest
import safetensors.torch
import torch
from torch import nn

import steptape
from python import reruns
from support.commands import steptape_command, steptape_json
from support.importing import imported
from support.models import Calls, record, train_step

FLOAT8 = ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
PACKED = "float4_e2m1fn_x2"
BITS = np.concatenate([np.arange(256), np.random.default_rng(0).integers(256, size=44)]).astype(np.uint8).reshape(6, 50)


def meaning(bits, dtype):
    if dtype == PACKED:  # PyTorch's Float4_e2m1fn_x2.h puts the first number in the low half.
        bits, dtype = np.stack([bits & 15, bits >> 4], -1), "float4_e2m1fn"
    return bits.view(getattr(ml_dtypes, dtype)).astype(np.float64)


def in_torch(bits, dtype):
    return torch.from_numpy(bits).view(getattr(torch, dtype))


def assert_summarises(s, numbers):
    finite = numbers[np.isfinite(numbers)]
    assert (s.count, s.nan, s.positive_inf, s.negative_inf) == (numbers.size, np.isnan(numbers).sum(), 0, 0)
    assert (s.zero, s.negative, s.min, s.max) == ((finite == 0).sum(), (finite < 0).sum(), finite.min(), finite.max())
    assert s.mean == pytest.approx(finite.mean(), abs=1e-6 * np.abs(finite).mean())
    assert s.std == pytest.approx(finite.std(ddof=1), rel=1e-5)


def assert_holds(tensor, dtype, numbers):
    assert tensor.dtype == dtype
    assert_summarises(tensor.summary, numbers)
    np.testing.assert_array_equal(tensor.values().astype(np.float64), numbers)
    np.testing.assert_array_equal(tensor[1, 1:].astype(np.float64), numbers[1, 1:])


@pytest.mark.parametrize("dtype", [*FLOAT8, "float4_e2m1fn"])
def test_from_numpy(path, dtype):
    array = (BITS % 16 if "float4" in dtype else BITS).view(getattr(ml_dtypes, dtype))
    with steptape.Recorder(path, keep="*") as recorder, recorder.step():
        recorder.op("x", outputs=array)
    assert_holds(steptape.open(path).tensor("x", 0), dtype, array.astype(np.float64))


@pytest.mark.parametrize("dtype", [*FLOAT8, PACKED])
def test_from_pytorch_on_the_host_and_by_the_device_path(tmp_path, level, dtype):
    for name, options in {"host": {}, "device": {"force_device_path": True, "keep": None}}.items():
        with record(tmp_path / name, model := nn.Identity(), **options):
            model(in_torch(BITS, dtype).T)
    host, device = (steptape.open(tmp_path / name).tensor("Identity", 0) for name in ("host", "device"))
    assert_holds(host, dtype, meaning(BITS.T, dtype))
    assert_summarises(device.summary, meaning(BITS.T, dtype))
    assert device.summary.fingerprint == host.summary.fingerprint


def test_a_packed_parameter_of_several_blocks(path, tmp_path):
    before, after = np.random.default_rng(0).integers(256, size=(2, 3, 500_001), dtype=np.uint8)
    with steptape.Recorder(path, keep="*") as recorder:
        recorder.parameter("w", in_torch(before, PACKED))
        with recorder.step():
            recorder.parameter("w", in_torch(after, PACKED))
    trace, numbers = steptape.open(path), meaning(after, PACKED)
    assert_holds(trace.tensor("w", 0), PACKED, numbers)
    assert trace.tensor("w", 0).change.abs_mean == pytest.approx(np.abs(numbers - meaning(before, PACKED)).mean())
    (hit,) = trace.check("tensor_range(range_start_inclusive=1, range_end_inclusive=3, range_percentage_gt=0)").hits
    inside = next(param.actual_value for param in hit.params if param.hit)
    assert inside == pytest.approx(100 * ((numbers >= 1) & (numbers <= 3)).mean())
    assert steptape_json("show", path, "w", "--step", 0, "--slice", "2, -3:")["values"] == numbers[2, -3:].tolist()
    trace.export(tmp_path / "arrays", format="npy", steps=0)
    np.testing.assert_array_equal(np.load(tmp_path / "arrays/step_0/w.npy"), numbers)


def test_through_safetensors_and_back(tmp_path, path):
    tensors = {dtype: in_torch(BITS.copy(), dtype) for dtype in (*FLOAT8, PACKED)}
    safetensors.torch.save_file(tensors, tmp_path / "in.safetensors")
    trace, _, notes = imported(path, tmp_path / "in.safetensors")
    for dtype in tensors:
        assert_holds(trace.tensor(dtype, 0), dtype, meaning(BITS, dtype))
    assert (notes, sorted(hit.tensor for hit in trace.check("nan").hits)) == ([], FLOAT8)

    trace.export(tmp_path / "out.safetensors", format="safetensors")
    loaded = safetensors.torch.load_file(tmp_path / "out.safetensors")
    for dtype, tensor in tensors.items():
        assert (loaded[dtype].dtype, loaded[dtype].view(torch.uint8).tolist()) == (tensor.dtype, BITS.tolist())
    trace.export(tmp_path / "table", format="parquet")
    assert sorted(pyarrow.parquet.read_table(tmp_path / "table")["dtype"].to_pylist()) == sorted(tensors)


def test_fp4_whose_rows_end_inside_a_byte(tmp_path, path):
    header = json.dumps({"w": {"dtype": "F4", "shape": [200, 3], "data_offsets": [0, 300]}}).encode()
    (tmp_path / "odd.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + BITS.tobytes())
    trace, _, _ = imported(path, tmp_path / "odd.safetensors")
    assert_holds(trace.tensor("w", 0), "float4_e2m1fn", meaning(BITS, PACKED).reshape(200, 3))


@pytest.mark.slow
def test_a_step_that_uses_them_is_executed_again(path):
    def forward(self, x):
        scale = x.abs().amax().to(torch.float8_e8m0fnu).float()
        codes = self.codes.clone().view(torch.uint8).float().mean()
        return self.fc((x / scale).to(torch.float8_e4m3fnuz).float() + x.to(torch.float8_e5m2fnuz).float() + codes)

    model = Calls(forward, fc=nn.Linear(3, 1))
    model.register_buffer("codes", in_torch(BITS, PACKED))
    optimizer = torch.optim.SGD(model.parameters())
    with reruns.record(path, model, optimizer):
        for _ in range(2):
            train_step(model, optimizer)
    trace = steptape.open(path, recompute=True)
    reruns.assert_exact(trace.rerun(1, dtype="float64"))
    (clone,) = (tensor for tensor in trace.tensors(1, "outputs") if tensor.dtype == PACKED)
    assert_holds(clone, PACKED, meaning(BITS, PACKED))


@pytest.mark.parametrize("dtype", [*FLOAT8, "float4_e2m1fn", PACKED])
def test_synth_rounds_as_ml_dtypes_does(tmp_path, dtype):
    def made(name):
        (tmp_path / "scenario").write_text(f"steps 1\ngraph nodes=11 shape=500 dtype={name}")
        steptape_command("synth", tmp_path / "scenario", "-o", tmp_path / name)
        return steptape.open(tmp_path / name)

    exact, tensors = made("float64"), [tensor for tensor in made(dtype).tensors(0) if tensor.dtype == dtype]
    assert tensors
    for tensor in tensors:
        values, drawn = tensor.values(), exact.tensor(tensor.name, 0).values()
        if "float4" in dtype:  # It is drawn from the whole numbers 1 to 9.
            nearest = np.arange(10.0).astype(values.dtype).astype(np.float64)
            assert set(nearest[1:]) <= set(np.abs(values.astype(np.float64)).flat) <= set(nearest)
        else:
            wanted = np.maximum(np.abs(drawn), 2.0**-127) if "e8m0" in dtype else drawn
            np.testing.assert_array_equal(values, wanted.astype(values.dtype))
