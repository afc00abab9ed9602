"""Runs every check and benchmark for a real GPU, each in a process of its own. `./run gpu` calls this."""

import argparse
import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
ALL_SECONDS = 470


def sanitizer(tool):
    only_ours = ["--kernel-name", "kns=steptape", "--report-api-errors", "no"]
    return ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *only_ours]


# Name: what it shows, the most seconds that it may take, its function, and the program that runs Python.
CHECKS = {
    "start": ("The probe and the kernel compile, and the kernel passes its self-test", 120, "kernel.start", []),
    "kernel": ("The kernel's cases equal the CPU's", 45, "kernel.all_cases", []),
    "memcheck": ("Some of them, under compute-sanitizer", 60, "kernel.few_cases", sanitizer("memcheck")),
    "racecheck": ("The same, for races in shared memory", 60, "kernel.few_cases", sanitizer("racecheck")),
    "speed": ("The kernel's time by size, and the host's time for an op", 45, "speed.measure", []),
    "backward": ("Autograd's thread", 30, "ordering.backward_thread", []),
    "streams": ("Two streams", 30, "ordering.two_streams", []),
    "assert": ("Rows outlive a device-side assert", 30, "ordering.device_side_assert", []),
    "graph": ("A captured graph", 30, "compiled.captured_graph", []),
    "inductor": ("torch.compile", 90, "compiled.inductor", []),
    "reduce-overhead": ('torch.compile with mode="reduce-overhead"', 90, "compiled.reduce_overhead", []),
    "compare": ("compare executes fused attention in float64", 60, "comparison.fused_attention", []),
    "gpt2": ("Whole steps of GPT-2 small: equal bits, and overhead", 90, "whole_steps.gpt2", []),
    "llama": ("The same for a Llama of 1.2 billion parameters", 150, "whole_steps.llama", []),
}


def run(name, deadline, rehearses):
    title, seconds, function, wrapper = CHECKS[name]
    print(f"\n==> {name}: {title}", flush=True)
    if wrapper and (rehearses or not shutil.which(wrapper[0])):
        return "not run: " + ("it needs a real GPU" if rehearses else f"there is no {wrapper[0]} on the PATH")
    seconds = None if rehearses else min(seconds, deadline - time.monotonic())
    if seconds is not None and seconds < 5:
        return "FAILED: no time was left"
    paths = [HERE.parent, HERE.parents[1] / "bench", *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    if wrapper:  # Otherwise a read beyond a tensor stays inside PyTorch's block.
        variables["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    command = [*wrapper, sys.executable, "-u", "-m", "gpu.machine", function, *["rehearse"] * rehearses]
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as process:
        try:
            return "passed" if process.wait(seconds) == 0 else f"FAILED with status {process.returncode}"
        except subprocess.TimeoutExpired:
            return f"FAILED: it took over {seconds:.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(prog="./run gpu", description="Checks and measures Steptape on an NVIDIA GPU.")
    parser.add_argument("--wheel", metavar="FILE", help="build nothing, and use this wheel with the PATH's python3")
    parser.add_argument("--rehearse", action="store_true", help="use the fake driver and tiny models, without a GPU")
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"by default all: {', '.join(CHECKS)}")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.checks if name not in CHECKS]:
        parser.error(f"there is no check {unknown[0]!r}. The checks are {', '.join(CHECKS)}")
    deadline, outcomes = time.monotonic() + ALL_SECONDS, {}
    for name in dict.fromkeys(["start", *(arguments.checks or CHECKS)]):
        began = time.monotonic()
        outcomes[name] = run(name, deadline, arguments.rehearse), time.monotonic() - began
        if name == "start" and outcomes[name][0] != "passed":
            break
    print("\nThis was a rehearsal. Nothing ran on a GPU, and the times mean nothing." * arguments.rehearse)
    for name, (outcome, seconds) in outcomes.items():
        print(f"{name:<18}{seconds:>4.0f} s  {outcome}")
    return any(outcome.startswith("FAILED") for outcome, _ in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
