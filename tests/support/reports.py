from collections.abc import Sequence

import steptape


def assert_clean(report: steptape.CheckReport, *, notes: Sequence[str] = ()) -> None:
    assert (report.hit_count, report.hits, report.not_recorded, report.notes) == (0, [], [], list(notes))


def spikes_in(path, losses):
    with steptape.Recorder(path) as rec:
        for loss in losses:
            with rec.step():
                rec.log("loss", float(loss))
    return [hit.step for hit in steptape.open(path).check().hits]
