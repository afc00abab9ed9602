"""The three tables: costs, bugs and growth."""

import functools
import importlib.metadata
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import costs
import workloads
from peers import bugs
from peers.race import Race, race
from peers.runner import Runner, WouldNotRun
from peers.watchers import OURS, PEERS, SteptapeModules, SteptapeOps, SteptapeRerunnable, Watcher
from printing import row, table


@dataclass(frozen=True)
class Course:
    make: Callable[[], workloads.Workload]
    threads: int
    steps_per_turn: int
    seconds: float  # For each of our levels. The peers' costs are large, and need less time to show.
    targets: dict[type[Watcher], float]


_GPT_TARGETS: dict[type[Watcher], float] = {SteptapeOps: 1.10, SteptapeModules: 1.04}
COURSES = {
    "GPT, 1 thread": Course(workloads.gpt, 1, 1, 30, _GPT_TARGETS),
    "GPT, 2 threads": Course(workloads.gpt, 2, 1, 20, _GPT_TARGETS),
    "MLP, 1 thread": Course(workloads.mlp, 1, 50, 10, {SteptapeOps: 1.50}),
    "distilgpt2, 2 threads": Course(workloads.distilgpt2, 2, 1, 75, {}),
}


def print_costs() -> None:
    packages = ("torch", "transformers", "torchlens", "mindstudio-probe")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    tools: dict[str, type[Watcher]] = {"No tool, as a control": Watcher, **OURS, **PEERS}
    results = {name: _run(name, course, tools) for name, course in COURSES.items()}
    rows = [[tool, *(_cell(results[course][tool]) for course in COURSES)] for tool in tools]
    table(["Step time over plain; bytes a step; added peak memory", *COURSES], rows)
    table(["Tool", "Captures"], [[name, tool.captures] for name, tool in (OURS | PEERS).items()])
    for name, course in COURSES.items():
        for label, tool in tools.items():
            if isinstance(result := results[name][label], Race):
                row(f"{name}: {label}", result.ratio, "x", spread(result), at_most=course.targets.get(tool))


def print_bugs() -> None:
    def cell(tool: type[Watcher], bug: bugs.Bug) -> str:
        try:
            return bugs.grade(tool, bug)
        except WouldNotRun as error:
            return f"would not run: {error}"

    tools = OURS | PEERS
    rows = [[name, *(cell(tool, bug) for tool in tools.values())] for name, bug in bugs.BUGS.items()]
    table(["Planted bug", *tools], rows)


def print_growth(command: Path) -> None:
    rows = []
    for name, steps, layers, batch in (
        ("200 steps, 10 layers, tensors of 64 KiB", 200, 10, 256),
        ("10 times the steps", 2000, 10, 256),
        ("10 times the ops", 200, 100, 256),
        ("10 times the tensor size", 200, 10, 2560),
    ):
        make = functools.partial(workloads.chain, layers, batch)
        with Runner(Watcher, make) as plain, Runner(SteptapeOps, make) as recorded:
            result = race(plain, recorded, steps=10, pairs=steps // 10)
            check = costs.typical_cost_of(command, "check", recorded.folder)
        rows.append(
            [
                name,
                f"{(result.ratio - 1) * result.plain_seconds * steps:.2f} s ({result.ratio:.2f} x)",
                _size(result.added_peak_bytes),
                _size(result.bytes_per_step * steps),
                f"{check.seconds * 1e3:.0f} ms, {_size(check.peak_bytes)}",
            ]
        )
    table(['Level "ops"', "Time added", "Peak memory added", "Trace", "`check`"], rows)


def of_rerunnable(threads: int) -> Race:
    """100 steps of the GPT, and so two snapshots."""
    with (
        Runner(Watcher, workloads.gpt, threads) as plain,
        Runner(SteptapeRerunnable, workloads.gpt, threads) as recorded,
    ):
        return race(plain, recorded, steps=5, pairs=20)


def of_compiled(tool: type[Watcher], threads: int) -> Race:
    """The turns that warm up also compile."""
    make = workloads.compiled_gpt
    with Runner(Watcher, make, threads) as plain, Runner(tool, make, threads) as recorded:
        return race(plain, recorded, steps=1, pairs=3, seconds=20)


def spread(result: Race) -> str:
    low, _, high = result.quartiles
    return f"quartiles {low:.3f}-{high:.3f} of {len(result.turns)} pairs; plain {result.plain_seconds * 1e3:.1f} ms"


def _run(title: str, course: Course, tools: dict[str, type[Watcher]]) -> dict[str, Race | WouldNotRun]:
    results: dict[str, Race | WouldNotRun] = {}
    with Runner(Watcher, course.make, course.threads) as plain:
        for name, tool in tools.items():
            seconds = course.seconds / (1 if name in OURS else 2 if tool is Watcher else 6)
            with Runner(tool, course.make, course.threads) as watched:
                try:
                    results[name] = race(plain, watched, steps=course.steps_per_turn, pairs=3, seconds=seconds)
                except WouldNotRun as error:
                    results[name] = error
            print(f"{title}, {name}: {_cell(results[name])}", file=sys.stderr, flush=True)
    return results


def _cell(result: Race | WouldNotRun) -> str:
    if isinstance(result, WouldNotRun):
        return f"would not run: {result}"
    return f"{result.ratio:.2f}; {_size(result.bytes_per_step)}; {_size(result.added_peak_bytes)}"


def _size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= size:
            return f"{count / size:.{1 if abs(count) < 10 * size else 0}f} {unit}"
    return f"{count:.0f}"
