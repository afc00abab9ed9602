"""Compiled code under DDP and FSDP2, on two gloo processes."""

import json
import os
import subprocess
import sys

import pytest

import steptape
from compiled import ranks, ways
from support.commands import ROOT
from support.models import line_with

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("ranks")
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "TORCHINDUCTOR_CACHE_DIR": str(made / "inductor")}
    variables["PYTHONPATH"] = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=2", ranks.__file__, made], env=os.environ | variables, check=True)
    return made


@pytest.mark.parametrize("way", ranks.WAYS)
def test_the_run_is_unchanged_and_the_nan_is_placed(folder, way):
    recorded, plain = json.loads((folder / "facts.json").read_text())[way]
    assert recorded == plain
    trace = steptape.open(folder / way)
    (hit,), origin = trace.check().hits, trace.why(recompute=True).origin
    assert (hit.step, hit.rank, hit.scope) == (ways.BAD_STEP, ranks.BAD_RANK, "blocks.1.gate")
    assert (origin.op_type, origin.scope) == ("aten::log", "blocks.1.gate")
    assert origin.source == line_with(ways.__file__, "# guilty")
    report = steptape.open(folder / way, rank=0).rerun(1)
    assert (report.mismatched, report.unverified, report.close > 0) == (0, 0, True)


def test_ddp_has_split_the_graph(folder):
    starts = [op for op in steptape.open(folder / "ddp-inside").step(1).ops if op.op_type == "CompiledFunctionBackward"]
    assert len(starts) > 2
