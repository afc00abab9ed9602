"""Compares two functions or traces inside the test's process, which spares starting a worker for each pair."""

import json

import torch

import steptape
from steptape._read.comparison import comparison_of
from steptape._workers.worker import _for_json
from steptape.torch._callables import record_calls
from steptape.torch._compare.service import Service


def compare_traces(a, b, steps_a=None, steps_b=None):
    listed = [",".join(map(str, steps or steptape.open(path).steps)) for path, steps in ((a, steps_a), (b, steps_b))]
    with torch.enable_grad(), torch.random.fork_rng([]):  # The execution sets both as the recipe says.
        answer = Service(str(a), [], lambda *_: None).runs("0", "", listed[0], str(b), "0", "", listed[1], "")
    return comparison_of(json.loads(json.dumps(_for_json(answer))))


def compare_calls(folder, f, g, *args, **kwargs):
    record_calls({folder / "a": f, folder / "b": g}, args, kwargs)
    return compare_traces(folder / "a", folder / "b")


def assert_same(report):
    assert report.verdict == "equivalent", report
    assert report.gap < 1e-12
    assert (report.suspects.a, report.suspects.b, report.jump) == ([], [], None)


def assert_blames(report, text, *, scope="", side="b", fed=False):
    """The line that has `text` is among the first five suspects, or with `fed` among the lines that fed them."""
    assert report.verdict == "different", report
    places = getattr(report.fed_by, side) if fed else getattr(report.suspects, side)[:5]
    assert any(text in place.source_text and scope in place.scope for place in places), report
