"""Runs TrainCheck (OSDI 2025) on the programs that `scoreboard.py` scores Steptape on.

TrainCheck infers invariants from a healthy run and lists those that another run violates. Here it learns from the
fixed program itself, which a user with the bug does not have yet, and every step of every run is traced, as in its
tutorial. It then checks the buggy program and a second run of the fixed one.

These figures are more lenient than Steptape's "right first answer". Any violation counts, whether or not it has to do
with the bug, so a call or an argument that only the fix adds is enough. The programs are seeded, so the second healthy
run repeats the computation that the invariants came from, and says little about false alarms on other healthy runs.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

if not __package__:  # Run as a script, which puts only its own folder on the path.
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from printing import row
from reports.scoreboard import Case, NoVerdict, cases

_LONGEST_SECONDS = 900

# TrainCheck tracks a model only where it is assigned to a plain variable, which two of the programs never do.
_MODELS = {
    "balancedmse_19": "regressor criterion",
    "biggan_25": "generator discriminator",
    "datasets_3423": "ranker",
    "gflownet_133": "flows",
    "guided_diffusion_167": "denoiser",
    "minimind_503": "chat",
    "openvla_160": "vla action_head",
    "parallelwavegan_177": "",
    "pyannote_526": "detector",
    "relora_18": "network",
    "transformers_3532": "",
    "vitpose_20": "pose",
    "amp_nan": "matcher",
    "bad_batch": "bigram",
    "bf16_swallowed": "draft",
    "checkpoint_rng": "classifier",
    "ddp_bypass": "wrapped",
    "embedding_index": "encoder",
    "empty_weights": "grader",
    "graph_leak": "segmenter",
    "labels_all_masked": "speller",
    "lora_no_grad": "spotter",
    "moe_collapse": "forecaster",
    "no_zero_grad": "world_model",
    "norm_drift": "mlp",
    "not_in_optimizer": "extractor",
    "scale_collapse": "voiceprint",
    "skipped_update": "probe",
}

# Without an NVIDIA driver, a CUDA build of PyTorch raises an error when TrainCheck inspects this module's cuFFT cache.
_SITECUSTOMIZE = """from traincheck.config import config
config.INSTR_MODULES_TO_SKIP.append("torch.backends.cuda")
"""


@dataclass(frozen=True)
class _Violations:
    buggy: set[str]
    healthy: set[str]


@dataclass(frozen=True)
class _Trial:
    case: Case
    packages: Path
    folder: Path
    deadline: float

    def run(self, module: str, *arguments: str, may_fail: bool = False) -> None:
        with subprocess.Popen(
            [sys.executable, "-m", f"traincheck.{module}", *arguments],
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": str(self.packages), "OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,  # When TrainCheck fails, it signals its whole process group.
        ) as process:
            try:
                output, _ = process.communicate(timeout=self.deadline - time.monotonic())
            except BaseException:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        if process.returncode != 0 and not may_fail:
            errors = re.findall(r"\w*(?:Error|Exception)(?::[^\n\x1b]{0,160}|$)", output, re.MULTILINE)
            raise NoVerdict(f"{module} ended with status {process.returncode}: {errors[-1] if errors else ''}")

    def collect(self, trace: str, tracker: str | None, *, fixed: bool) -> None:
        program = self.case.program.name
        path = shlex.quote(os.pathsep.join(map(str, (self.folder / "site", self.packages))))
        command = f"PYTHONPATH={path} {shlex.quote(sys.executable)} {program} {'fixed' if fixed else ''}\n"
        (self.folder / "start.sh").write_text(command, encoding="utf-8")
        shutil.rmtree(self.folder / trace, ignore_errors=True)
        options = ["--pyscript", program, "--shscript", "start.sh", "--output-dir", trace]
        if tracker:
            options += ["--model-tracker-style", tracker, "--models-to-track", *_models(self.case)]
        self.run("collect_trace", *options, may_fail=not fixed and "exception" in self.case.condition)

    def violated(self, trace: str) -> set[str]:
        log = (self.folder / "results" / trace / "failed.log").read_text(encoding="utf-8")
        return {json.dumps(json.loads(text)["invariant"]) for text in re.split(r"(?m)^(?=\{)", log) if text}

    def violations(self, tracker: str | None) -> _Violations:
        self.collect("reference", tracker, fixed=True)
        self.collect("buggy", tracker, fixed=False)
        self.run("infer_engine", "-f", "reference", "-o", "invariants.json")
        self.collect("healthy", tracker, fixed=True)
        self.run("checker", "-f", "buggy", "healthy", "-i", "invariants.json", "-o", "results", "--no-html-report")
        return _Violations(self.violated("buggy"), self.violated("healthy"))


def _models(case: Case) -> list[str]:
    return _MODELS.get(case.name, "model").split()


def _score(trial: _Trial) -> tuple[_Violations | None, str]:
    """Tries TrainCheck's default way to track models, then its other immediate way, and then tracks none."""
    (trial.folder / "site").mkdir(parents=True, exist_ok=True)
    (trial.folder / "site" / "sitecustomize.py").write_text(_SITECUSTOMIZE, encoding="utf-8")
    shutil.copy(trial.case.program, trial.folder)  # TrainCheck writes its instrumented copy beside the program.
    notes = []
    for tracker in ("proxy", "subclass", None) if _models(trial.case) else (None,):
        how = f"{tracker or 'no'} tracker"
        try:
            found = trial.violations(tracker)
        except NoVerdict as error:
            notes.append(f"{how}: {error}")
        except subprocess.TimeoutExpired as error:
            notes.append(f"{how}: the time ran out in {error.cmd[2]}")
            break
        else:
            counts = f"buggy violates {len(found.buggy)}, healthy {len(found.healthy)}"
            return found, "; ".join([f"{counts}, only buggy {len(found.buggy - found.healthy)} ({how})", *notes])
    return None, f"FAILED: {'; '.join(notes)}"


def print_scores(
    environment: Path, names: Sequence[str] = (), *, seconds: float = _LONGEST_SECONDS, keep: Path | None = None
) -> None:
    """Scores the cases and groups that are named, or else all, and gives each case `seconds`.

    `environment` has requirements/traincheck.txt. Its packages go in front of this interpreter's, which has PyTorch.
    """
    (packages,) = environment.absolute().glob("lib/python*/site-packages")
    groups: dict[str, list[_Violations | None]] = {}
    for case in cases(names):
        start = time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            folder = keep.absolute() / case.name if keep else Path(scratch)
            found, text = _score(_Trial(case, packages, folder, start + seconds))
        print(f"{case.group:<7}{case.name:<23}{time.monotonic() - start:>4.0f} s  {text}", flush=True)
        groups.setdefault(case.group, []).append(found)
    for group, tried in groups.items():
        checked = [found for found in tried if found]
        for what, count in (
            ("any violation", sum(bool(found.buggy) for found in checked)),
            ("one only when buggy", sum(bool(found.buggy - found.healthy) for found in checked)),
            ("silent when fixed", sum(not found.healthy for found in checked)),
        ):
            detail = f"{count} of {len(checked)} checked; no verdict on {len(tried) - len(checked)} more"
            row(f"TrainCheck, {what}, {group} reports", 100 * count / max(len(checked), 1), "%", detail)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environment", type=Path, help="a virtual environment with requirements/traincheck.txt")
    parser.add_argument("--seconds", type=float, default=_LONGEST_SECONDS, help="the time limit for each case")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep traces, invariants and violations here")
    parser.add_argument("names", nargs="*", default=[], metavar="NAME", help="a case, or `found` or `known`")
    options = parser.parse_intermixed_args()
    if unknown := set(options.names) - {name for case in cases() for name in (case.name, case.group)}:
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    if not any(options.environment.glob("lib/python*/site-packages/traincheck")):
        parser.error(f"TrainCheck is not installed in {options.environment}")
    print_scores(options.environment, options.names, seconds=options.seconds, keep=options.keep)


if __name__ == "__main__":
    main()
