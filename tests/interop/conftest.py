import tempfile
from pathlib import Path

import pytest

from support.frameworks import PROGRAMS, run_in
from support.importing import imported

pytest.register_assert_rewrite("support.stacks")


@pytest.fixture(scope="session")
def lenet():
    """Gives the folder of a real training run with its dump, and the trace of that. Step 4 has an Inf in its batch."""
    runs = {}
    # MindSpore refuses a path with a dot, which pytest's may have.
    with tempfile.TemporaryDirectory(prefix="steptape-", dir="/tmp") as root:

        def of(release):
            if release not in runs:
                folder = Path(root, release)
                run_in(release, PROGRAMS / "mindspore_dump.py", folder, 6, 4, cwd=root)
                runs[release] = folder, imported(folder / "run", folder / "dump")[0]
            return runs[release]

        yield of
