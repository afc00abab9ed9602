"""Importing and checking the dump of a real LeNet run, whose files are in the page cache."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import offline_engine
import steptape
from costs import Cost, cost_of, typical_cost_of

STEPS, WATCHPOINTS = 20, 1000
FIRST_THAT_READS_VALUES = 18  # The conditions on change and range.


@dataclass(frozen=True)
class ImportedDump:
    files: int
    dump_bytes: int
    trace_bytes: int
    importing: Cost
    races: dict[str, tuple[float, float]]  # The seconds of the engine, and of check.


def _sizes_in(folder: Path) -> list[int]:
    return [path.stat().st_size for path in folder.rglob("*") if path.is_file()]


def of_lenet(program: Path) -> ImportedDump:
    # MindSpore refuses some characters that other temporary paths have.
    with tempfile.TemporaryDirectory(prefix="steptape-", dir="/tmp") as root:
        folder = Path(root)
        dump, trace, rules = folder / "dump", folder / "run", folder / "rules.txt"
        offline_engine.run_old_mindspore("mindspore_dump.py", folder, STEPS, cwd=folder)
        importing = cost_of(program, "import", dump, "-o", trace)
        watchpoints = offline_engine.random_watchpoints(steptape.open(trace), WATCHPOINTS, range(STEPS))
        everywhere = sorted({each["nodes"][0] for each in watchpoints})
        by_summaries = [each for each in watchpoints if each["condition"] < FIRST_THAT_READS_VALUES]
        wide: list[offline_engine.Watchpoint] = [{**each, "nodes": everywhere} for each in by_summaries]

        def race(given: list[offline_engine.Watchpoint]) -> tuple[float, float]:
            rules.write_text("\n".join(map(offline_engine.rule_of, given)))
            ours = typical_cost_of(program, "check", trace, "--rules", rules)
            return offline_engine.ask_engine(folder, dump, "LeNet", given, range(STEPS))["seconds"], ours.seconds

        races = {
            f"{len(watchpoints)} of any condition, on one tensor each": race(watchpoints),
            f"the {len(by_summaries)} that summaries decide": race(by_summaries),
            f"those, each on all {len(everywhere)} tensors": race(wide),
        }
        sizes = _sizes_in(dump)
        return ImportedDump(len(sizes), sum(sizes), sum(_sizes_in(trace)), importing, races)
