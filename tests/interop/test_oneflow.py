"""Holds traces of real OneFlow runs to OneFlow's own values. programs/oneflow_runs.py makes both."""

import contextlib
import json
import os
import re
import socket
import subprocess

import numpy as np
import pytest

import steptape
from support.commands import ROOT
from support.frameworks import PROGRAMS, environment_of, run_in
from support.reports import assert_clean


def run_on_two_ranks(program, cwd):
    """Sets what OneFlow's launcher would. A rank that fails waits for the other, so their output goes to files."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    variables = os.environ | {
        "PYTHONPATH": str(ROOT / "python"),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": "2",
        "OMP_NUM_THREADS": "1",
        "ONEFLOW_RPC_CLIENT_SLEEP_SECONDS": "1",  # Between tries to connect.
    }
    command, ranks = [environment_of("oneflow") / "bin/python", program], []
    try:
        for rank in "01":
            with (cwd / f"{rank}.log").open("w") as log:
                own = variables | {"RANK": rank, "LOCAL_RANK": rank}
                ranks.append(subprocess.Popen(command, cwd=cwd, env=own, stdout=log, stderr=log))
        with contextlib.suppress(subprocess.TimeoutExpired):
            for process in ranks:
                process.wait(timeout=120)
    finally:
        for process in ranks:
            process.kill()
    logs = [(cwd / f"{rank}.log").read_text() for rank in "01"]
    assert [process.wait() for process in ranks] == [0, 0], "\n".join(logs)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oneflow")
    run_in("oneflow", PROGRAMS / "oneflow_runs.py", cwd=folder, variables={"OMP_NUM_THREADS": "1"})
    return folder


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("oneflow-ranks")
    run_on_two_ranks(PROGRAMS / "oneflow_runs.py", folder)
    return folder


def facts_of(folder, rank=0):
    return json.loads((folder / f"facts.{rank}.json").read_text())


def bits(array):
    return array.dtype, array.shape, array.tobytes()


def own_values(folder, name, rank=0):
    return {key: bits(array) for key, array in np.load(folder / f"{name}.{rank}.npz").items()}


def assert_has_own_values(folder, name):
    trace, expected = steptape.open(folder / name), own_values(folder, name)
    assert expected
    for key, value in expected.items():
        step, tensor = key.split("/", 1)
        assert bits(trace.tensor(tensor, step if step == "initial" else int(step)).values()) == value, key
    assert facts_of(folder)[f"{name}.faults"] == 0


@pytest.mark.parametrize("name", ["local", "inference"])
def test_the_trace_has_the_values_of_oneflow(alone, name):
    assert_has_own_values(alone, name)


@pytest.mark.parametrize("name", ["global", "rows", "placements"])
def test_whole_tensors_equal_what_oneflow_gathers(pair, name):
    assert_has_own_values(pair, name)


def test_training_has_the_same_bits_without_it(alone, pair):
    assert own_values(alone, "local") == own_values(alone, "local-bare")
    for rank in (0, 1):
        assert own_values(pair, "global", rank) == own_values(pair, "global-bare", rank)


def test_recording_does_not_communicate(pair):
    assert steptape.open(pair / "one-sided").missing_ranks == [1]
    assert own_values(pair, "one-sided") == own_values(pair, "global-bare")


@pytest.mark.parametrize(
    ("run", "name", "sbp", "shapes"),
    [
        ("global", "up.weight", ("S(0)",), [(3, 4), (2, 4)]),
        ("global", "up.weight.opt.momentum_buf", ("S(0)",), [(3, 4), (2, 4)]),
        ("global", "up", ("S(1)",), [(7, 3), (7, 2)]),
        ("global", "down", ("P(sum)",), [(7, 3), (7, 3)]),
        ("global", "gain", ("B",), [(3,), (3,)]),
        ("rows", "input.0", ("S(0)",), [(4, 4), (3, 4)]),
        ("placements", "mesh", ("S(1)", "B"), [(3, 3), (3, 2)]),
    ],
)
def test_each_rank_has_its_part(pair, run, name, sbp, shapes):
    parts = [steptape.open(pair / run).tensor(name, 0, rank=rank) for rank in (0, 1)]
    assert [part.shape for part in parts] == shapes
    assert {(part.placement.sbp, part.placement.ranks, part.placement.cut) for part in parts} == {
        (sbp, (0, 1), "balanced")
    }


def test_a_partial_sum_is_no_copy(pair):
    assert facts_of(pair)["global.sbp"]["down"] == "oneflow.sbp.partial_sum"
    trace = steptape.open(pair / "global")
    first, second = (trace.tensor("down", 0, rank=rank).values() for rank in (0, 1))
    assert first.all()
    assert second.all()
    assert (first != second).all()


def test_a_rank_has_nothing_of_another_stage(pair):
    names = [set(steptape.open(pair / "placements", rank=rank).names) for rank in (0, 1)]
    assert names[1] - names[0] >= {"stage", "stage.weight"}
    assert steptape.open(pair / "placements").check("nan").not_recorded == []


def test_the_ranks_are_clean_and_agree(pair):
    trace = steptape.open(pair / "global")
    assert_clean(trace.check("nan"))
    assert trace.diff_ranks().equal
    assert [event.value for event in trace.events() if event.name == "loss"] == facts_of(pair)["global.losses"]


def test_modules_and_their_edges(alone):
    trace = steptape.open(alone / "local")
    ops = {op.name: op for op in trace.step(2).ops}
    order = [name for name, op in ops.items() if op.kind in ("input", "output")]
    assert order == ["input.0", "input.scale", "fc", "norm", "drop", "head", "Net", "optimizer"]
    assert ops["fc"].inputs == ("input.0", "input.scale", "fc.weight", "fc.bias")
    assert set(ops["head"].inputs) == {"fc", "drop", "head.weight", "head.bias"}  # Through a sum.
    assert ops["Net"].inputs == ("head",)
    assert (ops["fc.weight.grad"].phase, ops["fc.weight.grad"].forward) == ("backward", "fc")
    assert re.search(r"oneflow_runs.py:\d+$", ops["fc"].source)
    assert trace.tensor("norm.running_var", 2).kind == "state"
    assert trace.attempts[0].environment["oneflow"].startswith("0.9.0")


def test_an_evaluation_joins_the_step_before(alone):
    trace = steptape.open(alone / "local")
    assert trace.steps == [0, 1, 2, 3]
    assert [op.graph for op in trace.step(1).ops if op.name == "Net"] == ["", "evaluation"]


def test_without_an_optimizer_each_call_is_a_step(alone):
    trace = steptape.open(alone / "inference")
    assert [op.name for op in trace.step(1).ops] == ["input.0"]  # This call raised.
    edges = [op.inputs[0] for op in trace.step(2).ops if op.kind == "output"]
    assert edges == ["input.0", "0", "1", "2"]


def test_bfloat16_is_not_widened(alone):
    narrow = steptape.open(alone / "inference").tensor("narrow", 2)
    assert (narrow.dtype, narrow.values().tolist()) == ("bfloat16", facts_of(alone)["narrow"])


def test_why(alone):
    found = steptape.open(alone / "local-nan").why("head.weight", 3)
    assert (found.origin.step, found.origin.tensor, found.outside) == (2, "input.scale", "input")


def test_diff(alone):
    assert steptape.diff(alone / "local", alone / "local-again").equal
    faster = steptape.diff(alone / "local", alone / "local-faster")
    assert (faster.first.step, faster.first.tensor, faster.cause) == (0, "optimizer", "program")


def test_a_fault_leaves_training_alone_unless_strict(alone):
    facts = facts_of(alone)
    assert facts["local-faulty.faults"] > 0
    assert own_values(alone, "local-faulty") == own_values(alone, "local-bare")
    assert re.fullmatch("RecordingError: .*ZeroDivisionError.*", facts["strict"])


def test_closing_removes_the_hooks(alone):
    assert facts_of(alone)["restored"]
    assert facts_of(alone)["local.restored"]


def test_the_manual(tmp_path):
    (example,) = re.findall("```python\n(.*?)```", (ROOT / "docs/oneflow.md").read_text(), re.DOTALL)
    (tmp_path / "train.py").write_text(example)
    run_on_two_ranks("train.py", tmp_path)
    trace = steptape.open(tmp_path / "trace")
    assert [trace.tensor("weight", 2, rank=rank).shape for rank in (None, 0, 1)] == [(5, 4), (3, 4), (2, 4)]


def test_a_loop_without_backward_does_not_pile_up_graphs(alone):
    assert facts_of(alone)["batches_held"] < 10  # Of 30.
