"""Runs the benchmarks, and prints each figure beside its target."""

import argparse
import json
import subprocess
from typing import Any

SMALL, LARGE = 4_000_000, 256_000_000


def row(
    what: str,
    measured: float,
    unit: str,
    detail: str = "",
    *,
    at_least: float | None = None,
    at_most: float | None = None,
) -> None:
    target = ""
    if at_least is not None:
        target = f"at least {at_least}: {'met' if measured >= at_least else 'MISSED'}"
    if at_most is not None:
        target = f"at most {at_most}: {'met' if measured <= at_most else 'MISSED'}"
    print(f"{what:<50}{measured:>8.3f} {unit:<4}{target:<24}{detail}".rstrip(), flush=True)


def native(executable: str) -> None:
    command = [
        executable,
        "--benchmark_format=json",
        "--benchmark_repetitions=9",
        "--benchmark_min_time=0.3",
        "--benchmark_enable_random_interleaving=true",
        "--benchmark_report_aggregates_only=true",
    ]
    runs = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["benchmarks"]
    medians: dict[str, Any] = {run["run_name"]: run for run in runs if run["aggregate_name"] == "median"}

    def speed(what: str, name: str, baseline: str, at_least: float | None = None) -> None:
        ours, theirs = (medians[key]["bytes_per_second"] / 1e9 for key in (name, baseline))
        row(what, ours / theirs, "x", f"{ours:.1f} against {theirs:.2f} GB/s", at_least=at_least)

    speed("float32 summary / running mean, 4 MB", f"Summary/float32/{SMALL}", f"RunningMean/{SMALL}", 20)
    speed("float32 summary / memcpy, 256 MB", f"Summary/float32/{LARGE}", f"Memcpy/{LARGE}", 0.8)
    speed("bfloat16 summary / memcpy, 256 MB", f"Summary/bfloat16/{LARGE}", f"Memcpy/{LARGE}", 0.6)
    speed("mean 1000 times the deviation / plain, 4 MB", f"Summary/float32_offset/{SMALL}", f"Summary/float32/{SMALL}")
    speed("with change and shadow copy / plain, 4 MB", f"WithChange/{SMALL}", f"Summary/float32/{SMALL}")
    speed("transposed / plain, 4 MB", f"Transposed/{SMALL}", f"Summary/float32/{SMALL}")
    for size in (16, 256):
        run = medians[f"RecordOp/{size}/process_time/real_time"]
        detail = f"{run['cpu_time']:.0f} ns of CPU with the writer, {run['bytes_per_op']:.0f} bytes"
        row(f"an op with {size} floats, C++", run["real_time"], "ns", detail, at_most=300)
    row("an op, disabled recorder", medians["DisabledOp/16"]["real_time"], "ns", at_most=2)


def pytorch() -> None:
    import torch_overhead
    import workloads

    cases = (
        ("GPT", workloads.gpt, 1, 1, 1.05),
        ("GPT", workloads.gpt, 2, 1, 1.05),
        ("MLP", workloads.mlp, 1, 20, None),
    )
    for name, make, threads, steps, target in cases:
        result = torch_overhead.measure(make, threads, pairs=200, steps=steps)
        low, high = result.quartiles
        milliseconds, size = result.plain_seconds * 1e3, result.bytes_per_step
        detail = f"quartiles {low:.3f}-{high:.3f}; plain step {milliseconds:.1f} ms; {size:.0f} bytes a step"
        row(
            f'{name} at level "modules" / plain, {threads} thread{"s" * (threads > 1)}',
            result.ratio,
            "x",
            detail,
            at_most=target,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("executable", help="the Google Benchmark program")
    parser.add_argument("--only", choices=["native", "pytorch"])
    arguments = parser.parse_args()
    if arguments.only != "pytorch":
        native(arguments.executable)
    if arguments.only != "native":
        pytorch()
