import json
import os
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("STEPTAPE_BIN", ROOT / "build/bin"))


def steptape_command(*arguments, status=0, **options):
    done = subprocess.run(
        [BIN / "steptape", *map(str, arguments)], capture_output=True, text=True, timeout=60, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def steptape_json(*arguments, **options):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(steptape_command(*arguments, "--json", **options).stdout, parse_constant=refuse)


def wait_for(attempt, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := attempt()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result
