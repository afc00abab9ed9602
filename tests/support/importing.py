import steptape
from support.commands import steptape_json


def imported(path, *arguments, status=0):
    """Imports into `path`. Returns the trace, the cause for each file's name that was complained of, and the notes."""
    report = steptape_json("import", *arguments, "-o", path, status=status)
    causes = {problem["file"].rpartition("/")[2]: problem["cause"] for problem in report["problems"]}
    return report["output"] and steptape.open(path), causes, report["notes"]


def ops_of(trace, step, **which):
    return {op.name: op for op in trace.step(step, **which).ops}


def same(array, expected):
    return (array.dtype, array.shape, array.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())
