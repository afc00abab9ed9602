import contextlib
import inspect
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from playwright.sync_api import expect

import steptape
from support import viewer_runs

pytestmark = pytest.mark.slow

NAN_COLOUR = {"light": [201, 74, 0], "dark": [232, 100, 31]}


def settled(page):
    page.wait_for_selector(".heat canvas")
    expect(page.locator("[aria-busy=true]")).to_have_count(0)


def point_at(element, x, y=0.5):
    box = element.bounding_box()
    return box["x"] + x * box["width"], box["y"] + y * box["height"]


def colour_at(canvas, x, y):
    return canvas.evaluate(
        "(c, [x, y]) => [...c.getContext('2d').getImageData(x * c.width, y * c.height, 1, 1).data].slice(0, 3)", [x, y]
    )


def test_three_clicks_lead_from_a_nan_loss_to_its_source_line(page, show, blown_up):
    show(blown_up.path)
    settled(page)
    page.mouse.click(*point_at(page.get_by_role("img", name="loss by step"), (blown_up.step + 0.5) / 110))
    expect(page.get_by_role("treeitem", selected=True)).to_contain_text("loss")
    page.get_by_role("link", name="Where did this come from?").click()
    page.get_by_role("link", name="Open the op").click()
    line = inspect.getsourcelines(viewer_runs.Block.forward)[1] + 1
    expect(page.locator("aside .source")).to_contain_text(f"viewer_runs.py:{line}")
    expect(page.get_by_role("textbox", name="Step")).to_have_value(str(blown_up.step))


def test_the_verdict_comes_first_and_leads_there_too(page, show, blown_up):
    show(blown_up.path)
    expect(page.get_by_role("heading", level=1)).to_contain_text(f"in step {blown_up.step}, in blocks.")
    expect(page.get_by_role("link", name=re.compile("Trigger 'nan' fired"))).to_be_visible()
    if folder := os.environ.get("STEPTAPE_SCREENSHOTS"):
        settled(page)
        page.locator(".source .muted").evaluate("folder => folder.remove()")
        page.screenshot(path=Path(folder) / "viewer.png", full_page=True)
    page.get_by_role("link", name="Follow it back").click()
    chain = page.get_by_role("list", name="Chain").get_by_role("link")
    expect(chain.first).to_contain_text("loss")
    expect(chain.last).to_contain_text("origin")
    chain.nth(1).click()
    expect(page.locator("aside h2")).to_have_text("smooth_l1_loss-0")


def test_the_heat_map_shows_the_nan_in_both_themes(page, show, blown_up):
    show(blown_up.path)
    settled(page)
    canvas = page.locator(".heat canvas")
    for theme, switch in (("light", "Dark"), ("dark", "Light")):
        expect(page.locator("html")).to_have_attribute("data-theme", theme)
        page.get_by_role("button", name=switch).wait_for()
        assert colour_at(canvas, 0.995, 0.01) == NAN_COLOUR[theme] != colour_at(canvas, 0.5, 0.01)
        page.get_by_role("button", name=switch).click()


def test_zooming_by_drag_keys_and_history(page, show, blown_up):
    show(blown_up.path)
    settled(page)
    axis, ruler = page.locator(".step-axis"), page.locator(".ruler")
    page.mouse.move(*point_at(ruler, 20.5 / 110))
    page.mouse.down()
    page.mouse.move(*point_at(ruler, 39.5 / 110), steps=4)
    page.mouse.up()
    expect(page).to_have_url(re.compile(r"#/overview\?first=20&last=39$"))
    expect(page.locator(".heat canvas")).to_have_attribute("data-columns", "20 1 20")
    page.keyboard.press(".")
    expect(axis).to_have_attribute("data-first", "25")
    for _ in range(5):
        page.get_by_role("button", name="Zoom in").click(force=True)
    expect(page.locator(".heat canvas")).to_have_attribute("data-columns", re.compile(r"^\d+ 1 1$"))
    step = int(axis.get_attribute("data-first"))
    expect(page.locator(".readout").first).to_contain_text(f"{blown_up.losses[step]:.4g}")
    expect(page).to_have_url(re.compile(f"first={step}&last={step}"))
    page.reload()
    expect(axis).to_have_attribute("data-last", str(step))
    page.go_back()
    expect(axis).to_have_attribute("data-last", "109")


def test_rows_open_into_their_layers_and_cells_into_their_steps_by_keyboard(page, show, blown_up):
    show(blown_up.path, at="overview?kind=parameters")
    page.locator(".row-names").get_by_role("link", name="blocks.2.up", exact=True).click()
    expect(page.locator(".row-names a")).to_have_text(["blocks.2.up.weight", "blocks.2.up.bias"])
    page.locator(".heat canvas").focus()
    page.mouse.move(0, 0)
    for key in ("Home", "Home", "ArrowDown", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator(".tooltip")).to_contain_text("in blocks.2.up.bias, step 2")
    page.keyboard.press("Enter")
    expect(page.locator("aside h2")).to_have_text("blocks.2.up.bias")


def test_it_follows_a_live_run_and_says_when_the_server_is_gone(page, show, path):
    with steptape.Recorder(path) as rec:
        viewer = show(path)
        expect(page.get_by_text("No steps yet")).to_be_visible()
        for value in (1, 2, np.nan):
            with rec.step() as step:
                rec.op("fc", outputs=np.float32([value]))
                rec.log("loss", value)
            rec.flush()
            expect(page.locator(".heat canvas")).to_have_attribute("data-columns", f"0 1 {step.number + 1}")
        expect(page.get_by_role("heading", level=1)).to_have_text("Found NaN in step 2, in fc.")
        expect(page.locator(".run")).to_contain_text("running")
    expect(page.locator(".run")).to_contain_text("finished")
    viewer.stop()
    expect(page.get_by_role("alert")).to_contain_text("The server does not answer")


def test_the_verdict_says_that_a_run_died(page, show, path, tmp_path):
    with steptape.Recorder(tmp_path / "live") as rec:
        with rec.step():
            rec.op("fc", outputs=np.float32([1]))
        rec.flush()
        shutil.copytree(tmp_path / "live", path)  # A copy has no writer.
    show(path)
    expect(page.get_by_role("region", name="Verdict")).to_contain_text("The run died")


def test_the_verdict_begins_with_an_exception_and_leads_to_its_step(page, show, path):
    with contextlib.suppress(KeyError), steptape.Recorder(path) as rec:
        with rec.step():
            rec.op("fc", outputs=np.float32([1]))
        raise KeyError("<b>labels</b>")
    show(path)
    verdict = page.get_by_role("region", name="Verdict")
    expect(verdict).to_have_text(re.compile(r"^The run ended in step 0 with an uncaught KeyError: '<b>labels</b>'"))
    verdict.get_by_role("link", name="Open the step").click()
    expect(page.get_by_role("tree")).to_contain_text("fc")
    expect(page.get_by_role("alert")).to_have_count(0)
    page.go_back()
    verdict.get_by_role("link", name="Follow it back").click()
    expect(page.get_by_role("main")).to_contain_text("The run ended in step 0 with an uncaught KeyError")


def test_restarts_and_gaps_are_marked(page, show, path):
    for steps in (range(10), [6, 7, 12]):
        with steptape.Recorder(path, start_step=steps[0]) as rec:
            for step in steps:
                with rec.step(step):
                    rec.op("fc", outputs=np.float32([1]))
    show(path)
    expect(page.get_by_role("link", name="step 6: Restarted, as attempt 1")).to_be_visible()
    expect(page.get_by_role("img", name="steps 8\N{EN DASH}11: Not recorded")).to_be_visible()
    page.get_by_role("combobox", name="Attempt").select_option("0")
    expect(page.locator(".heat canvas")).to_have_attribute("data-columns", "0 1 10")


def test_ranks_by_steps_and_the_rank_that_differs(page, show, path):
    for rank in range(4):
        with steptape.Recorder(path, rank=rank, world_size=4, run_id="job") as rec:
            for step in range(8):
                with rec.step():
                    rec.op("fc", outputs=np.float32([np.nan if (rank, step) == (2, 5) else 1]))
                    rec.parameter("w", np.float32([step + (rank == 3 and step > 5)]))
    show(path)
    settled(page)
    canvas = page.get_by_role("application", name="Ranks by steps")
    assert [colour_at(canvas, 5.5 / 8, (rank + 0.5) / 4) == NAN_COLOUR["light"] for rank in range(4)] == [0, 0, 1, 0]
    page.mouse.click(*point_at(canvas, 5.5 / 8, 2.5 / 4))
    expect(page.locator("aside")).to_contain_text("step 5 · rank 2")
    page.get_by_role("link", name="Diff").click()
    expect(page.get_by_role("heading", level=1)).to_contain_text("The ranks diverge in step 6 on rank 3, in w.")
    expect(page.get_by_role("row", name=re.compile("^max")).get_by_role("cell")).to_have_text(["6", "7"])
