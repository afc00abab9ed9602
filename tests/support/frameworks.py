"""Runs programs in the environments that ./run interop makes, one for each framework."""

import os
import subprocess
from pathlib import Path

from support.commands import ROOT

PROGRAMS = ROOT / "tests/interop/programs"


def environment_of(name):
    variable = f"STEPTAPE_{name.upper().replace('-', '_')}"
    assert variable in os.environ, "run these tests through ./run interop, which installs the frameworks"
    return Path(os.environ[variable])


def run_in(name, *arguments, cwd, variables=None, status=0):
    """Runs that environment's Python, which sees this checkout's steptape. Frameworks leave litter in `cwd`."""
    done = subprocess.run(
        [environment_of(name) / "bin/python", *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {"PYTHONPATH": str(ROOT / "python")} | (variables or {}),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
    return done
