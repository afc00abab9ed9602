import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings
from playwright.sync_api import sync_playwright

from support.commands import BIN, ROOT
from support.provided import chromium

pytest_plugins = ["steptape.pytest_plugin"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def _fresh_compiler():
    """Dynamo limits how often it compiles a function, and all compiled modules share one. No file uses up another's."""
    yield
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()


@pytest.fixture(scope="module")
def browser():
    """Playwright keeps an event loop running in this thread, so it must end before the next file's tests begin."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run"


@pytest.fixture(scope="session")
def demo_trace(tmp_path_factory):
    trace = tmp_path_factory.mktemp("demo") / "run"
    subprocess.run([BIN / "fp16_trainer", trace], check=True, capture_output=True)
    return trace


@pytest.fixture(scope="session")
def outside_data():
    folder = Path(os.environ.get("STEPTAPE_OUTSIDE_DATA", ROOT / "../shared/data"))
    if not folder.is_dir():
        pytest.skip(f"there is no {folder}; set STEPTAPE_OUTSIDE_DATA")
    return folder
