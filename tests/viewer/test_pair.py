"""A tensor of A beside one of B, against NumPy on the numbers that were recorded."""

import re

import numpy as np
import pytest
from playwright.sync_api import expect

import steptape
from support.viewer_page import enter, executing_requests, expect_table, field, histogram_counts

pytestmark = pytest.mark.slow


def record_arrays(path, **arrays):
    with steptape.Recorder(path, keep="*") as rec, rec.step():
        for name, values in arrays.items():
            rec.op(name, outputs=values)
    return path


def test_the_difference_of_a_reshaped_partner(page, show, kept_port):
    a, b = kept_port
    show(a.path, b.path, at="compare?a_tensor=blocks.3&b_tensor=layers.3")
    ours, theirs = a.values["blocks.3"].reshape(20, 12), b.values["layers.3"]
    difference, pair = theirs - ours, page.get_by_role("region", name="Pair")
    expect_table(page, difference[:16])
    counts = histogram_counts(page)
    assert counts == np.histogram(difference, len(counts))[0].tolist()
    expect(pair).to_contain_text("paired with those of A in row-major order")
    said = re.search(r"(\d+) of 240 elements differ, by at most (\S+)\. .* is (\S+)\. ", pair.inner_text())
    assert [float(number) for number in said.groups()] == pytest.approx(
        [np.count_nonzero(difference), abs(difference).max(), np.linalg.norm(difference) / np.linalg.norm(ours)],
        rel=0.05,
    )
    largest = pair.get_by_role("row", name=re.compile("^max")).get_by_role("cell")
    expect(largest).to_have_text([f"{each.max():.6g}" for each in (ours, theirs)])

    enter(field(page, "A", "Slice"), "1, ::3, -4:")
    expect_table(page, difference[10::3, -4:])
    pair.get_by_role("button", name="B", exact=True).click()
    expect_table(page, theirs[10::3, -4:])
    expect(page).to_have_url(re.compile("table=b"))
    page.reload()
    expect_table(page, theirs[10::3, -4:])
    pair.get_by_role("link", name="Open in B").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("layers.3")


def test_a_transposed_weight_and_tensors_of_other_sizes(page, show, kept_port):
    a, b = kept_port
    show(a.path, b.path, at="compare?a_tensor=blocks.0.up.weight&b_tensor=layers.0.fc1.kernel")
    pair = page.get_by_role("region", name="Pair")
    expect(pair).to_contain_text("All elements are equal. B is transposed")
    weight = a.values["blocks.0.up.weight"]
    page.get_by_role("combobox", name="Transpose B").select_option("no")
    expect_table(page, (weight.T.reshape(weight.shape) - weight)[:16])

    enter(field(page, "A", "Tensor"), "blocks.0.up")
    enter(field(page, "B", "Tensor"), "layers.0")
    expect(pair).to_contain_text("A has 480 elements, and B has 240")
    expect(pair.get_by_role("img", name="Heat map")).to_have_count(2)
    ours, theirs = a.values["blocks.0.up"], b.values["layers.0"]
    largest = f"{max(abs(ours).max(), abs(theirs).max()):.2g}"
    for side in "AB":
        expect(pair.get_by_role("region", name=side, exact=True)).to_contain_text(f"-{largest} {largest}")
    enter(field(page, "A", "Slice"), "1, :, 12:")
    enter(field(page, "B", "Slice"), ":10")
    expect_table(page, theirs[:10] - ours[1, :, 12:])
    enter(field(page, "B", "Slice"), "99")
    expect(pair.get_by_role("alert")).to_contain_text("B: bad slice '99'")
    enter(field(page, "B", "Tensor"), "layers.0.fc1.kernl")
    expect(pair.get_by_role("alert")).to_contain_text("Did you mean layers.0.fc1.kernel")


def test_each_side_has_its_own_step_and_call(page, show, tmp_path):
    values = np.random.default_rng(0).standard_normal((2, 3, 2, 5))
    for name, steps in zip("ab", values, strict=True):
        with steptape.Recorder(tmp_path / name, keep="*" if name == "a" else "x") as rec:
            for calls in steps:
                with rec.step():
                    for output in calls:
                        rec.op("x", outputs=output)
                    rec.op("y", outputs=calls)
    show(tmp_path / "a", tmp_path / "b", at="tensor?other=1&tensor=x&step=1&call=1")
    page.get_by_role("link", name="Show beside A").click()
    expect_table(page, values[1, 1, 1] - values[0, 1, 1])
    enter(field(page, "A", "Step"), "2")
    expect_table(page, values[1, 1, 1] - values[0, 2, 1])
    field(page, "B", "Call").select_option("0")
    expect_table(page, values[1, 1, 0] - values[0, 2, 1])
    enter(field(page, "B", "Tensor"), "y")
    expect(page.get_by_role("status").filter(has_text="The values of B were not")).to_contain_text('keep=["y"]')


def test_both_sides_are_recomputed_only_when_asked_for(page, show, rerunnable_port):
    a, b = rerunnable_port
    executing = executing_requests(page)
    show(a.path, b.path, at="compare?a_tensor=blocks.2&b_tensor=layers.2&a_recompute=1&recompute=1&execute=1")
    expect(page.get_by_text("The values of A and B were not kept")).to_be_visible()
    expect(page.get_by_role("button", name="Execute both in float64")).to_be_visible()
    assert executing == []
    page.get_by_role("button", name="Recompute").click()
    expect_table(page, (b.values["layers.2"] - a.values["blocks.2"].reshape(20, 12))[:16])
    enter(field(page, "B", "Tensor"), "layers.4")
    expect_table(page, (b.values["layers.4"] - a.values["blocks.2"].reshape(20, 12))[:16])


def test_every_layout_pairs_the_elements_that_numpy_pairs(serve, tmp_path):
    random = np.random.default_rng(0)
    x, y = (random.standard_normal((2, 4, 6)) for _ in range(2))
    square, large = random.standard_normal((5, 5)), random.standard_normal((700, 900)).astype(np.float32)
    odd, whole = np.array([np.inf, -np.inf, np.nan, 1e200]), np.array([2**62, -5])
    cases = {
        "same": (x, y[None], {}, "same", y - x),
        "batched": (x, y.swapaxes(1, 2), {"a_slice": "1, 1:, ::2"}, "transposed", (y - x)[1, 1:, ::2]),
        "flat": (x, y.ravel(), {"a_slice": "..., 3"}, "reshaped", (y - x)[..., 3]),
        "cached": (x, y[:, 3:], {"a_slice": ":, -1"}, "same", (y - x)[:, -1]),
        "fused": (x[0, :, :2], y[1].T, {"b_slice": "1::3"}, "transposed", y[1, :, 1::3] - x[0, :, :2]),
        "square": (square, square, {}, "same", np.zeros((5, 5))),
        "turned": (square, square, {"transposed": 1}, "transposed", square.T - square),
        "blocks": (large, 2 * large.T, {}, "transposed", large),
        "scalar": (np.array(1.5), np.array([2]), {}, "same", np.array(0.5)),
        "odd": (odd, np.array([np.inf, 1, 1, 3e200]), {}, "same", np.array([0, np.inf, np.nan, 2e200])),
        "whole": (whole, whole + 1, {}, "same", np.ones(2)),
        "complex": (np.array([4j]), np.array([3.0]), {}, "same", np.array([5.0])),
    }
    paths = (record_arrays(tmp_path / str(i), **{name: case[i] for name, case in cases.items()}) for i in (0, 1))
    viewer = serve(*paths)
    for name, (_, _, more, fit, expected) in cases.items():
        question = {"a_tensor": name, "b_tensor": name, **more}
        pair, finite = viewer.ask("pair", **question), expected[np.isfinite(expected)].astype(np.float64)
        assert pair["fit"] == fit, name
        assert [pair["difference"][key] for key in ("min", "max", "zeros", "l2")] == pytest.approx(
            [finite.min(), finite.max(), np.sum(finite == 0), np.hypot.reduce(finite)], rel=1e-9
        ), name
        cells = [line["cells"] for line in viewer.ask("pair_elements", **question, row=999, column=999)["lines"]]
        corner = expected.reshape(pair["a"]["rows"], -1)[-16:, -16:]
        assert cells == ([["3-4j"]] if name == "complex" else [[f"{x:.6g}" for x in row] for row in corner]), name


def test_what_cannot_be_paired_says_why(serve, tmp_path):
    path = record_arrays(tmp_path / "run", x=np.ones((3, 4)), empty=np.ones((0, 4)))
    viewer = serve(path, path)
    assert viewer.ask("pair", a_tensor="empty", b_tensor="empty", transposed=1)["difference"]["rows"] == 0
    question, why = {"a_tensor": "x", "b_tensor": "x", "b_slice": "0"}, "A has 12 elements, and the slice of B has 4"
    assert viewer.ask("pair", **question)["why_no_difference"] == viewer.error("pair_elements", **question) == why
    assert "there is no second trace" in serve(path).error("pair", **question)
