import re

import numpy as np
import pytest
from playwright.sync_api import expect

import steptape

pytestmark = pytest.mark.slow


def selected(page):
    return page.locator("aside h2")


def hold_next(page, routes):
    """Keeps the next request for one of these from the server. Returns what lets it go."""
    held = []
    page.route(re.compile(rf"/api/({routes})\?"), lambda route: held.append(route), times=1)

    def release():
        while not held:
            page.wait_for_timeout(10)
        held[0].continue_()

    return release


def test_keys_move_through_ops_steps_and_hits(page, show, blown_up):
    show(blown_up.path, at="step?step=3&tensor=stem/addmm-0")
    expect(selected(page)).to_have_text("stem/addmm-0")
    for key, name, step in (
        ("j", "stem", 3),
        ("j", "blocks.0.up/t-0", 3),
        ("k", "stem", 3),
        ("]", "stem", 4),
        ("[", "stem", 3),
    ):
        page.keyboard.press(key)
        expect(selected(page)).to_have_text(name)
        expect(page.locator("aside")).to_contain_text(f"step {step} ·")
    page.keyboard.press("p")
    expect(page.get_by_text("No earlier NaN.")).to_be_visible()
    first, second = (hit.tensor for hit in steptape.open(blown_up.path).check("nan").hits[:2])
    for key, name in (("n", first), ("n", second), ("p", first)):
        page.keyboard.press(key)
        expect(selected(page)).to_have_text(name)
    expect(page.get_by_role("textbox", name="Step")).to_have_value(str(blown_up.step))
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text(first)


def test_keys_that_come_before_a_step_is_read_act_on_that_step(page, show, blown_up):
    show(blown_up.path, at="step?step=3&tensor=stem/addmm-0")
    expect(selected(page)).to_have_text("stem/addmm-0")
    release = hold_next(page, "step")
    for key in ("]", "]", "j", "]", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("aside")).to_contain_text("step 3 ·")
    release()
    expect(page.get_by_role("heading", level=1)).to_have_text("stem")
    expect(page.get_by_role("textbox", name="Step")).to_have_value("6")


def test_a_search_for_hits_starts_in_the_step_that_is_being_read(page, show, blown_up):
    first, second = steptape.open(blown_up.path).check("nan").hits[:2]
    show(blown_up.path, at="step?step=3&tensor=stem/addmm-0")
    expect(selected(page)).to_have_text("stem/addmm-0")
    release = hold_next(page, "step")
    page.keyboard.press("n")
    expect(selected(page)).to_have_text(first.tensor)  # As yet that of step 3.
    page.keyboard.press("n")
    release()
    expect(selected(page)).to_have_text(second.tensor)


@pytest.mark.parametrize(
    ("keys", "url"),
    [
        ("n n", "step.*step=7"),
        ("n ]", "step.*step=4"),
        ("n w", "why.*step=3&tensor=b"),
        ("j Enter ]", "tensor.*step=2"),
    ],
)
def test_keys_wait_for_a_search_and_for_the_next_view(page, show, path, keys, url):
    with steptape.Recorder(path) as rec:
        for step in range(9):
            with rec.step():
                rec.op("a", outputs=np.float32([1]))
                rec.op("b", inputs="a", outputs=np.float32([np.nan if step in (3, 7) else 1]))
    show(path, at="step?step=1")
    expect(selected(page)).to_have_text("a")
    release = hold_next(page, "hit|op")
    for key in keys.split():
        page.keyboard.press(key)
    release()
    expect(page).to_have_url(re.compile(f"#/{url}"))


def test_keys_wait_for_the_first_op(page, show, blown_up):
    release = hold_next(page, "op")
    show(blown_up.path, at="step?step=3&tensor=stem")
    expect(page.get_by_role("treeitem", selected=True)).to_be_visible()
    page.keyboard.press("Enter")
    release()
    expect(page.get_by_role("heading", level=1)).to_have_text("stem")


def test_keys_that_were_typed_ahead_do_not_hide_what_a_search_passed(page, show, path):
    with steptape.Recorder(path, exclude="b") as rec:
        for step in range(9):
            with rec.step():
                rec.op("a", outputs=np.float32([np.nan if step in (3, 7) else 1]))
                rec.op("b" if step == 2 else "c", outputs=np.float32([1]))
    show(path, at="step?step=1")
    expect(selected(page)).to_have_text("a")
    release = hold_next(page, "hit")
    for key in "nn":
        page.keyboard.press(key)
    release()
    expect(page.locator("aside")).to_contain_text("step 3")
    page.keyboard.press("j")  # It would come after the second search.
    expect(page).to_have_url(re.compile("step=3.*tensor=c"))
    expect(page.get_by_text("Not recorded on the way")).to_be_visible()


def test_the_graph_leads_to_inputs_and_users(page, show, blown_up):
    show(blown_up.path, at="step?step=3&tensor=blocks.1/add-0")
    inputs = page.get_by_role("list", name="inputs").locator(".node-name")
    expect(inputs).to_have_text(["blocks.0/add-0", "blocks.1.down/addmm-0"])
    page.get_by_role("list", name="users").get_by_text("blocks.2.up/addmm-0", exact=True).click()
    expect(selected(page)).to_have_text("blocks.2.up/addmm-0")
    inputs.get_by_text("blocks.2.up.weight").click()
    expect(page.locator("aside")).to_contain_text("step 2 · parameter")  # The value that step 3 began with.


def test_search_phases_and_folding(page, show, blown_up):
    show(blown_up.path, at="step?step=3")
    ops = page.locator("[role=treeitem]:not([aria-expanded])")
    expect(selected(page)).to_have_text("input.0")
    page.keyboard.press("/")
    page.keyboard.type("ATEN::RELU blocks")
    expect(ops).to_have_count(6)
    page.keyboard.press("Enter")
    expect(selected(page)).to_have_text("blocks.0.act/relu-0")
    for _ in range(2):
        page.keyboard.press("ArrowLeft")
    expect(ops).to_have_count(0)
    page.keyboard.press("ArrowRight")
    expect(ops).to_have_count(6)
    page.get_by_role("button", name="optimizer").click()
    page.get_by_role("button", name="Show all").click()
    page.get_by_role("button", name="optimizer").click()
    texts = ("clamp_min", "clamp_max", "weight.grad #1")  # The clipped gradients follow their ops.
    expect(ops).to_contain_text([re.compile(text) for text in texts])
    expect(ops.filter(has_text="addmm")).to_have_count(0)


def test_stream_lanes_and_a_step_of_100000_ops(page, show, steptape_synth):
    trace = steptape_synth("steps 1\nkeep none\ngraph nodes=100000 shape=2 streams=3")
    show(trace.path, at="step")
    expect(page.locator(".lanes")).to_contain_text("stream 0stream 1stream 2")
    canvas = page.locator(".lanes canvas")
    box = canvas.bounding_box()
    canvas.click(position={"x": box["width"] / 4, "y": box["height"] - 4})
    expect(page).to_have_url(re.compile("tensor="))
    expect(selected(page)).not_to_have_text("net/input")
    name = selected(page).text_content()
    assert next(op.stream for op in trace.step(0).ops if op.name == name) == 2
    expect(page.get_by_role("treeitem", selected=True)).to_be_in_viewport()
    page.get_by_role("tree").press("End")
    expect(selected(page)).to_have_text(trace.tensors(0)[-1].name)
    assert page.get_by_role("treeitem").count() < 100


def test_what_a_step_lacks(page, show, path):
    with steptape.Recorder(path, every=2, exclude="b") as rec:
        for _ in range(3):
            with rec.step():
                rec.op("a", outputs=np.float32([1]))
                rec.op("b", inputs="a", outputs=np.float32([1]))
    viewer = show(path, at="step?step=1")
    expect(page.get_by_role("status")).to_contain_text("Its steps are: 0, 2")
    page.goto(f"{viewer.url}#/step?step=2&tensor=b")
    expect(page.get_by_role("treeitem", selected=True)).to_contain_text("not recorded")
    page.get_by_role("link", name="Open the tensor").click()
    expect(page.get_by_text("include or exclude")).to_be_visible()
    page.goto(f"{viewer.url}#/step?step=soon")
    expect(page.get_by_role("alert")).to_contain_text("soon")
