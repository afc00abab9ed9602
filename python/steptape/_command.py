"""The steptape command, for what the extension does not link."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from .errors import Error, InvalidArgument, NotRecorded

_NOT_RECORDED = 3


def path() -> str:
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if found := shutil.which("steptape", path=search):
        return found
    raise Error(f"there is no steptape command beside {sys.executable} or on the PATH")


def run_json(*arguments: str, variables: Mapping[str, str] = MappingProxyType({})) -> Any:
    """Raises what the command complained of, if it printed no result."""
    command, environment = [path(), *arguments, "--json"], {**os.environ, **variables}
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=environment)
    if done.stdout:
        return json.loads(done.stdout)
    complaint = done.stderr.decode(errors="replace").strip().rpartition("steptape: ")[2]
    raise (NotRecorded if done.returncode == _NOT_RECORDED else InvalidArgument)(
        complaint or f"the command ended with status {done.returncode}"
    )
