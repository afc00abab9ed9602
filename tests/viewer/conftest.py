from types import SimpleNamespace

import numpy as np
import pytest
from playwright.sync_api import expect

import steptape
from support import viewer_ports, viewer_runs
from support.viewer import Viewer

expect.set_options(timeout=60_000)
MARKUP = "</script><img src=x onerror=alert(1)>\"'&amp; #?%+"


@pytest.fixture
def page(browser):
    """It must raise no error, break no rule of its policy, open no dialog, and fetch nothing from elsewhere."""
    page, trouble = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.on("pageerror", trouble.append)
    page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda message: "Security Policy" in message.text and trouble.append(message.text))
    page.on("request", lambda sent: sent.url.startswith(("http://127.0.0.1:", "file:")) or trouble.append(sent.url))
    yield page
    page.context.close()
    assert trouble == []


@pytest.fixture
def serve():
    started = []

    def start(*arguments, **options):
        started.append(Viewer(*arguments, **options))
        return started[-1]

    yield start
    for viewer in started:
        viewer.stop()


@pytest.fixture
def show(page, serve):
    """Opens a viewer of the traces at a fragment."""

    def start(*traces, at=None):
        viewer = serve(*traces)
        page.goto(f"{viewer.url}#/{at}" if at else viewer.printed_url)
        return viewer

    return start


@pytest.fixture(scope="package")
def blown_up(tmp_path_factory):
    """With what PyTorch itself says of it: the losses, the inputs of `head`, and the first step with a NaN loss."""
    path = tmp_path_factory.mktemp("viewer") / "run"
    losses, features = viewer_runs.blow_up(path)
    step = int(np.argmin(np.isfinite(losses)))
    assert 96 < step < 109
    return SimpleNamespace(path=path, losses=losses, features=features, step=step)


@pytest.fixture(scope="package")
def kept_port(tmp_path_factory):
    """A model and its port, whose layer 2 has the wrong GELU. All values are kept, and no step is rerunnable."""
    return viewer_ports.record_both(tmp_path_factory.mktemp("viewer"), broken=2, keep="*")


@pytest.fixture(scope="package")
def rerunnable_port(tmp_path_factory):
    """The same, but rerunnable, and with no values kept."""
    return viewer_ports.record_both(tmp_path_factory.mktemp("viewer"), broken=2, rerunnable=True)


@pytest.fixture(scope="package")
def marked_up(tmp_path_factory):
    """All its text is `name`. Step 2 has a NaN."""
    path = tmp_path_factory.mktemp("viewer") / "<b>run"
    with steptape.Recorder(path, keep="*", environment={MARKUP: MARKUP}) as rec:
        for step in range(3):
            with rec.step(tags={MARKUP: MARKUP}):
                first = np.float32([1, np.nan if step == 2 else step])
                rec.op(MARKUP, type=MARKUP, scope=MARKUP, source=MARKUP, arguments=MARKUP, outputs=first)
                rec.op("sum", inputs=MARKUP, outputs=first.sum())
                rec.log("loss", float(first.sum()))
                rec.log(f"rate {MARKUP}", 1)
    return SimpleNamespace(path=path, name=MARKUP)
