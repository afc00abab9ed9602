"""MindSpore's own offline watchpoint engine, and random watchpoints in the forms that it and Steptape take."""

import json
import os
import random
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
import numpy.typing as npt

import steptape

_PROGRAMS = Path(__file__).parents[1] / "tests/interop/programs"
_LEGACY = [f"{statistic}_{way}" for statistic in ("max", "min", "max_min", "mean", "sd") for way in ("gt", "lt")]
_RANGE = ["range_start_inclusive", "range_end_inclusive", "range_percentage_lt", "range_percentage_gt"]
# By number, with their parameters in MindSpore's order.
CONDITIONS: list[tuple[str, list[str]]] = [
    *[(name, []) for name in ("nan", "inf", "overflow")],
    *[(name, ["param"]) for name in _LEGACY],
    ("tensor_general_overflow", []),
    ("tensor_initialization", ["zero_percentage_ge", "max_gt", "min_lt"]),
    ("tensor_too_large", ["abs_mean_gt", "max_gt", "min_gt", "mean_gt"]),
    ("tensor_too_small", ["abs_mean_lt", "max_lt", "min_lt", "mean_lt"]),
    ("tensor_all_zero", ["zero_percentage_ge"]),
    ("tensor_change_too_large", ["abs_mean_update_ratio_gt", "epsilon"]),
    ("tensor_change_too_small", ["abs_mean_update_ratio_lt", "epsilon"]),
    ("tensor_not_changed", ["rtol", "atol", "equal_nan"]),
    ("tensor_range", [*_RANGE, "max_min_lt", "max_min_gt"]),
]


class Watchpoint(TypedDict):
    condition: int
    nodes: list[str]
    parameters: list[tuple[str, float | None]]  # None disables one.


def _random_watchpoint(chance: random.Random, node: str, values: npt.NDArray[Any]) -> Watchpoint:
    """Its thresholds lie near what `values` has, so that it hits in some steps and not in others."""
    number = chance.choice([number for number in range(len(CONDITIONS)) if number != 2])
    condition, names = CONDITIONS[number]
    x = values.astype(np.float64).ravel()
    typical = {"max": x.max(), "min": x.min(), "max_min": np.ptp(x), "mean": x.mean(), "abs_mean": abs(x).mean()}
    typical |= {"sd": x.std(), "zero_percentage": 100 * np.mean(x == 0), "range_percentage": 50}

    def value_of(name: str) -> float | None:
        if name in ("epsilon", "equal_nan"):  # MindSpore ignores them.
            return None
        if name in ("rtol", "atol") or "ratio" in name:
            return 10 ** chance.uniform(-5, 0)
        if name in _RANGE[:2]:
            return float(np.quantile(x, chance.uniform(0, 0.5) + 0.5 * (name == _RANGE[1])))
        near = typical[(condition if name == "param" else name).rpartition("_")[0]] * chance.uniform(0.8, 1.25)
        return float(min(near, 100) if "percentage" in name else near)

    optional = names if len(names) > 2 and condition != "tensor_not_changed" else []
    disabled = chance.sample([name for name in optional if name not in _RANGE[:2]], max(len(optional) // 2 - 1, 0))
    parameters = [(name, None if name in disabled else value_of(name)) for name in names]
    return {"condition": number, "nodes": [node], "parameters": parameters}


def random_watchpoints(trace: steptape.Trace, count: int, steps: Sequence[int]) -> list[Watchpoint]:
    """On the tensors of an imported dump, with thresholds from `steps`."""
    names = [t.name for t in trace.tensors(0) if t.kind in ("output", "parameter") and "/input-" not in t.name]
    chance = random.Random(0)
    return [
        _random_watchpoint(chance, name, trace.tensor(name, chance.choice(steps)).values())
        for name in chance.choices(names, k=count)
    ]


def rule_of(watchpoint: Watchpoint) -> str:
    """Several nodes stand for all."""
    given = ", ".join(f"{name}={value!r}" for name, value in watchpoint["parameters"] if value is not None)
    pattern = watchpoint["nodes"][0] if len(watchpoint["nodes"]) == 1 else "*"
    return f"{CONDITIONS[watchpoint['condition']][0]}({given}) on {pattern}"


def run_old_mindspore(program: str, *arguments: object, cwd: Path) -> None:
    """In the environment that ./run makes."""
    python = Path(os.environ["STEPTAPE_OLD_MINDSPORE"], "bin/python")
    done = subprocess.run([python, _PROGRAMS / program, *map(str, arguments)], cwd=cwd, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{program} failed:\n{done.stderr[-4000:]}")


def ask_engine(folder: Path, dump: Path, net: str, watchpoints: list[Watchpoint], iterations: Sequence[int]) -> Any:
    """Its `hits`, and the `seconds` that it took to check."""
    job, answer = folder / "job.json", folder / "answer.json"
    job.write_text(json.dumps({"watchpoints": watchpoints, "iterations": list(iterations)}))
    run_old_mindspore("mindspore_engine.py", dump, net, job, answer, cwd=folder)
    return json.loads(answer.read_text())
