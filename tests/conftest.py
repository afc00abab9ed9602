import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

from support.commands import BIN, ROOT

pytest_plugins = ["steptape.pytest_plugin"]

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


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
