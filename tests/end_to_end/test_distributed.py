"""Four gloo processes on loopback, started by torchrun. PyTorch's own `full_tensor()` gives the right answers."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import steptape
from support import distributed_runs as runs
from support.commands import ROOT, steptape_command, steptape_json, wait_for

pytestmark = pytest.mark.slow

LAST = runs.STEPS - 1
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def command(folder, *names):
    return [*TORCHRUN, f"--nproc-per-node={runs.RANKS}", runs.__file__, folder, *names]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("gloo")
    subprocess.run(command(made), env=LOOPBACK, check=True, timeout=900)
    return made


def wholes(folder, run):
    return {name: tensor.numpy() for name, tensor in torch.load(folder / f"{run}.pt").items()}


def fingerprints_of(tensors, path):
    with steptape.Recorder(path) as rec, rec.step():
        for name, tensor in tensors.items():
            rec.op(name, outputs=tensor)
    return {name: steptape.open(path).tensor(name, 0).summary.fingerprint for name in tensors}


@pytest.mark.parametrize("run", ["ddp", "fsdp", "fsdp1", "tp"])
def test_recording_changes_no_bit(folder, run):
    recorded, plain = wholes(folder, run), wholes(folder, f"{run}-plain")
    assert {name: a.tobytes() for name, a in recorded.items()} == {name: a.tobytes() for name, a in plain.items()}


@pytest.mark.parametrize("run", ["ddp", "ddp-accumulated", "ddp-unsynced", "hsdp", "tp", "strided"])
def test_a_healthy_run_has_no_findings(folder, run):
    assert steptape_json("check", folder / run)["hits"] == []
    report = steptape_json("diff", "--ranks", folder / run)
    assert report["equal"]
    assert report["tensors"] > 0
    info = steptape_json("info", folder / run)
    assert info["ranks"] == [0, 1, 2, 3]
    assert not any(info[key] for key in ("missing_ranks", "dead_ranks", "lagging_ranks", "stuck_collectives"))


@pytest.mark.parametrize("run", ["ddp-nan", "fsdp-nan", "tp-nan"])
@pytest.mark.parametrize("asked_of", [[], ["--rank", 0]])
def test_a_nan_is_traced_to_its_rank_and_op(folder, run, asked_of):
    origin = steptape_json("why", folder / run, *asked_of, status=1)["origin"]
    assert (origin["rank"], origin["step"], origin["op_type"]) == (runs.BAD_RANK, runs.BAD_STEP, "aten::sqrt")
    file, line = origin["source"].rsplit(":", 1)
    assert "The planted NaN" in (ROOT / file).read_text().splitlines()[int(line) - 1]
    hit = steptape_json("check", folder / run, status=1)["hits"][0]
    assert (hit["rank"], hit["tensor"]) == (runs.BAD_RANK, origin["tensor"])


@pytest.mark.parametrize(
    "run", ["ddp-nan-compressed", "by-hand-nan", "by-hand-nan-modules", "after-a-message-nan", "pipeline-nan"]
)
def test_other_ways_to_exchange_are_crossed_too(folder, run):
    for asked_of in ([], ["2.weight", "--rank", 3]):
        origin = steptape_json("why", folder / run, *asked_of, status=1)["origin"]
        assert (origin["rank"], origin["step"], origin["scope"]) == (runs.BAD_RANK, runs.BAD_STEP, "1")


def test_a_message_between_two_ranks_does_not_mix_up_the_collectives(folder):
    assert steptape_json("diff", "--ranks", folder / "after-a-message-nan", "--steps", "0-2")["equal"]


def test_a_ranks_own_gradient_is_no_copy(folder):
    assert steptape_json("diff", "--ranks", folder / "ddp", "--include", "gradients")["equal"]


def test_the_chain_shows_where_it_crosses(folder):
    text = steptape_command("why", folder / "ddp-nan", "--rank", 0, status=1).stdout
    assert all(part in text for part in ("RANK", "c10d::allreduce_", "from rank 2"))


@pytest.mark.parametrize("asked_of", [[], ["--rank", 0]])
def test_without_ops_it_is_traced_to_its_rank_and_module(folder, asked_of):
    origin = steptape_json("why", folder / "ddp-nan-modules", *asked_of, status=1)["origin"]
    assert (origin["rank"], origin["step"], origin["op_type"]) == (runs.BAD_RANK, runs.BAD_STEP, "Root")


def test_a_drift_of_one_bit_is_found_at_its_step(folder):
    report = steptape_json("diff", "--ranks", folder / "ddp-drift", status=1)
    first = report["first"]
    assert (first["rank"], first["step"], first["tensor"]) == (runs.BAD_RANK, runs.BAD_STEP, "2.weight")
    assert (report["agreeing"], report["by_majority"]) == ([0, 1, 3], True)


@pytest.mark.parametrize(
    "run", ["ddp", "fsdp", "fsdp-modules", "fsdp1", "fsdp1-modules", "hsdp", "tp", "strided", "placements"]
)
def test_whole_tensors_equal_full_tensor(folder, path, run):
    trace, expected = steptape.open(folder / run), wholes(folder, run)
    for name, fingerprint in fingerprints_of(expected, path).items():
        tensor = trace.tensor(name, trace.steps[-1])
        np.testing.assert_array_equal(tensor.values(), expected[name], name)
        assert tensor.summary.fingerprint == fingerprint, name


@pytest.mark.parametrize("run", ["fsdp-device", "tp-device"])
def test_summaries_from_a_device_add_up_too(folder, path, run):
    trace, expected = steptape.open(folder / run), wholes(folder, run)
    for name, fingerprint in fingerprints_of(expected, path).items():
        summary = trace.tensor(name, LAST).summary
        assert (summary.fingerprint, summary.max) == (fingerprint, expected[name].max()), name


def test_parts_are_cut_unevenly(folder):
    trace = steptape.open(folder / "fsdp")
    assert [trace.tensor("0.weight", 0, rank=rank).shape[0] for rank in trace.ranks] == [3, 3, 3, 1]
    assert [trace.tensor("2.weight.opt.momentum_buffer", 0, rank=r).shape[0] for r in trace.ranks] == [1, 1, 1, 0]
    assert str(steptape.open(folder / "hsdp").tensor("0.weight", 0).placement) == "sbp=B,S(0) mesh=2x2 ranks=0-3"
    assert "Sequential" in trace.names


@pytest.mark.parametrize("run", ["fsdp1", "fsdp1-flat", "fsdp1-modules"])
def test_a_healthy_run_of_fsdp1_is_clean(folder, run):
    report = steptape_json("check", folder / run)
    assert (report["verdict"], report["steps"]) == ("clean", runs.STEPS)


def test_a_flat_parameter_has_the_gradients_of_the_original_ones(folder):
    trace = steptape.open(folder / "fsdp1-flat")
    for name, expected in wholes(folder, "fsdp1").items():
        np.testing.assert_array_equal(trace.tensor(name, LAST).values(), expected, name)
    assert trace.tensor("0.weight.opt.momentum_buffer", LAST).whole_shape == (10, 6)
    assert not [name for name in trace.names if "flat_param" in name or "_fsdp_wrapped" in name]


def test_collectives_have_what_was_sent_and_received(folder):
    def exchanged(rank):
        trace = steptape.open(folder / "exchanges", rank=rank)
        found = {}
        for op in trace.step(0).ops:
            if op.collective and len(op.collective.ranks) == runs.RANKS:
                values = [
                    tensor.values().tolist()
                    for tensor in trace.tensors(0)
                    if tensor.place.tensor.split(":")[0] == op.name
                ]
                found[op.op_type, op.collective.sequence, op.collective.completed] = values
        return found

    first, last = exchanged(0), exchanged(3)
    broadcast = min(sequence for _, sequence, _ in first)
    assert {key[:2] for key in first} == {key[:2] for key in last}
    assert first["c10d::broadcast_", broadcast, True] == [[1, 1]]
    assert last["c10d::allgather_", broadcast + 1, False] == [[3]]
    assert last["c10d::allgather_", broadcast + 1, True] == [[0], [1], [2], [3]]
    assert last["c10d::allreduce_", broadcast + 2, False] == [[3, 3]]
    assert first["c10d::allreduce_", broadcast + 2, True] == last["c10d::reduce_", broadcast + 3, True] == [[6, 6]]
    assert first["c10d::allreduce_", broadcast + 4, True] == [[6, 6]]  # Before the division.


@pytest.mark.parametrize("run", ["ddp", "fsdp", "tp"])
def test_one_ranks_step_reruns_alone(folder, tmp_path, run):
    steptape_command("extract", folder / run, "--rank", 3, "--step", 2, "-o", tmp_path / "step.tape")
    for trace in (folder / run, tmp_path / "step.tape"):
        report = steptape_json("rerun", trace, "--rank", 3, "--step", 2)
        assert (report["mismatched"], report["unsupported"]) == (0, 0)
        assert report["verified"] > 20
    assert steptape_json("verify", tmp_path / "step.tape", "--rank", 3)["gaps"] == []


@pytest.mark.parametrize("run", ["ddp", "fsdp", "hsdp"])
def test_one_rank_is_compared_with_four(folder, tmp_path, run):
    runs.FOLDER = tmp_path
    runs.train("alone", runs.network(), split_batch=False)
    state = {"a": tmp_path / "alone", "b": folder / run, "include": "parameters"}
    assert steptape.diff(**state, steps="initial").equal
    report = steptape.diff(**state, close=True)
    assert (report.first, report.not_recorded, report.steps) == (None, 0, runs.STEPS)
    first = steptape.diff(tmp_path / "alone", folder / "fsdp-nan", include="parameters", close=True).first
    assert first.step == runs.BAD_STEP


@pytest.mark.parametrize("run", runs.HANGS)
def test_info_names_where_a_job_hangs_and_who_died(tmp_path, run):
    trace = tmp_path / run
    with subprocess.Popen(command(tmp_path, run), env=LOOPBACK, stderr=subprocess.DEVNULL) as job:
        try:
            wait_for((tmp_path / "hang.pid").exists, "the rank that sleeps")
            (stuck,) = wait_for(lambda: steptape_json("info", trace)["stuck_collectives"], "the others to wait")
            assert stuck["step"] == runs.BAD_STEP
            assert [(side["ranks"], side["op_type"]) for side in stuck["sides"]] == [
                ([0, 1, 3], "c10d::allreduce_"),
                ([2], None),
            ]
            assert "distributed_runs.py:" in stuck["sides"][0]["source"]
            assert "rank 2 did not start it" in steptape_command("info", trace).stdout
            os.kill(int((tmp_path / "hang.pid").read_text()), signal.SIGKILL)
            job.wait(timeout=120)
        finally:
            job.terminate()
    after = steptape_json("info", trace)
    assert runs.BAD_RANK in after["dead_ranks"]
    if run == "hang":
        assert after["stuck_collectives"] == [stuck]
    else:  # A rank that ends on the others' error leaves no word of an unrecorded step, and must not be blamed.
        assert all(left["sides"][-1] == stuck["sides"][-1] for left in after["stuck_collectives"])


def test_an_unchanged_script_is_recorded_under_torchrun(tmp_path):
    launch = command(tmp_path, "ddp-plain")
    steptape_command("record", "-o", tmp_path / "trace", "--", *launch, env=LOOPBACK)
    report = steptape_json("diff", "--ranks", tmp_path / "trace")
    assert (report["equal"], report["steps"]) == (True, runs.STEPS)
