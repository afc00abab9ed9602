"""Each way to compile, from a cold cache, a warm one, and one that was filled without Steptape."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import steptape
from compiled import ways
from steptape import _native
from steptape.torch._capture.build import probe_path
from steptape.torch._rerun import recipe
from support.commands import ROOT
from support.models import line_with

pytestmark = pytest.mark.slow

INDUCTOR = [
    *("whole", "in-place", "blocks", "with-loss", "optimizer", "graph-break", "dynamic", "recompile", "checkpoint"),
    *("checkpointed-blocks", "reduce-overhead", "hooked", "triton"),
]
OP_BY_OP = ["eager", "aot_eager", "checkpoint-eager", "checkpoint-aot_eager"]
CACHES = ["cold", "warm", "foreign"]
GUILTY = line_with(ways.__file__, "# guilty")


class Runs:
    def __init__(self, folder):
        self.folder = folder
        self.plain_cold = self.run("plain")
        self.facts = {"foreign": self.run("foreign", ["uncompiled"])}
        for graphs in ("fxgraph", "aotautograd"):  # The kernels stay, which saves the time of the C++ compiler.
            shutil.rmtree(folder / "inductor" / graphs)
        self.facts |= {"cold": self.run("cold"), "warm": self.run("warm")}
        self.plain_warm = self.run("plain")

    def run(self, name, more=()):
        cache = self.folder / "steptape"
        if not cache.exists():
            cache.mkdir()
            (cache / "probes").symlink_to(probe_path().parent)
        variables = {
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
            "STEPTAPE_CACHE": str(cache),
            "TRITON_INTERPRET": "1",
            "OMP_NUM_THREADS": "1",
            "PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]),
        }
        command = [sys.executable, ways.__file__, name, *INDUCTOR, *OP_BY_OP, *more]
        done = subprocess.run(command, cwd=self.folder, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def trace(self, cache, way):
        return steptape.open(self.folder / cache / way)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("ways"))


def module_outputs(trace, step):
    ops = [op for op in trace.step(step).ops if "module" in op.meaning.effects and op.phase == "forward" and op.outputs]
    return {op.name: trace.tensor(op.name, step, call=op.call) for op in ops}


@pytest.mark.parametrize("way", INDUCTOR + OP_BY_OP)
def test_recording_changes_no_bit_no_code_no_cache_key_and_no_compilation(runs, way):
    for cache, plain in (("cold", runs.plain_cold), ("warm", runs.plain_warm), ("foreign", runs.plain_warm)):
        recorded, expected = dict(runs.facts[cache][way]), dict(plain[way])
        if way == "optimizer":  # Dynamo looks at fewer of the frames around the step, none of which has a graph.
            assert recorded.pop("frames") <= expected.pop("frames")
        if cache == "foreign":  # The plain run came later, and found one more entry for a dynamic graph.
            assert set(recorded.pop("keys")) <= set(expected.pop("keys"))
        assert recorded == expected, cache
    assert runs.plain_cold["whole"]["misses"] == [2, 1]  # So that cache was cold.


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("way", INDUCTOR + OP_BY_OP)
def test_check_places_a_nan_in_its_module(runs, cache, way):
    trace = runs.trace(cache, way)
    (hit,) = trace.check().hits
    assert trace.steps == list(range(ways.STEPS))
    assert (hit.condition, hit.step, hit.scope, hit.source) == ("nan", ways.BAD_STEP, "blocks.1.gate", GUILTY)
    assert hit.op_type == ("inductor::fused" if way in INDUCTOR else "aten::log")
    assert hit.source_text == "return x * size.log()  # guilty"


@pytest.mark.parametrize("way", ["whole", "blocks", "graph-break", "dynamic", "checkpoint", "triton"])
def test_why_names_the_op_inside_the_kernel(runs, way):
    origin = runs.trace("foreign", way).why(recompute=True).origin
    assert (origin.op_type, origin.scope, origin.source) == ("aten::log", "blocks.1.gate", GUILTY)


@pytest.mark.parametrize("way", ["with-loss", "optimizer", "recompile", "checkpointed-blocks", "triton", "aot_eager"])
def test_a_healthy_step_reruns(runs, way):
    report = runs.trace("cold", way).rerun(2)
    assert (report.mismatched, report.unverified, report.unsupported, report.wrong_kernels) == (0, 0, 0, [])
    assert report.verified > 0
    assert (report.close > 0) == (way in INDUCTOR)


@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("way", INDUCTOR + OP_BY_OP)
def test_a_modules_output_is_the_eager_runs(runs, cache, way):
    eager, compiled = (module_outputs(runs.trace(*run), 0) for run in (("foreign", "uncompiled"), (cache, way)))
    layers = {f"blocks.{block}.{layer}" for block in range(3) for layer in ("up", "gate", "down")}
    assert layers | {"head"} <= compiled.keys() <= eager.keys()
    for name, ours in compiled.items():
        theirs = eager[name]
        assert ours.shape == theirs.shape, name
        np.testing.assert_allclose(*([t.summary.min, t.summary.max, t.summary.l2] for t in (ours, theirs)), rtol=1e-4)


@pytest.mark.parametrize("way", ["whole", "blocks", "triton"])
def test_a_kernel_has_its_edges_its_fused_ops_and_its_forward_op(runs, way):
    ops = {op.name: op for op in runs.trace("warm", way).step(1).ops}
    kernel = ops["blocks.2.gate/fused-0"]
    assert set(kernel.inputs) == {"blocks.2.up/addmm-0", "blocks.2.gate.floor"}
    assert kernel.arguments.startswith("kernel=triton_" if way == "triton" else "kernel=cpp_fused_")
    assert [(op.op_type, op.scope, op.source_text.split()[0]) for op in kernel.fused] == [
        ("abs", "blocks.2.gate", "size"),
        ("add", "blocks.2.gate", "size"),
        ("log", "blocks.2.gate", "return"),
        ("mul", "blocks.2.gate", "return"),
    ]
    assert kernel.name in ops["blocks.2.down/addmm-0"].inputs
    assert ops[f"{kernel.name}/backward/fused-0"].forward == kernel.name
    (product,) = ops["blocks.2.up.weight.grad"].inputs
    assert (ops[product].op_type, ops[product].forward) == ("aten::mm", "blocks.2.up/addmm-0")


def test_a_warm_cache_gives_the_trace_of_a_cold_one(runs):
    for way in INDUCTOR:
        assert runs.trace("cold", way).step(1).ops == runs.trace("warm", way).step(1).ops, way


def test_no_kernels_source_is_in_a_trace(runs):
    trace = _native.Trace.open(_native.Source(os.fsencode(runs.folder / "cold/whole"), 0, None))
    graphs = [each for each in recipe.read_recipe(trace, 1).instructions if isinstance(each, recipe.Graph)]
    source = b"".join(graph.description.read_bytes().tobytes() for graph in graphs)
    assert b"aten.log.default" in source
    assert b"out_ptr" not in source
