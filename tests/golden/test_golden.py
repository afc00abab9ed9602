"""Every format version's traces open whole, and today's schema still describes them."""

import contextlib
import re
import subprocess

import numpy as np
import pytest

import steptape
from golden import runs
from support.commands import ROOT, steptape_json

VERSIONS = sorted(schema.parent for schema in runs.HERE.glob("*/trace.fbs"))
SCHEMA = ROOT / "schema/trace.fbs"
every_version = pytest.mark.parametrize("version", VERSIONS, ids=lambda folder: folder.name)


def test_todays_version_has_golden_traces(path):
    steptape.Recorder(path).close()
    major, minor = np.frombuffer((path / "rank0-attempt0-000000.steps").read_bytes()[8:12], "<u2")
    assert f"{major}.{minor}" in [version.name for version in VERSIONS]


@every_version
def test_the_mixed_trace(version):
    path = version / "mixed"
    assert steptape_json("verify", path)["gaps"] == []
    trace = steptape.open(path)
    assert trace.steps == list(range(7))
    assert [(a.state, a.run_id, a.steps[0]) for a in trace.attempts] == [
        ("died", "golden", 0),
        ("finished", "golden", 5),
    ]
    assert trace.attempts[0].threads == [steptape.Position(6, "inside_op", "fc/mm-0", "mm", "forward", "t.py:1")]
    assert trace.triggers == [steptape.Trigger("nan", runs.BAD_STEP, "fc/mm-0", 0, 0)]
    assert trace.step(6).tags == {"request": "é"}
    for step in trace.steps:
        assert trace.tensor("loss", step).values() == step / 2
        assert trace.tensor("fc/mm-0", step).summary.max == np.nanmax(runs.activation(step))
        assert trace.tensor("w.grad", step).summary.mean == pytest.approx(-runs.weight(step)[0].mean(dtype=float))
    for step in (0, 1, runs.BAD_STEP - 1, 5, 6):
        assert trace.tensor("w", step).values().tobytes() == runs.weight(step).tobytes()
    assert trace.tensor("fc/mm-0", runs.BAD_STEP).values().tobytes() == runs.activation(runs.BAD_STEP).tobytes()
    for dtype in runs.DTYPES:
        stored = trace.tensor(f"dtype.{np.dtype(dtype).name}", "initial").values()
        assert (stored.dtype, stored.shape, stored.tobytes()) == (dtype, (2, 3), runs.sample(dtype).tobytes())
    assert [(hit.step, hit.rule) for hit in trace.check(["nan", "overflow"]).hits] == [(3, "nan"), (4, "overflow")]


@pytest.mark.parametrize("version", VERSIONS[1:], ids=lambda folder: folder.name)
def test_the_trace_with_a_draft_and_an_exception(version):
    assert steptape_json("verify", version / "endings")["gaps"] == []
    report = steptape.open(version / "endings").check()
    found = {(hit.condition, hit.attempt, hit.step, hit.source) for hit in report.hits}
    assert found == {("nan", 0, runs.BAD_STEP, "t.py:1"), ("exception", 1, 1, "t.py:1")}
    assert (report.ending.state, report.replaced_steps) == ("exception", 2)


@every_version
def test_the_ring_trace(version):
    assert steptape_json("verify", version / "ring")["gaps"] == []
    trace = steptape.open(version / "ring")
    first, end = runs.BAD_STEP + 1, runs.BAD_STEP + 1 + runs.RING_STEPS
    assert trace.evicted == [range(first, trace.steps[0])]
    assert trace.steps == list(range(trace.steps[0], end))
    assert trace.rollups("loss")
    assert all(rollup.max == rollup.last_step / 2 for rollup in trace.rollups("loss"))


@every_version
def test_the_trace_of_two_ranks(version):
    trace = steptape.open(version / "ranks")
    whole, unsharded = trace.tensor("w", 0), steptape.open(version / "mixed").tensor("w", 0)
    assert whole.values().tobytes() == runs.weight(0).tobytes()
    assert (whole.summary.fingerprint, whole.placement.devices) == (unsharded.summary.fingerprint, (0, 1))
    assert trace.tensor("sum", 0).values() == 3
    assert trace.step(0).ops[0].collective == steptape.Collective("world", [0, 1], 7)


@every_version
def test_the_rerunnable_file(version):
    trace = steptape.open(version / "rerunnable.tape", recompute=True)
    report = trace.rerun("all")
    assert (report.steps, report.mismatched, report.unverified, report.unsupported) == ([1, 2], 0, 0, 0)
    weight = runs.train_exactly(lambda *_: contextlib.nullcontext())
    np.testing.assert_array_equal(trace.tensor("weight", 2).values(), weight)
    assert {op.op_type: op.arguments for op in trace.step(1).ops}["aten::slice"].startswith("start=1")


def declarations(schema):
    text = re.sub(r"//.*", "", schema.read_text())
    return {
        (kind, name): (
            base.strip(),
            [re.sub(r"\s", "", m) for m in re.split("," if kind == "enum" else ";", body) if m.strip()],
        )
        for kind, name, base, body in re.findall(r"(table|struct|enum) (\w+)([^{]*)\{(.*?)\}", text, re.DOTALL)
    }


def conforms(new, old):
    """flatc alone accepts a struct that has grown, and a table that has lost its last field."""
    if subprocess.run(["flatc", "--conform", old, new], capture_output=True).returncode != 0:
        return False
    now = declarations(new)
    for key, (base, members) in declarations(old).items():
        new_base, new_members = now.get(key, ("", []))
        if (new_base, new_members if key[0] == "struct" else new_members[: len(members)]) != (base, members):
            return False
    return True


@every_version
def test_the_schema_conforms(version):
    assert conforms(SCHEMA, version / "trace.fbs")


@pytest.mark.parametrize(
    ("old", "new", "allowed"),
    [
        ("  reason:string (id: 1);\n}", "  reason:string (id: 1);\n  more:int (id: 2);\n}", True),
        ("  reason:string (id: 1);\n}", "}", False),
        ("  id_high:ulong;", "  id_high:ulong;\n  more:ulong;", False),
        ("every:long = 1", "every:long = 2", False),
        ("started_ns:long", "started_ns:int", False),
        ("Scalar, Tensor", "Tensor, Scalar", False),
    ],
)
def test_the_conformance_check_tells_changes_apart(tmp_path, old, new, allowed):
    changed = tmp_path / "changed.fbs"
    assert old in SCHEMA.read_text()
    changed.write_text(SCHEMA.read_text().replace(old, new))
    assert conforms(changed, SCHEMA) == allowed
