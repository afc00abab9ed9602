"""What the server draws, against NumPy on the numbers that were recorded."""

import shutil

import numpy as np
import pytest

import steptape

pytestmark = pytest.mark.slow

NAN, INF, PARTIAL, ABSENT = 1, 2, 4, 8
STEPS, RESTART = 9000, 5000


def record(path, values, first=0, **options):
    """`values` is steps by layers by elements."""
    with steptape.Recorder(path, start_step=first, max_stall=600, **options) as rec:
        for layers in values:
            with rec.step():
                for layer, output in enumerate(layers):
                    rec.op(f"layer{layer // 2}/op-{layer}", outputs=output, source="")
                rec.log("loss", float(layers[0, 0]))


def pictures(viewer, **parameters):
    lines = viewer.lines("layers", **{"pattern": "outputs", "statistic": "largest"} | parameters)
    return [line.get("draft") or line["answer"] for line in lines if "progress" not in line]


def columns_of(picture, values):
    first, width, count = picture["columns"].values()
    return [values[start : start + width] for start in range(first, first + width * count, width)]


def test_every_cell_at_every_zoom_is_the_extreme_of_its_steps(serve, path):
    random = np.random.default_rng(0)
    values = random.standard_normal((STEPS, 6, 3)).astype(np.float32)
    values[tuple(random.integers(0, values.shape, (30, 3)).T)] = random.choice([np.nan, np.inf, -1e30], 30)
    record(path, np.concatenate([values[:RESTART], np.full((200, 6, 3), 1e35, np.float32)]))
    record(path, values[RESTART:], first=RESTART)
    viewer, widths = serve(path), set()
    for count in (STEPS, 4000, 700, 65, 1):
        first = int(random.integers(0, STEPS - count + 1)) if count != 700 else RESTART - 300
        for picture in pictures(viewer, first=first, last=first + count - 1):
            widths.add(picture["columns"]["width"])
            assert [row["label"] for row in picture["rows"]] == ["layer0", "layer1", "layer2"]
            for layer, row in enumerate(picture["rows"]):
                cells = columns_of(picture, values[:, 2 * layer : 2 * layer + 2])
                assert row["values"] == pytest.approx([abs(x[np.isfinite(x)]).max() for x in cells], rel=1e-4)
                assert row["flags"] == [NAN * np.isnan(x).any() + INF * np.isinf(x).any() for x in cells]
                for step, tensor, value, flags in zip(
                    *map(row.get, ("steps", "tensors", "values", "flags")), strict=True
                ):
                    cause = values[step, int(picture["tensors"][tensor][-1])]
                    assert not np.isfinite(cause).all() if flags & NAN else np.isclose(abs(cause), value, 1e-4).any()
            losses = [x[np.isfinite(x)] for x in columns_of(picture, values[:, 0, 0])]
            assert picture["logged"][0]["min"] == [x.min() if x.size else None for x in losses]
    assert {1, 64} <= widths


def test_one_step_in_a_million_stands_out(serve, steptape_synth):
    trace = steptape_synth("steps 1000000\nkeep none\ngraph nodes=11 shape=1\nexplode on net.layer0/add at 765432")
    viewer, (first, last) = serve(trace.path), (0, 999_999)
    for _ in range(3):
        for picture in pictures(viewer, first=first, last=last, scope="net.layer0/add"):
            (row,) = picture["rows"]
            (column,) = np.flatnonzero(np.array(row["values"]) > 1000)
            assert row["steps"][column] == 765_432
        first = picture["columns"]["first"] + column * picture["columns"]["width"]
        last = first + picture["columns"]["width"] - 1
    assert first == last == 765_432


def test_evicted_steps_are_drawn_from_their_roll_ups(serve, path):
    values = np.random.default_rng(0).random((30_000, 2, 3), np.float32)
    values[4321, 1, 0], values[4330, 1, 0] = 1e9, np.nan
    values[0, 0, 0] = np.nan  # Only the first NaN is pinned.
    record(path, values, budget="8MiB")
    viewer = serve(path)
    (evicted,) = viewer.ask("run")["landmarks"]
    assert (evicted["kind"], evicted["first"] < 4321 < evicted["last"]) == ("evicted", True)
    for first, last in ((0, 29_999), (4300, 4350)):
        row = pictures(viewer, first=first, last=last)[-1]["rows"][1]
        assert max(row["values"]) == 1e9
        assert [step for step, flags in zip(row["steps"], row["flags"], strict=True) if flags & NAN] == [4330]
    assert all(flags & PARTIAL for flags in row["flags"])


def test_the_baseline_is_how_a_row_begins(serve, path):
    values = np.zeros((100, 2, 1), np.float32)
    values[60, 0], values[:30, 1], values[30:, 1] = 1e9, 1, 1e9
    record(path, values)
    assert [row["baseline"] for row in pictures(serve(path))[-1]["rows"]] == [0, 1]


def test_the_axis_reaches_the_rank_that_went_furthest(serve, path):
    record(path, np.ones((5, 1, 1), np.float32), rank=0, world_size=2, run_id="job")
    record(path, np.float32([1] * 8 + [np.nan])[:, None, None], rank=1, world_size=2, run_id="job")
    rows = serve(path).ask("ranks", pattern="outputs", statistic="largest")["rows"]
    assert [row["flags"] for row in rows] == [[0] * 5 + [ABSENT] * 4, [0] * 8 + [NAN]]


def test_a_folder_that_is_recorded_anew_is_read_anew(serve, path):
    record(path, np.ones((3, 1, 1), np.float32))
    viewer = serve(path)
    assert viewer.ask("run")["steps"] == len(pictures(viewer)[-1]["rows"][0]["values"]) == 3
    shutil.rmtree(path)
    record(path, np.full((7, 1, 1), 2, np.float32))
    assert (viewer.ask("run")["steps"], pictures(viewer)[-1]["rows"][0]["values"]) == (7, [2] * 7)


@pytest.mark.parametrize("values", [np.float32([[-np.inf, 1], [-np.inf, 2]]), np.int64([[5, 2**62], [5, 2**62 + 1]])])
def test_a_change_is_exact(serve, path, values):
    record(path, values[:, None], keep="*")
    assert serve(path).ask("elements", tensor="layer0/op-0", change=1)["lines"][0]["cells"] == ["0", "1"]


def test_missing_steps_are_not_drawn_as_calm(serve, path):
    with steptape.Recorder(path) as rec:
        for step in (0, 3):
            with rec.step(step):
                rec.op("fc", outputs=np.float32([1]))
    assert pictures(serve(path))[-1]["rows"][0]["flags"] == [0, ABSENT, ABSENT, 0]
    record(path / "thin", np.ones((1000, 1, 1), np.float32), every=10)
    assert pictures(serve(path / "thin"), first=39, last=41)[-1]["rows"][0]["flags"] == [ABSENT, 0, ABSENT]


def test_a_deep_model_gets_a_row_for_each_block(serve, path):
    with steptape.Recorder(path) as rec, rec.step():
        for suffix in ("", "/backward/mm-0"):
            for name in [f"model.layers.{i}.{part}/mm-0" for i in range(32) for part in ("attn.q", "attn.k", "mlp")]:
                rec.op(name + suffix, outputs=np.float32([1]))
    viewer = serve(path)
    labels = [row["label"] for row in pictures(viewer)[-1]["rows"]]
    assert labels == [f"model.layers.{i}{suffix}" for suffix in ("", " (backward)") for i in range(32)]
    assert len(pictures(viewer, scope="model.layers.1")[-1]["rows"]) == 6


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        (np.int64([2**63 - 1, -3]), [["9223372036854775807", "-3"]]),
        (np.array(True), [["true"]]),
        (np.complex64([[1 - 2j], [np.nan]]), [["1-2j"], ["nan+0j"]]),
        (np.float64([-1.7e308, 1.7e308]), [["-1.7e+308", "1.7e+308"]]),
        (np.zeros((3, 0), np.float32), []),
    ],
)
def test_odd_tensors(serve, path, values, cells):
    with steptape.Recorder(path, keep="*") as rec, rec.step():
        rec.op("x", outputs=values)
    viewer = serve(path)
    assert [line["cells"] for line in viewer.ask("elements", tensor="x")["lines"]] == cells
    picture = viewer.ask("picture", tensor="x")
    assert sum(picture["histogram"]) + picture["nan"] == values.size
