"""MindInsight's own web page, in Chromium."""

import os
from pathlib import Path

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

ADD = "net.layer1/add"
expect.set_options(timeout=60_000)


@pytest.fixture
def page(browser):
    """It ends with the browser. Closing it alone has no time limit, and can hang on MindInsight's page."""
    return browser.new_page(viewport={"width": 1440, "height": 850}, locale="en-US")


def photograph(page, name):
    if folder := os.environ.get("STEPTAPE_SCREENSHOTS"):
        expect(page.locator(".el-message")).to_have_count(0)
        page.screenshot(path=Path(folder) / name, animations="disabled")


def test_it_shows_the_graph_a_hit_and_a_tensor(server, page, steptape_synth, steptape_replay):
    trace = steptape_synth(f"steps 12\nnan(count=3) on {ADD} at 7")
    replayer = steptape_replay(trace, server.address)
    page.goto(f"http://127.0.0.1:{server.port}/#/debugger")
    page.get_by_role("button", name="Yes").click()  # To its recommended watchpoints.
    page.get_by_role("button", name="CONTINUE").click()
    expect(page.get_by_text("Step: 8")).to_be_visible()
    expect(page.get_by_text("Watchpoints found(1)")).to_be_visible()
    expect(page.get_by_text("kernel_graph_0/Default/net/layer1/add", exact=True)).to_be_visible()
    for op in ("matmul", "add", "relu"):
        expect(page.locator(f'#graph g.node[id$="Default/net/layer1/{op}"]')).to_be_visible()
    photograph(page, "mindinsight-hit.png")

    def view_tensor():
        page.get_by_role("button", name="View").first.click()
        return page.locator(".deb-tensor-wrap")

    view = view_tensor()
    expect(view).to_contain_text("NAN: 3")
    view.locator(".el-select").first.click()  # From a heat map to numbers.
    page.locator(".el-select-dropdown__item:visible", has_text="Table").click()
    expect(view.locator(".slick-cell", has_text="NaN")).to_have_count(3)
    photograph(page, "mindinsight-tensor.png")
    view.locator(".close-btn").click()

    replayer.goto(2)
    expect(page.get_by_text("Step: 3")).to_be_visible()
    assert "switch its left tab" in replayer.messages
    for tab in (1, 0):
        page.locator(".radio-tabs label").nth(tab).click()
    expect(page.get_by_text("Watchpoints found(0)")).to_be_visible()
    view = view_tensor()
    expect(view).to_contain_text("NAN: 0")
    expect(view).to_contain_text(f"MAX: {str(trace.tensor(ADD, 2).summary.max)[:5]}")
