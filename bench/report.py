"""Runs the benchmarks, and prints each figure beside its target."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from printing import row

SMALL, LARGE = 4_000_000, 256_000_000


def run_benchmarks(*command: str | Path) -> dict[str, Any]:
    """The median of each benchmark's repetitions, by name."""
    flags = [
        "--benchmark_format=json",
        "--benchmark_repetitions=9",
        "--benchmark_min_time=0.3",
        "--benchmark_enable_random_interleaving=true",
        "--benchmark_report_aggregates_only=true",
    ]
    runs = json.loads(subprocess.run([*command, *flags], check=True, stdout=subprocess.PIPE).stdout)["benchmarks"]
    return {run["run_name"]: run for run in runs if run["aggregate_name"] == "median"}


def native(programs: Path) -> None:
    medians = run_benchmarks(programs / "steptape_bench")

    def speed(what: str, name: str, baseline: str, at_least: float | None = None) -> None:
        ours, theirs = (medians[key]["bytes_per_second"] / 1e9 for key in (name, baseline))
        row(what, ours / theirs, "x", f"{ours:.1f} against {theirs:.2f} GB/s", at_least=at_least)

    speed("float32 summary / running mean, 4 MB", f"Summary/float32/{SMALL}", f"RunningMean/{SMALL}", 20)
    speed("float32 summary / memcpy, 256 MB", f"Summary/float32/{LARGE}", f"Memcpy/{LARGE}", 0.95)
    speed("bfloat16 summary / memcpy, 256 MB", f"Summary/bfloat16/{LARGE}", f"Memcpy/{LARGE}", 0.6)
    speed("mean 1000 times the deviation / plain, 4 MB", f"Summary/float32_offset/{SMALL}", f"Summary/float32/{SMALL}")
    speed("with change and shadow copy / plain, 4 MB", f"WithChange/{SMALL}", f"Summary/float32/{SMALL}")
    speed("half of it -Inf / plain, 4 MB", f"Masked/inf/{SMALL}", f"Summary/float32/{SMALL}")
    speed("half of it the lowest float / plain, 4 MB", f"Masked/lowest/{SMALL}", f"Summary/float32/{SMALL}")
    speed("transposed / plain, 4 MB", f"Transposed/{SMALL}", f"Summary/float32/{SMALL}")
    for size in (16, 256):
        run = medians[f"RecordOp/{size}/process_time/real_time"]
        detail = f"{run['cpu_time']:.0f} ns of CPU with the writer, {run['bytes_per_op']:.0f} bytes"
        row(f"an op with {size} floats, C++", run["real_time"], "ns", detail, at_most=300)
    row("an op, disabled recorder", medians["DisabledOp/16"]["real_time"], "ns", at_most=2)


def storage(programs: Path) -> None:
    import trained_tensors

    with tempfile.TemporaryDirectory() as directory:
        first, last = trained_tensors.save_trained_tensors(Path(directory))
        print(f"The GPT's loss fell from {first:.2f} to {last:.2f} in {trained_tensors.TRAINING_STEPS} steps")
        medians = run_benchmarks(programs / "steptape_codec_bench", directory)
    for case, ratio, speed in (
        ("float32 weights", 1.16, 1.5),
        ("bfloat16 weights", 1.38, 1.5),
        ("float32 gradients", None, None),
        ("float32 activations", None, None),
        ("float32 weights, every step", 1.4, None),
        ("bfloat16 weights, every step", 2.6, None),
    ):
        ours, peers = (
            medians[f"{case}/steptape"],
            {p: medians[f"{case}/{p}"] for p in ("lz4", "blosc-bytes", "blosc-bits")},
        )
        ratios = ", ".join(f"{name} {run['ratio']:.3f}" for name, run in peers.items())
        speeds = ", ".join(f"{name} {run['bytes_per_second'] / 1e9:.2f}" for name, run in peers.items())
        row(f"{case}: raw / stored", ours["ratio"], "x", ratios, at_least=ratio)
        row("  on one core", ours["bytes_per_second"] / 1e9, "GB/s", speeds, at_least=speed)
    memory = json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("memory.py")]))
    detail = f"{memory['taken']:.0f} of {memory['allowed']} MiB"
    row("memory with a full queue / what the manual names", memory["taken"] / memory["allowed"], "x", detail, at_most=1)


def peers(_: Path) -> None:
    from peers import report

    report.print_costs()


def compiled(_: Path) -> None:
    from peers import report, watchers

    for name, tool, target in (
        ('"ops"', watchers.SteptapeOps, 1.08),
        ('"modules"', watchers.SteptapeModules, None),
        ("rerunnable", watchers.SteptapeRerunnable, None),
    ):
        for threads in (1, 2):
            cost = report.of_compiled(tool, threads)
            detail = f"{report.spread(cost)}; {cost.bytes_per_step / 1e3:.0f} kB a step"
            row(f"compiled GPT on {threads} of 2 cores: {name} / plain", cost.ratio, "x", detail, at_most=target)


def bugs(_: Path) -> None:
    from peers import report

    report.print_bugs()


def reports(programs: Path) -> None:
    from reports import scoreboard

    scoreboard.print_scores(programs / "steptape")


def traincheck(_: Path) -> None:
    from reports import traincheck_peer

    traincheck_peer.print_scores(Path(os.environ["STEPTAPE_TRAINCHECK"]))


def growth(programs: Path) -> None:
    from peers import report

    report.print_growth(programs / "steptape")


def rollout(programs: Path) -> None:
    import grpo

    with tempfile.TemporaryDirectory() as directory:
        cost = grpo.of_one_step(Path(directory), programs / "steptape")
    detail = f"to {cost.plain_bytes / 1e6:.0f} MB"
    row("a GRPO step of SmolLM2: added peak memory", cost.added_bytes / 1e6, "MB", detail, at_most=300)
    detail = f"{cost.verdict}, with {cost.gradients} of {cost.trainable} gradients"
    row("  its trace", cost.trace_bytes / 1e6, "MB", detail)


def rerun(programs: Path) -> None:
    import reproduction
    from peers import report

    for threads in (1, 2):
        cost = report.of_rerunnable(threads)
        what = f"GPT on {threads} of 2 cores: rerunnable / plain"
        row(what, cost.ratio_of_totals, "x", report.spread(cost), at_most=1.15)
    with tempfile.TemporaryDirectory() as directory:
        run = reproduction.of_rerunnable(Path(directory))
    detail = f"{run.tensor_bytes / 1e9:.1f} GB and {run.trace_bytes / 1e6:.1f} MB"
    row("300 GPT steps: tensors / trace", run.tensor_bytes / run.trace_bytes, "x", detail, at_least=200)
    wait, detail = run.slowest_tensor_seconds / run.plain_step_seconds, f"{run.slowest_tensor_seconds:.1f} s"
    row("  the slowest tensor to recompute / a plain step", wait, "x", detail, at_most=100)
    with tempfile.TemporaryDirectory() as directory:
        for what, seconds in reproduction.of_analyses(Path(directory), programs / "steptape").items():
            row(f"steptape {what}, 1,000 steps", seconds, "s", at_most=1)


def navigate(programs: Path) -> None:
    import navigation

    with tempfile.TemporaryDirectory() as directory:
        run = navigation.of_long_trace(Path(directory), programs / "steptape")
    row("100,000 steps of 1,000 tensors: opening", run.open_seconds * 1e3, "ms", at_most=100)
    detail = f"median {run.median_seek_seconds * 1e3:.2f} ms"
    row("  the slowest of 1,000 seeks", run.slowest_seek_seconds * 1e3, "ms", detail, at_most=20)
    row("  steptape debug's memory over those", run.debugger_bytes / 1e6, "MB", at_most=500)
    for what, rate in run.summaries_per_cpu_second.items():
        row(f"  check, {what}", rate / 1e6, "M/s", at_least=20)


def ranks(programs: Path) -> None:
    import many_ranks

    costs = {}
    for world in (64, 256, 1024):
        with tempfile.TemporaryDirectory() as directory:
            many_ranks.record(Path(directory), world)
            costs[world] = many_ranks.costs(Path(directory), programs / "steptape")
    for what, largest in costs[1024].items():
        detail = "; ".join(f"{world}: {cost[what]}" for world, cost in costs.items())
        row(f"{what}, a rank of 1,024 / 256", largest.cpu_seconds / costs[256][what].cpu_seconds / 4, "x", detail)


def dumps(programs: Path) -> None:
    from dumps import STEPS, of_lenet

    run = of_lenet(programs / "steptape")
    detail = f"{run.files} files, {run.dump_bytes / 1e6:.0f} MB, {run.importing.seconds:.2f} s; CPU {run.importing}"
    row(f"importing {STEPS} steps of LeNet", run.dump_bytes / run.importing.seconds / 1e6, "MB/s", detail)
    row("  the dump / its trace", run.dump_bytes / run.trace_bytes, "x")
    print("Watchpoints, MindSpore's engine / check:")
    for what, (theirs, ours) in run.races.items():
        row(f"  {what}", theirs / ours, "x", f"{theirs:.1f} and {ours:.3f} s", at_least=100)


def compare(programs: Path) -> None:
    import equivalence

    with tempfile.TemporaryDirectory() as directory:
        for what, seconds, peak_bytes, report in equivalence.of_smollm2(Path(directory), programs / "steptape"):
            detail = f"{report['verdict']}: {report['gap']:.0e} in float64, {report['error']:.0e} in their own dtypes"
            detail += "".join(f"; {each['scope']}, {each['arguments']}" for each in report["suspects"]["b"][:1])
            row(f"compare, SmolLM2 in {what}", seconds, "s", detail, at_most=60)
            row("  its peak memory", peak_bytes / 1e9, "GB", at_most=4)


def view(programs: Path) -> None:
    import viewer

    with tempfile.TemporaryDirectory() as directory:
        run = viewer.of_long_trace(Path(directory), programs / "steptape")
        step = viewer.of_large_step(Path(directory), programs / "steptape")
    detail = f"sharp after {run.sharp_picture_ms:.0f} ms, the verdict after {run.verdict_ms:.0f}"
    row("100,000 steps of 1,000 tensors: first picture", run.first_picture_ms, "ms", detail, at_most=1000)
    for what, times, target in (("zooms", run.zooms_ms, 200), ("sharpenings", run.sharp_zooms_ms, None)):
        detail = f"median {statistics.median(times):.0f} ms"
        row(f"  the slowest of {len(times)} {what}", max(times), "ms", detail, at_most=target)
    row("a step of 100,000 ops: opening", step.opening_ms, "ms")
    for pixels, frames in step.frames_ms.items():
        detail = f"{sum(frame > 25 for frame in frames)} of {len(frames)} late, the slowest {max(frames):.0f} ms"
        row(f"  frames, scrolling {pixels} pixels in each", 1000 / statistics.mean(frames), "1/s", detail)


# Those that fork come before any that trains in this process.
SECTIONS = {
    f.__name__: f
    for group in (
        (compare, peers, compiled, bugs, reports, growth, rollout),
        (rerun, native, storage, navigate, ranks, dumps, view),
    )
    for f in group
}

ONLY_WHEN_NAMED = {"traincheck": traincheck}  # It takes minutes for each report.

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the directory of the Google Benchmark programs")
    parser.add_argument("--only", nargs="+", choices=SECTIONS | ONLY_WHEN_NAMED, default=SECTIONS)
    arguments = parser.parse_args()
    for name, section in (SECTIONS | ONLY_WHEN_NAMED).items():
        if name in arguments.only:
            section(arguments.programs.resolve())
