import re

import pytest
from playwright.sync_api import expect

from support import viewer_runs
from support.commands import steptape_command

pytestmark = pytest.mark.slow


def test_watchpoints_are_added_edited_and_followed(page, show, blown_up):
    show(blown_up.path, at="watch")
    expect(page.get_by_text("No watchpoints yet")).to_be_visible()
    new = page.get_by_role("combobox", name="New watchpoint")
    for wrong, cause in (("max_gr(param=1)", "max_gt"), ("nan on los", "Did you mean loss")):
        new.fill(wrong)
        new.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text(cause)
    new.fill("max_lt(param=0.15) on loss")
    new.press("Enter")
    steps = page.get_by_role("table", name="Hits").locator("tbody td:first-child")

    def below(limit):
        """A loss that is not finite is a hit too: the rule cannot be evaluated on it."""
        return [str(step) for step, loss in enumerate(blown_up.losses) if loss < limit or step >= blown_up.step]

    expect(steps).to_have_text(below(0.15))
    rule = page.get_by_role("combobox", name="Watchpoint", exact=True)
    rule.fill("max_lt(param=0.25) on loss")
    rule.press("Enter")
    expect(steps).to_have_text(below(0.25))
    page.reload()
    page.get_by_role("table", name="Hits").get_by_role("link").first.click()
    expect(page.locator("aside")).to_contain_text("max_lt(param=0.25) on loss")
    page.keyboard.press("n")
    expect(page.get_by_role("textbox", name="Step")).to_have_value(below(0.25)[1])
    page.keyboard.press("5")
    page.get_by_role("button", name="Remove").click()
    expect(page.get_by_text("No watchpoints yet")).to_be_visible()


def test_two_runs_open_at_their_first_divergence(page, show, tmp_path):
    viewer_runs.train(tmp_path / "good", 8, lambda step: 0.01)
    viewer_runs.train(tmp_path / "bad", 8, lambda step: 0.01 if step < 5 else 0.03)
    show(tmp_path / "good", tmp_path / "bad")
    expect(page.get_by_role("heading", level=1)).to_have_text(
        "The runs diverge in step 5, in optimizer. Cause: program."
    )
    expect(page.locator(".differs").get_by_text("fingerprint")).to_be_visible()
    expect(page.get_by_role("img", name="loss by step")).to_be_visible()
    page.get_by_role("link", name="Open in B").click()
    expect(page.locator("aside")).to_contain_text("lr=0.03")
    page.get_by_role("combobox", name="Trace").select_option(index=0)
    expect(page.locator("aside")).to_contain_text("lr=0.01")
    page.get_by_role("link", name="Why", exact=True).click()
    expect(page.get_by_text("Nothing to follow")).to_be_visible()


def test_markup_in_a_trace_stays_text_in_every_view(page, show, marked_up):
    show(marked_up.path)
    expect(page.get_by_role("heading", level=1)).to_have_text(f"Found NaN in step 2, in {marked_up.name}.")
    for role, name, shown in (
        ("link", "Follow it back", ".chain"),
        ("link", "Open the op", "aside h2"),
        ("link", "Open the tensor", "h1"),
        ("link", "Watchpoints", None),
        ("button", "nan", ".listing"),
    ):
        page.get_by_role(role, name=name, exact=True).click()
        if shown:
            expect(page.locator(shown)).to_contain_text(marked_up.name)
        expect(page.locator("img, body script")).to_have_count(0)
    page.keyboard.press("3")
    with page.expect_download() as started:
        page.get_by_role("link", name="Download .npy").click()
    assert not re.search(r"[<>/\"]", started.value.suggested_filename)
    page.keyboard.press("6")
    expect(page.get_by_text("nothing to compare it with")).to_be_visible()


def test_the_report_is_one_page_without_scripts(page, blown_up, tmp_path):
    file = tmp_path / "report.html"
    ending, verdict, *_ = steptape_command("report", blown_up.path, "-o", file, status=1).stdout.splitlines()
    page.goto(file.as_uri())
    expect(page.get_by_role("heading").first).to_have_text(ending)
    expect(page.get_by_role("heading", level=1)).to_have_text(verdict)
    assert f"in step {blown_up.step}," in verdict
    expect(page.get_by_role("table").first).to_contain_text("smooth_l1_loss-0")
    expect(page.get_by_role("img", name="Layers by steps").locator(".nan").first).to_be_visible()
    expect(page.get_by_text("Trigger 'nan' fired")).to_be_visible()
    expect(page.locator("script, [src], [href]")).to_have_count(0)
    assert "exists" in steptape_command("report", blown_up.path, "-o", file, status=2).stderr


@pytest.mark.parametrize(("rules", "status"), [([], 1), (["--watch", "nan"], 1), (["--watch", "inf"], 0)])
def test_markup_stays_text_in_the_report(page, marked_up, tmp_path, rules, status):
    steptape_command("report", marked_up.path, "-o", tmp_path / "report.html", *rules, status=status)
    page.goto((tmp_path / "report.html").as_uri())
    page.get_by_text("Environment").click()
    expect(page.get_by_role("table").last.get_by_role("cell", name=marked_up.name)).to_have_count(2)
    expect(page.locator("img, script, b")).to_have_count(0)
