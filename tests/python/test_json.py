"""A result has the same fields and values in Python and in JSON."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import steptape
from support.commands import steptape_json

VALUES = np.float32([1, 2, 3])


def plain(value: Any) -> Any:
    """As JSON would give it back."""
    if isinstance(value, steptape.Trigger):  # The other fields are for a callback.
        return {key: getattr(value, key) for key in ("step", "attempt", "rank", "reason", "tensor")}
    if dataclasses.is_dataclass(value):
        return plain(vars(value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def record(path: Path, error: float = 0, **options: Any) -> steptape.Trace:
    with steptape.Recorder(path, keep="*", trigger="nan", **options) as rec:
        for step in range(2):
            with rec.step(tags={"batch": step}):
                exchange = steptape.Collective("world", [0, 2, 4, 6], step)
                rec.op("sum", type="AllReduce", outputs=VALUES + np.float32(error), collective=exchange)
                rec.op("log", type="Log", inputs="sum", arguments="base=2", outputs=VALUES * (np.nan if step else 1))
    return steptape.open(path)


def test_a_step_with_its_ops_and_summaries(path: Path) -> None:
    trace, listing = record(path), steptape_json("ls", path)
    assert [op["arguments"] for op in listing["ops"]] == ["", "base=2"]
    assert listing["ops"][0]["collective"]["ranks"] == [0, 2, 4, 6]
    step = plain(trace.step(1))
    assert step.pop("number") == listing["step"]
    assert step == {key: listing[key] for key in step}
    for tensor, row in zip(trace.tensors(1), listing["tensors"], strict=True):
        assert plain(tensor.summary) == row["summary"] | {"fingerprint": int(row["summary"]["fingerprint"], 16)}


@pytest.mark.parametrize("rules", [[], ["nan", "inf"]])
def test_a_check(path: Path, rules: list[str]) -> None:
    report = record(path, rank=3).check(rules)
    assert (report.steps, report.finished, [each.hits for each in report.rules]) == (2, True, [1, 0] if rules else [])
    assert report.triggers == steptape.open(path).triggers == [steptape.Trigger("nan", 1, "log", 0, 3)]
    verdict = steptape_json("check", path, *(f"--watch={rule}" for rule in rules), status=1)
    assert [verdict.pop(key) for key in ("verdict", "not_recorded_count", "trigger_count")] == ["findings", 0, 1]
    assert verdict.pop("summary").startswith("Found ")
    assert plain(report) == verdict


def test_an_explanation(path: Path) -> None:
    assert plain(record(path).why()) == steptape_json("why", path, status=1)


@pytest.mark.parametrize("close", [False, True])
def test_a_diff(tmp_path: Path, close: bool) -> None:
    a, b = record(tmp_path / "a", environment={"k": "1"}), record(tmp_path / "b", 2**-20, environment={"k": "2"})
    report = steptape.diff(a, b, close=close)
    printed = steptape_json("diff", a.path, b.path, *["--close"] * close, status=0 if close else 1)
    assert plain(report) == printed
    if close:
        assert (printed["farthest"]["tensor"], printed["farthest"]["closeness"]["max_abs_error"]) == ("sum", 2**-20)
    else:
        assert printed["environment"] == [{"key": "k", "a": "1", "b": "2"}]


def test_attempts_triggers_and_gaps(path: Path) -> None:
    record(path)
    (file,) = path.glob("*.steps")
    damaged = bytearray(file.read_bytes())
    damaged[len(damaged) // 2] ^= 0xFF
    file.write_bytes(damaged)
    trace, info = steptape.open(path), steptape_json("info", path)
    assert info["gaps"]
    assert plain(trace.gaps) == info["gaps"]
    assert plain(trace.triggers) == info["triggers"]
    (attempt,), (printed,) = plain(trace.attempts), info["attempts"]
    assert (attempt.pop("number"), len(attempt.pop("steps"))) == (printed["attempt"], printed["steps"])
    assert attempt == {key: printed[key] for key in attempt}


def test_rollups(path: Path) -> None:
    with steptape.Recorder(path, keep="*", budget="1MiB", max_stall=math.inf) as rec:
        for step in range(2000):
            with rec.step():
                rec.op("noise", outputs=np.random.default_rng(step).random(200))
                rec.op("ramp", outputs=np.float32([step, -step]))
                rec.op("void", outputs=np.float32([np.nan]))
    ramp, void = (steptape_json("show", path, name)["rollups"] for name in ("ramp", "void"))
    assert plain([steptape.open(path).rollups(name) for name in ("ramp", "void")]) == [ramp, void]
    last = ramp[0]["last_step"]
    extremes = {"min": (-last, last), "max": (last, last), "lowest_abs_mean": (0, 0), "highest_abs_mean": (last, last)}
    for name, expected in extremes.items():
        assert (ramp[0][name], ramp[0][f"{name}_step"]) == expected
        assert (void[0][name], void[0][f"{name}_step"]) == ("nan", None)
