import numpy as np
import pytest

import steptape
from support.commands import steptape_command, steptape_json

ADD, WEIGHT = "net.layer1/add", "net.layer1.weight"


def fingerprints(trace):
    steps = ["initial", *trace.steps]
    return {(step, tensor.name): tensor.summary.fingerprint for step in steps for tensor in trace.tensors(step)}


def changed(a, b):
    before, after = fingerprints(a), fingerprints(b)
    return {place for place in before if before[place] != after[place]}


def test_the_seed_decides_every_number(steptape_synth):
    first, other = steptape_synth("seed 4\nsteps 3"), steptape_synth("steps 3", seed=5)
    assert changed(first, steptape_synth("steps 3", seed=4)) == set()
    assert changed(first, other) == set(fingerprints(first))


def test_a_healthy_run_has_no_findings_and_is_marked(steptape_synth, demo_trace):
    trace = steptape_synth("steps 300")
    assert steptape_json("check", trace.path)["hit_count"] == 0
    assert "SYNTHETIC" in steptape_command("info", trace.path).stdout.splitlines()[0]
    assert [steptape_json("info", path)["synthetic"] for path in (trace.path, demo_trace)] == [True, False]
    assert (trace.synthetic, steptape.open(demo_trace).synthetic) == (True, False)


@pytest.mark.parametrize(
    ("event", "holds"),
    [
        ("nan(count=3)", lambda new, old: np.isnan(new).sum() == 3 and (new == old).sum() == 29),
        ("inf", lambda new, old: np.isposinf(new).sum() == 1 and (new == old).sum() == 31),
        ("explode(scale=50)", lambda new, old: np.allclose(new, old * 50)),
        ("vanish", lambda new, old: np.allclose(new, old * 1e-10, atol=0)),
        ("zero(percent=25)", lambda new, old: (new == 0).sum() == 8 and (new == old).sum() == 24),
        ("shift(by=-3)", lambda new, old: np.allclose(new, old - 3)),
    ],
)
def test_an_event_changes_its_tensor_and_no_other(steptape_synth, event, holds):
    healthy, planted = steptape_synth("steps 4"), steptape_synth(f"steps 4\n{event} on {ADD} at 2")
    assert changed(healthy, planted) == {(2, ADD)}
    assert holds(planted.tensor(ADD, 2).values(), healthy.tensor(ADD, 2).values())


def test_a_nan_spreads_from_a_weight_to_what_reads_it_next(steptape_synth):
    trace = steptape_synth(f"nan on {WEIGHT} at 1\nnan(spread=1) on {WEIGHT} at 1")
    hits = [(hit.step, hit.tensor) for hit in trace.check("nan").hits]
    assert hits[:3] == [(1, WEIGHT), (2, "net.layer1/matmul"), (2, ADD)]
    assert hits[-1] == (2, "net.layer0/matmul-grad")


def test_frozen_and_updated_weights(steptape_synth):
    trace = steptape_synth(f"steps 5\nfreeze on {WEIGHT} at 1-2\nupdate(ratio=0.25) on {WEIGHT} at 4")
    values = np.array([trace.tensor(WEIGHT, step).values() for step in range(5)])
    ratios = np.abs(np.diff(values, axis=0) / values[:-1]).mean(axis=(1, 2))
    assert list(ratios) == [0, 0, pytest.approx(0.01, rel=0.2), pytest.approx(0.25)]


def test_an_overflow_is_reported_by_stream_and_task(steptape_synth):
    trace = steptape_synth(f"graph streams=2\noverflow on {ADD} at 3")
    assert [(hit.step, hit.tensor) for hit in trace.check("overflow").hits] == [(3, ADD)]
    assert {op.stream for op in trace.step(3).ops if op.name.startswith("net.layer")} == {0, 1}


def test_every_dtype_holds_the_numbers_that_numpy_would_round_to(steptape_synth):
    exact = steptape_synth("steps 1\ngraph nodes=56 shape=500 dtype=float64")
    tensors = steptape_synth("steps 1\ngraph nodes=56 shape=500 dtype=all").tensors(0)
    assert len({tensor.dtype for tensor in tensors}) == 17
    for tensor in tensors:
        values = tensor.values()
        if "float" in tensor.dtype:
            np.testing.assert_array_equal(values, exact.tensor(tensor.name, 0).values().astype(values.dtype))
        else:
            assert 0 < np.abs(values).max() <= 9, tensor.dtype


@pytest.mark.parametrize("nodes", [11, 12, 19, 20, 100_000])
@pytest.mark.slow
def test_a_graph_has_as_many_nodes_as_asked_for(steptape_synth, nodes):
    assert len(steptape_synth(f"steps 1\nkeep none\ngraph nodes={nodes} shape=2").names) == nodes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_scenario_reads_alike_however_it_was_saved(steptape_synth, tmp_path, encoding):
    file = tmp_path / "scenario.txt"
    file.write_text(f"\nNaN on {ADD} at 1  # Here\n\n\t steps  3 ", encoding=encoding, newline="\r\n")
    assert fingerprints(steptape_synth(file)) == fingerprints(steptape_synth(f"steps 3\nnan on {ADD} at 1"))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("steps 5", "given twice"),
        ("seed x", "whole number"),
        ("nam on net/loss", "cannot start with 'nam'"),
        ("nan", "say where"),
        ("nan on net.layer1/ad", ADD),
        ("nan on net/loss at 3", "0 to 2"),
        ("nan(cont=2) on net/loss", "count"),
        ("zero(percent=101) on net/loss", "100"),
        ("freeze on net/loss", "needs a parameter"),
        ("overflow on net/loss at initial", "initial state"),
        ("keep absent", "no tensor matches"),
        ("graph nodes=100001", "11 to 100000"),
        ("graph dtype=float33", "float32"),
        ("graph shape=99999x99999x99999x99999", "elements"),
        ("graph shape=9223372036854775807x2x0", "one axis"),
        ("graph file=absent.pb", "absent.pb"),
        ("graph file=scenario.txt", "graph"),
    ],
)
def test_a_mistake_is_reported_with_its_line(tmp_path, path, line, complaint):
    file = tmp_path / "scenario.txt"
    file.write_text(f"steps 3\n\n# A comment\n{line}\n", newline="\r\n")
    assert complaint in steptape_command("synth", file, "-o", path, status=2).stderr.partition(f"{file}:4: ")[2]
    assert not path.exists()


def test_it_refuses_a_huge_trace_and_overwrites_nothing(steptape_synth, tmp_path):
    with pytest.raises(ValueError, match="the limit is 64"):
        steptape_synth("steps 10000000\ngraph nodes=1000")
    (tmp_path / "scenario.txt").write_text("steps 1")
    assert "exists" in steptape_command("synth", tmp_path / "scenario.txt", "-o", tmp_path, status=2).stderr
