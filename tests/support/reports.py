from collections.abc import Sequence

import steptape


def assert_clean(report: steptape.CheckReport, *, notes: Sequence[str] = ()) -> None:
    assert (report.hit_count, report.hits, report.not_recorded, report.notes) == (0, [], [], list(notes))
