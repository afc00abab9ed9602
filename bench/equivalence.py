"""The time and memory that `steptape compare` takes for SmolLM2-135M at 480 tokens."""

import inspect
import json
import multiprocessing
import os
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import steptape.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, GUILTY_LAYER = 480, 17


class Cost(NamedTuple):
    what: str
    seconds: float
    peak_bytes: int
    report: dict[str, Any]


def of_smollm2(directory: Path, command: Path) -> Iterator[Cost]:
    """A has eager attention in float32, and B has sdpa. The bug is one epsilon of 1e-6 instead of 1e-5."""
    _record_apart(directory / "a", "eager", torch.float32, False)
    for dtype in (torch.float32, torch.bfloat16):
        for has_bug in (False, True):
            what = f"{str(dtype).removeprefix('torch.')}, {'with a bug' if has_bug else 'healthy'}"
            _record_apart(directory / what, "sdpa", dtype, has_bug)
            yield _compare(what, [command, "compare", directory / "a", directory / what, "--json"])


def _record_apart(*arguments: Any) -> None:
    """A command's peak begins with that of the process that starts it, so this one must stay small."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_record, *arguments).result()


def _record(path: Path, attention: str, dtype: torch.dtype, has_bug: bool) -> None:
    text = inspect.getdoc(torch.nn.MultiheadAttention.forward)
    ids = torch.tensor([transformers.AutoTokenizer.from_pretrained(MODEL)(text).input_ids[:TOKENS]])
    assert ids.shape == (1, TOKENS)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation=attention)
    if has_bug:
        model.model.layers[GUILTY_LAYER].post_attention_layernorm.variance_epsilon = 1e-6
    with torch.no_grad(), steptape.torch.record(path, model, rerunnable=True, strict=True):
        model(ids)


def _compare(what: str, command: list[str | Path]) -> Cost:
    """The peak is that of the largest process, which is the worker."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.PIPE)
    assert process.stdout
    printed, (_, _, usage) = process.stdout.read(), os.wait4(process.pid, 0)
    return Cost(what, time.perf_counter() - start, usage.ru_maxrss * 1024, json.loads(printed))
