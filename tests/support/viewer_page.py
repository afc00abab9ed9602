"""Ways to read and use the viewer's page."""

from playwright.sync_api import expect


def expect_table(page, values):
    cells = page.get_by_role("group", name="Elements").locator("tbody td")
    expect(cells).to_have_text([f"{value:.6g}" for value in values.ravel()])


def histogram_counts(page):
    bars = page.get_by_role("img", name="Histogram").locator("div")
    return [int(title.rpartition(" ")[2]) for title in bars.evaluate_all("bars => bars.map(bar => bar.title)")]


def field(page, side, name):
    """One of those that choose the tensor of A or B in the Compare view."""
    return page.get_by_role("group", name=f"Tensor of {side}").get_by_label(name, exact=name != "Call")


def enter(box, text):
    box.fill(text)
    box.press("Enter")


def executing_requests(page):
    """A list that gains each request which makes the server execute something."""
    urls = []

    def note(request):
        if "/api/" in request.url and ("recompute" in request.url or "execute" in request.url):
            urls.append(request.url)

    page.on("request", note)
    return urls
