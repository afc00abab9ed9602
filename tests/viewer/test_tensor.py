import re

import numpy as np
import pytest
from playwright.sync_api import expect

import steptape
from support import viewer_runs
from support.viewer_page import expect_table, histogram_counts

pytestmark = pytest.mark.slow


def download(page):
    with page.expect_download() as started:
        page.get_by_role("link", name="Download .npy").click()
    return started.value


def test_statistics_slices_change_and_download(page, show, blown_up):
    show(blown_up.path, at="tensor?tensor=blocks.5&step=7")
    before, now = (blown_up.features[step].astype(np.float64) for step in (6, 7))
    largest = page.get_by_role("row", name=re.compile("^max")).get_by_role("cell")
    expect(largest).to_have_text([f"{each.max():.6g}" for each in (before, now)])
    expect_table(page, now[:16, :16])
    counts = histogram_counts(page)
    assert counts == np.histogram(now, len(counts))[0].tolist()
    page.get_by_role("button", name="Later rows").click()
    expect_table(page, now[16:, :16])
    page.get_by_role("textbox", name="Slice").fill("1::10, -3:")
    page.keyboard.press("Enter")
    expect_table(page, now[1::10, -3:])
    page.get_by_role("checkbox", name="Change from step 6").check()
    expect_table(page, (now - before)[1::10, -3:])
    file = download(page)
    assert (file.suggested_filename, np.load(file.path()).tobytes()) == (
        "blocks.5.step-7.npy",
        blown_up.features[7].tobytes(),
    )

    chart = page.get_by_role("img", name="values by step")
    chart.click(position={"x": chart.bounding_box()["width"] * 50.5 / 110, "y": 20})
    expect(page.get_by_role("textbox", name="Step")).to_have_value("50")
    page.get_by_role("textbox", name="Slice").fill("99")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("index 99 is outside a dimension of 32")


def test_one_nan_among_a_million_is_found(page, show, path):
    values = np.ones((4, 250, 1000), np.float16)
    values[2, 31, 777], values[2, 32, 778] = np.nan, -np.inf
    with steptape.Recorder(path, keep="*") as rec, rec.step():
        rec.op("x", outputs=values)
    show(path, at="tensor?tensor=x")
    page.get_by_role("button", name="Go to the first NaN or Inf").click()
    expect(page.locator("td.nan, td.inf")).to_have_text(["NaN", "-Inf"])
    expect(page.locator(".elements tbody th").first).to_have_text("[2, 31, :]")
    expect(page.locator(".elements thead th").first).to_have_text("777")
    painted = "c => c.getContext('2d').getImageData(0.778 * c.width, 0.532 * c.height, 1, 1).data.slice(0, 3).join()"
    assert page.locator(".tiles canvas").evaluate(painted) in ("201,74,0", "242,183,5")


def test_not_recorded_names_the_option_and_a_wrong_name_gets_the_nearest(page, show, blown_up):
    show(blown_up.path, at="tensor?tensor=stem&step=7")
    expect(page.get_by_role("region", name="Values")).to_contain_text('keep=["stem"], keep_steps="7"')
    page.get_by_role("textbox", name="Tensor").fill("head.wieght")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Did you mean head.weight")


def test_recomputing_happens_only_when_asked_for(page, show, path):
    _, features = viewer_runs.train(path, 4, lambda step: 0.01, rerunnable=True)
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    show(path, at="tensor?tensor=blocks.5&step=3&recompute=1")
    expect(page.get_by_role("button", name="Recompute")).to_be_visible()
    assert not any("recompute" in url for url in asked if "/api/" in url)
    page.get_by_role("button", name="Recompute").click()
    expect_table(page, features[3][:16, :16])
    assert np.load(download(page).path()).tobytes() == features[3].tobytes()
