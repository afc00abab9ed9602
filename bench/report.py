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
    import torch

    import torch_overhead
    import workloads

    def overhead_row(what: str, result: torch_overhead.Overhead, target: float | None = None) -> None:
        low, high = result.quartiles
        detail = f"quartiles {low:.3f}-{high:.3f}; plain step {result.plain_seconds * 1e3:.1f} ms"
        row(what, result.ratio, "x", detail, at_most=target)

    cases = (
        ("GPT, 1 thread", workloads.gpt, 1, 1, 1.10, 1.05),
        ("GPT, 2 threads", workloads.gpt, 2, 1, 1.12, 1.05),
        ("MLP, 1 thread", workloads.mlp, 1, 20, 1.45, None),
    )
    for name, make, threads, steps, ops_target, modules_target in cases:
        torch.set_num_threads(threads)
        result, size = torch_overhead.of_recording(make, "ops", pairs=150, steps=steps)
        overhead_row(f'{name}: level "ops" / plain', result, ops_target)
        row("  its trace, for each tensor and step", size, "B", at_most=64)
        result, _ = torch_overhead.of_recording(make, "modules", pairs=100, steps=steps)
        overhead_row(f'{name}: level "modules" / plain', result, modules_target)
    # These come last, because a dispatch mode leaves traces in the process.
    for name, make, threads, steps, _, _ in cases:
        torch.set_num_threads(threads)
        overhead_row(
            f"{name}: detect_anomaly / plain", torch_overhead.of_tool(make, torch_overhead.detect_anomaly, 12, steps)
        )
        overhead_row(
            f"{name}: DebugMode, hashes / plain", torch_overhead.of_tool(make, torch_overhead.debug_mode, 8, steps)
        )
    early, late = torch_overhead.resident_megabytes(workloads.mlp, [2_000, 20_000])
    row(
        "MLP: memory after 20,000 steps / after 2,000",
        late / early,
        "x",
        f"{late:.1f} and {early:.1f} MiB",
        at_most=1.01,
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
