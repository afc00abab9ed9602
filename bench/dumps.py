"""Importing and checking the dump of a real LeNet run, whose files are in the page cache."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

import offline_engine
import steptape
from costs import Cost, cost_of, typical_cost_of

STEPS, WATCHPOINTS = 20, 1000


@dataclass(frozen=True)
class ImportedDump:
    files: int
    dump_bytes: int
    trace_bytes: int
    importing: Cost
    checking: Cost
    engine_seconds: float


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
        rules.write_text("\n".join(map(offline_engine.rule_of, watchpoints)))
        checking = typical_cost_of(program, "check", trace, "--rules", rules)
        answer = offline_engine.ask_engine(folder, dump, "LeNet", watchpoints, range(STEPS))
        sizes = _sizes_in(dump)
        return ImportedDump(len(sizes), sum(sizes), sum(_sizes_in(trace)), importing, checking, answer["seconds"])
