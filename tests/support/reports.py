import steptape


def assert_clean(report: steptape.CheckReport) -> None:
    assert (report.hit_count, report.hits, report.not_recorded, report.notes) == (0, [], [], [])
