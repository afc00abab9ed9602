"""The verdict and the profile of a model against its port."""

import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from playwright.sync_api import expect

import steptape
from support import viewer_ports
from support.viewer_page import enter, executing_requests, expect_table, field

pytestmark = pytest.mark.slow


def verdict_of(page):
    return page.get_by_role("region", name="Verdict")


def execute_button(page):
    return page.get_by_role("button", name="Execute both in float64")


def chart_of(page):
    return page.get_by_role("application", name="Error by layer")


def points_of(page, curve):
    """Where the layers are drawn, in pixels from the chart's top left corner."""
    circles = chart_of(page).locator(f"g.{curve} circle")
    return np.array(circles.evaluate_all("all => all.map(each => [each.cx.baseVal.value, each.cy.baseVal.value])"))


def workers_of(viewer):
    threads = Path(f"/proc/{viewer.process.pid}/task").iterdir()
    return [child for thread in threads for child in (thread / "children").read_text().split()]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_kept_values_give_a_profile_whose_layers_open(page, show, kept_port):
    a, b = kept_port
    viewer = show(a.path, b.path)
    page.get_by_role("link", name="Rounding or a bug?").click()
    expect(verdict_of(page)).to_have_class(re.compile("bad"))
    expect(verdict_of(page)).to_contain_text("rerunnable=True")
    expect(execute_button(page)).to_have_count(0)
    expect(chart_of(page)).to_contain_text("jump at layers.2")
    expect(field(page, "B", "Tensor")).to_have_value(re.compile("^layers.2"))

    layers, points = viewer.ask("compare")["profile"], points_of(page, "own")
    errors = np.array([layer["error"] for layer in layers])
    assert np.corrcoef(np.log(errors[errors > 0]), points[errors > 0, 1])[0, 1] == pytest.approx(-1)
    assert len(points_of(page, "float64")) == 0
    x, y = points[[layer["name"] for layer in layers].index("layers.3.fc1")]
    chart_of(page).hover(position={"x": x, "y": y})
    expect(chart_of(page).get_by_role("status")).to_contain_text("layers.3.fc1in A: blocks.3.up")
    chart_of(page).click(position={"x": x, "y": y})
    expect_table(page, (b.values["layers.3.fc1"] - a.values["blocks.3.up"].reshape(20, 24))[:16, :16])
    expect(page.get_by_role("region", name="B − A")).to_be_in_viewport()  # noqa: RUF001

    page.get_by_role("link", name="Open in A").click()
    page.get_by_role("link", name="Show beside B").click()
    expect(field(page, "B", "Tensor")).to_have_value("layers.3.fc1")
    enter(page.get_by_role("group", name="Run B").get_by_label("Steps"), "7")
    expect(page.get_by_text("lacks step 7")).to_be_visible()


def test_the_keyboard_reaches_each_of_400_layers(page, show, tmp_path):
    a, b = viewer_ports.record_both(tmp_path, depth=134, broken=90, keep="*", level="modules")
    names = [layer["name"] for layer in show(a.path, b.path, at="compare").ask("compare")["profile"]]
    assert len(names) >= 400
    chart_of(page).focus()
    pointed = chart_of(page).get_by_role("status").locator("b")
    expect(pointed).to_have_text(re.compile(r"^layers\.90\b"))
    for key, index in (("End", -1), ("ArrowLeft", -2), ("Home", 0), ("PageDown", 20), ("ArrowRight", 21)):
        page.keyboard.press(key)
        expect(pointed).to_have_text(names[index])
    page.keyboard.press("Enter")
    expect(field(page, "B", "Tensor")).to_have_value(names[21])


def test_zeros_and_infinities_have_lanes_of_their_own(page, show, tmp_path, marked_up):
    values = np.random.default_rng(0).standard_normal((3, 8, 16)).astype(np.float32)
    names = ["equal", "rounded", marked_up.name]
    for run, outputs in (("a", values), ("b", values * np.float32([1, 1 + 2e-7, np.inf])[:, None, None])):
        with steptape.Recorder(tmp_path / run, keep="*") as rec, rec.step():
            for name, output in zip(names, outputs, strict=True):
                rec.op(name, outputs=output, source=marked_up.name, arguments=marked_up.name)
    show(tmp_path / "a", tmp_path / "b", at="compare")
    expect(chart_of(page)).to_contain_text(f"jump at {marked_up.name}")
    top = chart_of(page).bounding_box()["y"]
    lanes = [chart_of(page).locator(f"[data-label='{label}']").bounding_box() for label in ("exactly 0", "Inf")]
    inside = [[0 < top + y - lane["y"] < lane["height"] for lane in lanes] for _, y in points_of(page, "own")]
    assert inside == [[True, False], [False, False], [False, True]]
    expect(page.get_by_role("region", name="Pair")).to_contain_text("The difference is NaN or Inf in 128.")
    expect(page.get_by_role("region", name="Suspects in B")).to_contain_text(marked_up.name)
    expect(page.locator("img, body script")).to_have_count(0)


def test_cancelling_ends_the_worker(page, show, rerunnable_port):
    viewer = show(*(run.path for run in rerunnable_port), at="compare")
    execute_button(page).click()
    wait_until(lambda: workers_of(viewer))
    page.get_by_role("button", name="Cancel").click()
    wait_until(lambda: not workers_of(viewer))
    expect(execute_button(page)).to_be_visible()
    expect(verdict_of(page)).to_have_text("The kept values are not enough for a verdict.")


def test_a_worker_that_cannot_start_is_reported(page, serve, rerunnable_port, tmp_path):
    viewer = serve(*(run.path for run in rerunnable_port), env={"STEPTAPE_RERUN_PYTHON": str(tmp_path / "none")})
    page.goto(f"{viewer.url}#/compare")
    execute_button(page).click()
    expect(page.get_by_role("alert")).to_contain_text("STEPTAPE_RERUN_PYTHON")
    expect(execute_button(page)).to_be_visible()


def test_a_broken_port_is_executed_once_and_its_line_is_found(page, show, rerunnable_port):
    executing = executing_requests(page)
    show(*(run.path for run in rerunnable_port), at="compare?execute=1")
    expect(verdict_of(page)).to_have_class(re.compile("unsure"))
    assert executing == []
    execute_button(page).click()
    page.keyboard.press("1")
    expect(page.get_by_role("heading", name="Side by side")).to_have_count(0)
    page.keyboard.press("7")
    expect(verdict_of(page)).to_have_class(re.compile("bad"))
    expect(execute_button(page)).to_have_count(0)
    expect(page.get_by_role("region", name="Suspects in A")).to_contain_text("nn.functional.gelu(self.up(x))")
    expect(chart_of(page)).to_contain_text("jump at layers.2")
    own, exact = points_of(page, "own")[:, 1], points_of(page, "float64")[:, 1]
    assert exact[0] > own[0] + 30
    assert exact[-1] == pytest.approx(own[-1], abs=2)

    suspect = page.get_by_role("region", name="Suspects in B").get_by_role("link").first
    expect(suspect).to_contain_text("hidden = nn.functional.gelu(self.fc1(x), approximate=self.approximate)")
    suspect.click()
    expect(page.locator("aside h2")).to_have_text("layers.2/gelu-0")
    expect(page.locator("aside")).to_contain_text("tanh")
    page.get_by_role("link", name="Compare", exact=True).click()
    expect(suspect).to_be_visible()
    assert len(executing) == 1


def test_a_healthy_port_in_bfloat16_is_equivalent(page, show, tmp_path):
    runs = viewer_ports.record_both(tmp_path, dtype=torch.bfloat16, keep="*", rerunnable=True)
    show(*(run.path for run in runs), at="compare")
    expect(verdict_of(page)).to_contain_text("no jump above rounding")
    expect(verdict_of(page)).not_to_contain_text("--no-execute")
    execute_button(page).click()
    expect(verdict_of(page)).to_have_class(re.compile("good"))
    expect(page.get_by_role("heading", level=1)).to_contain_text("equivalent")
    expect(chart_of(page)).not_to_contain_text("jump")
    sources = page.get_by_role("table", name="The ops that add most error")
    link = sources.get_by_role("row").filter(has_text="bfloat16").get_by_role("link").first
    name = link.inner_text()
    link.click()
    expect(page.locator("aside h2")).to_have_text(name)


def test_harm_comes_first(page, show, tmp_path):
    runs = viewer_ports.record_both(tmp_path, dtype=torch.float16, gain=1e3, rerunnable=True)
    assert [np.isfinite(run.values[""]).all() for run in runs] == [True, False]
    show(*(run.path for run in runs), at="compare")
    execute_button(page).click()
    expect(verdict_of(page).get_by_role("heading").first).to_contain_text("overflows in float16")
    assert verdict_of(page).inner_text().count("overflows") == 1
    expect(page.get_by_role("heading", level=1)).to_contain_text("equivalent")
    expect(verdict_of(page)).to_have_class(re.compile("bad"))


def test_one_run_has_nothing_to_be_compared_with(page, show, kept_port):
    show(kept_port[0].path, at="compare")
    expect(page.get_by_text("nothing to compare it with")).to_be_visible()
