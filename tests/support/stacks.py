"""Runs the programs in tests/interop/stacks, and holds their traces to what the libraries themselves report."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import steptape
from support.commands import ROOT
from support.frameworks import environment_of
from support.scripts import TORCHRUN, environment, record, verdict

STEPS, BAD_STEP = [0, 1, 2, 3], 2
FAULTS = ["forward", "backward", "update"]


@dataclass(frozen=True)
class Stack:
    program: str
    variant: str
    brief_fault: str  # The one that `./run interop --brief` plants.
    ranks: int = 1
    has_callback: bool = False
    rollout: str = ""  # The pass that gets a NaN, if it has one,
    rollout_step: int = BAD_STEP  # and the step that this belongs to.
    tolerance: float = 1e-4

    def __str__(self):
        return f"{self.program}-{self.variant}"

    @property
    def faults(self):
        return ([self.brief_fault] if os.environ.get("STEPTAPE_BRIEF") else FAULTS) + ["rollout"] * bool(self.rollout)

    def run(self, folder):
        [packages] = environment_of("stacks").glob("lib/python*/site-packages")
        variables = {"PYTHONPATH": packages, "DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": 1, "HF_HUB_OFFLINE": 1}
        launcher = [*TORCHRUN, f"--nproc-per-node={self.ranks}"] if self.ranks > 1 else [sys.executable]
        command = [*launcher, str(ROOT / f"tests/interop/stacks/{self.program}.py"), self.variant]
        done = record(folder, *command, "script", flags=("-o", "script"), **variables)
        assert done.returncode == 0, done.stderr[-5000:]
        scenarios = ["plain", *["callback"] * self.has_callback, *self.faults]
        done = subprocess.run(
            [*command, *scenarios],
            cwd=folder,
            env=environment(**variables),
            capture_output=True,
            text=True,
            timeout=500,
        )
        assert done.returncode == 0, done.stderr[-5000:]
        return Runs(self, folder)


@dataclass(frozen=True)
class Runs:
    stack: Stack
    folder: Path

    @property
    def healthy(self):
        return ["script", *["callback"] * self.stack.has_callback]

    def reports(self, scenario):
        return [json.loads((self.folder / f"{scenario}-{rank}.json").read_text()) for rank in range(self.stack.ranks)]

    def trace(self, scenario="script"):
        return steptape.open(self.folder / scenario)

    def first_finding(self, scenario):
        report = verdict(self.folder / scenario)
        assert (report["status"], report["hits"][0]["condition"]) == (1, "nan"), report
        why = verdict(self.folder / scenario, verb="why")["origin"]
        assert [why[key] for key in ("step", "op_type", "source")] == [
            report["hits"][0][key] for key in ("step", "op_type", "source")
        ]
        return report["hits"][0]


class AllRuns(dict):
    """By variant. Each stack runs when a test first asks for it."""

    def __init__(self, stacks, folders):
        self.stacks, self.folders = {stack.variant: stack for stack in stacks}, folders

    def __missing__(self, variant):
        return self.setdefault(variant, self.stacks[variant].run(self.folders.mktemp(variant)))


class Promises:
    """What holds for every stack. A subclass has the fixture `runs`."""

    def test_the_bits_are_unchanged(self, runs):
        digests = [[report["digest"] for report in runs.reports(scenario)] for scenario in ["plain", *runs.healthy]]
        assert digests == [digests[0]] * len(digests)

    def test_a_healthy_run_is_clean_without_a_caveat(self, runs):
        for scenario in runs.healthy:
            for flags in ([], ["--watch", "nan on parameters"]):
                report = verdict(runs.folder / scenario, *flags)
                assert (report["status"], report["hits"], report["not_recorded"]) == (0, [], []), report

    def test_steps_and_numbers_are_the_librarys(self, runs):
        reports = runs.reports("plain")
        for scenario in runs.healthy:
            trace = runs.trace(scenario)
            assert trace.steps == STEPS
            for name in reports[0]["numbers"]:
                # Hugging Face logs the mean of its ranks.
                theirs = [sum(report["numbers"][name][step] for report in reports) for step in STEPS]
                ours = [sum(trace.tensor(name, step, rank=rank).summary.max for rank in trace.ranks) for step in STEPS]
                assert ours == pytest.approx(theirs, rel=runs.stack.tolerance, abs=1e-7), (scenario, name)

    def test_the_last_gradients_are_those_that_the_optimizer_used(self, runs):
        expected = runs.reports("plain")[0]["norms"]
        assert (len(expected), all(expected)) == (len(STEPS), True)
        for scenario in runs.healthy:
            trace = runs.trace(scenario)
            for step, norms in enumerate(expected):
                ours = {name: self.used_gradient(trace, name, step).summary.l2 for name in norms}
                assert ours == pytest.approx(norms, rel=runs.stack.tolerance, abs=1e-9), (scenario, step)

    def test_each_planted_nan_is_named(self, runs):
        for fault in runs.stack.faults:
            found = runs.first_finding(fault)
            if fault == "update":
                assert (found["step"], found["phase"], found["op_type"][:4]) == (BAD_STEP, "optimizer", "Adam")
                assert "step(" in found["source_text"]
                assert Path(found["user_source"].rpartition(":")[0]).parent.name == "stacks"
                continue
            in_rollout = (runs.stack.rollout_step, "forward", runs.stack.rollout)
            place = in_rollout if fault == "rollout" else (BAD_STEP, fault, "")
            assert (found["step"], found["phase"], found["graph"]) == place
            op = "aten::div" if fault == "backward" else "aten::log"
            assert (found["op_type"], found["source_text"].endswith(f"# {fault}")) == (op, True)

    @staticmethod
    def used_gradient(trace, name, step):
        total, last = trace.tensor(f"{name}.grad", step), trace.tensors(step, f"{name}.grad")[-1]
        return last if last.meaning.role == "applied_gradient" else total
