"""Guards a model's numerics in a test suite: against another implementation, or a golden trace that is checked in."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._read.comparison import Comparison, compare
from ._read.reports import DiffReport
from ._read.trace import Trace, diff

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .torch import Recording, TorchOptions

__all__ = ["assert_equivalent", "assert_matches_golden", "golden"]

_UPDATE = "STEPTAPE_UPDATE_GOLDEN"


def assert_equivalent(
    f: Callable[..., Any],
    g: Callable[..., Any],
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    path: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Calls both with these arguments and the same random numbers, and fails unless they are the same mathematics.

    It compares the PyTorch tensors that they return, and the gradients and weights of the modules that they call. With
    `path`, the two traces stay there, as `a` and `b`.
    """
    __tracebackhide__ = True
    from .torch._callables import record_calls

    with tempfile.TemporaryDirectory() if path is None else contextlib.nullcontext(path) as folder:
        traces = Path(folder, "a"), Path(folder, "b")
        record_calls(dict(zip(traces, (f, g), strict=True)), args, kwargs or {})
        report = compare(*traces)
    if report.verdict != "equivalent":
        legend = "A is the first function, and B the second. Call is what they return, and Call:N its Nth tensor."
        legend += " With path=, the traces stay for steptape view." * (path is None)
        raise AssertionError(f"{report}\n{legend}")
    return report


def assert_matches_golden(
    trace: Trace | str | os.PathLike[str],
    golden: str | os.PathLike[str],
    *,
    exact: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
) -> DiffReport:
    """Fails with the first divergence and its cause. With STEPTAPE_UPDATE_GOLDEN=1 it writes the golden file instead.

    Unless `exact`, numbers may differ by their dtype's tolerance. Tensors whose values both traces keep are compared
    number by number, and the others by their summaries.
    """
    __tracebackhide__ = True
    run, path = trace if isinstance(trace, Trace) else Trace(trace), Path(golden)
    if not run.steps:
        raise AssertionError("no step was recorded, so there is nothing to compare")
    if os.environ.get(_UPDATE, "") not in ("", "0"):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            os.replace(run.extract("all", Path(scratch, path.name)).output, path)
    if not path.exists():
        raise AssertionError(f"there is no golden trace at {str(path)!r}. Run the test with {_UPDATE}=1 to write it")
    expected = Trace(path)
    problem = f"The run has steps {run.steps}, and the golden trace has {expected.steps}."
    if run.steps == expected.steps:
        report = diff(expected, run, close=not exact, rtol=rtol, atol=atol, include=include, exclude=exclude)
        if report.first is None and report.not_recorded == report.alike:
            return report
        if report.first is None:
            raise AssertionError(
                f"not all of the run can be compared with {str(path)!r}. Leave that out with exclude.\n{report}"
            )
        problem = f"A is the golden trace, and B is this run.\n{report}"
    raise AssertionError(f"the run does not match {str(path)!r}. {problem}\nIf that is meant, set {_UPDATE}=1 once.")


@contextlib.contextmanager
def golden(
    path: str | os.PathLike[str],
    model: Any,
    optimizer: Any = None,
    *,
    exact: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Unpack[TorchOptions],
) -> Iterator[Recording]:
    """Records the PyTorch steps inside the block, with these options, and then does `assert_matches_golden`."""
    from .torch import record

    options.setdefault("strict", True)
    options.setdefault("enabled", True)  # Whatever STEPTAPE_ENABLED says.
    with tempfile.TemporaryDirectory() as scratch:
        with record(scratch, model, optimizer, **options) as recording:
            yield recording
        assert_matches_golden(scratch, path, exact=exact, rtol=rtol, atol=atol)
