"""TRL's GRPO under torchrun. It makes NaNs on purpose in every step, which must neither alarm nor hide a real one."""

from pathlib import Path

import pytest

import steptape
from support.scripts import TORCHRUN, line_at, record, verdict

pytestmark = pytest.mark.slow
COMMAND = [*TORCHRUN, "--max-restarts=1", str(Path(__file__).with_name("grpo.py"))]


def test_a_nan_that_was_killed_and_restarted_is_named(tmp_path):
    done = record(tmp_path, *COMMAND, NAN=5, KILL=5)
    assert done.returncode == 0, done.stderr
    report = verdict(tmp_path / "run")
    [hit] = report["hits"]
    assert (report["status"], hit["condition"], hit["attempt"], hit["step"]) == (1, "nan", 0, 5)
    assert (hit["op_type"], line_at(hit).endswith("# guilty")) == ("aten::log1p", True)
    assert "layers.1/" in hit["tensor"]
    assert [attempt.state for attempt in steptape.open(tmp_path / "run").attempts] == ["died", "finished"]


@pytest.mark.parametrize("kill", [-1, 5])
def test_the_healthy_script_is_clean(tmp_path, kill):
    done = record(tmp_path, *COMMAND, KILL=kill)
    assert (done.returncode, "NaN in step" in done.stderr) == (0, False), done.stderr
    report, trace = verdict(tmp_path / "run"), steptape.open(tmp_path / "run")
    assert (report["status"], report["hits"], trace.steps[:7]) == (0, [], list(range(7)))
    assert verdict(tmp_path / "run", "--watch", "nan")["status"] == 1  # A rule means what it says.
