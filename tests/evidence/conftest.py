import subprocess

import pytest

from support.commands import ROOT


@pytest.fixture(scope="session")
def odd_disk_library(tmp_path_factory):
    library = tmp_path_factory.mktemp("odd") / "odd_disk.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, ROOT / "tests/support/odd_disk.c"], check=True)
    return library


@pytest.fixture
def odd(odd_disk_library, path):
    """Gives the variables that put the trace on an odd disk."""
    path.mkdir()
    return lambda **how: (
        {"LD_PRELOAD": odd_disk_library, "ODD_FOLDER": path}
        | {f"ODD_{name.upper()}": value for name, value in how.items()}
    )
