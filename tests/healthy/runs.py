"""Lists the healthy runs, on which every default finding must stay silent. It does not import PyTorch.

Each public function of a topic's file is one run, which `python FILE NAME` starts. The long runs on images need
Debian's package dataset-fashion-mnist.
"""

import ast
from pathlib import Path
from typing import NamedTuple

TOPICS = ("idle_parts", "reused_data", "growth_and_zeros", "updates", "modes", "several_ranks", "long_runs")


class Run(NamedTuple):
    file: Path
    name: str
    long: bool


def all_runs():
    runs = []
    for topic in TOPICS:
        file = Path(__file__).resolve().with_name(f"{topic}.py")
        runs += [
            Run(file, node.name, topic == "long_runs")
            for node in ast.parse(file.read_text()).body
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
        ]
    return runs
