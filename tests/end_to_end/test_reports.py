"""The retold bug reports of the scoreboard. `./run findings` records all of them."""

import os

import pytest

from reports import scoreboard
from support.commands import BIN

IN_EVERY_TEST_RUN = {
    "gflownet_133",
    "parallelwavegan_177",
    "ethos_20",
}  # What no other test has in an unchanged script.
CASES = [case for case in scoreboard.cases() if case.name in IN_EVERY_TEST_RUN or os.environ.get("STEPTAPE_THOROUGH")]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_first_answer_is_right_and_the_mended_program_has_none(tmp_path, case):
    hits = scoreboard.record(case, BIN / "steptape", tmp_path / "broken")
    assert scoreboard.is_right(case, hits), hits
    assert scoreboard.record(case, BIN / "steptape", tmp_path / "fixed", fixed=True) == []
