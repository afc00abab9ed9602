import re
import subprocess
import sys

import numpy as np
import pytest

import steptape
from support.commands import BIN, ROOT

pytestmark = pytest.mark.slow


def test_the_trainer_learns_on_two_streams_until_float16_overflows(demo_trace):
    trace = steptape.open(demo_trace)
    first = trace.check().hits[0]
    accuracy = [event.value for event in trace.events() if event.name == "accuracy"]
    assert accuracy[0] < 0.5
    assert np.mean(accuracy[first.step - 20 : first.step]) > 0.9
    assert accuracy[-1] < 0.5
    assert (first.condition, first.op_type) == ("overflow", "Exp")
    assert {op.stream for op in trace.step(0).ops} == {None, 0, 1}

    file, line = first.source.split(":")
    assert '"Exp"' in (ROOT / file).read_text().splitlines()[int(line) - 1]
    logits = trace.tensor(first.tensor.replace("exp", "logits"), first.step).values()
    with np.errstate(over="ignore"):
        expected = np.exp(logits.astype(np.float32)).astype(np.float16)
    assert np.isinf(expected).any()
    np.testing.assert_allclose(trace.tensor(first.tensor, first.step).values(), expected, rtol=1e-3, atol=1e-7)


def test_the_demo_names_the_op_and_its_advice_works(path):
    output = subprocess.run([ROOT / "examples/demo.sh", BIN, path], check=True, capture_output=True, text=True).stdout
    assert re.search(r"The first is in step \d+, in worker\d/exp: the device reported an overflow", output)
    advice = [
        line for line in output.split("Next, try:")[1].splitlines() if re.search(r"steptape (ls|show|check) ", line)
    ]
    assert [subprocess.run(line, shell=True, capture_output=True).returncode for line in advice] == [0, 0, 1]


def test_the_pytorch_example_finds_the_padded_row(path):
    command = [sys.executable, ROOT / "examples/torch_training.py", path]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "step 57, in 0/div-0 (aten::div)" in output
    assert "all zero: [63]" in output


@pytest.mark.parametrize("library", ["grpc", "protobuf"])
def test_the_recorder_and_the_extension_bring_no_grpc_into_the_host(library):
    def links(binary):
        return library in subprocess.run(["ldd", binary], check=True, capture_output=True, text=True).stdout

    assert links(BIN / "steptape")
    assert not links(BIN / "fp16_trainer")
    assert not links(steptape._native.__file__)
