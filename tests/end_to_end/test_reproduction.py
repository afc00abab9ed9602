"""Every step of whole models is rerun in a folder that holds only its extracted file."""

import contextlib
import os
import shutil

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM

import steptape
import steptape.torch
import workloads
from support.commands import steptape_json

pytestmark = pytest.mark.slow


def gpt():
    model, text = workloads.GPT(), torch.randint(256, (4, 129))
    return model, model.blocks, lambda: nn.functional.cross_entropy(model(text[:, :-1]).mT, text[:, 1:])


def cnn():
    blocks = [
        nn.Sequential(nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True), nn.MaxPool2d(2))
        for channels in (3, 16)
    ]
    model = nn.Sequential(*blocks, nn.Dropout2d(0.2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    images = lambda: torch.randn(8, 3, 32, 32, requires_grad=True).to(memory_format=torch.channels_last)  # noqa: E731
    return model, blocks, lambda: nn.functional.cross_entropy(model(images()), torch.randint(10, (8,)))


def distilgpt2():
    model, text = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train(), torch.randint(50257, (1, 16))
    return model, model.transformer.h, lambda: model(input_ids=text, labels=text, use_cache=False).loss


VARIANTS = {
    "plain": {"optimizer": {"foreach": False}},
    "foreach, autocast": {"optimizer": {"foreach": True}, "autocast": True},
    "fused, checkpointing": {"optimizer": {"fused": True}, "reentrant": False},
    "reentrant checkpointing, autocast": {"optimizer": {}, "reentrant": True, "autocast": True},
}
# Reentrant checkpointing takes no keyword arguments, and distilgpt2's blocks get some.
CASES = [(make, variant) for make in (gpt, cnn, distilgpt2) for variant in VARIANTS][:-1]
if not os.environ.get("STEPTAPE_THOROUGH"):  # ./run torture has distilgpt2's other two.
    del CASES[-3:-1]


def with_checkpoint(block, *, reentrant):
    forward = block.forward
    block.forward = lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=reentrant, **kwargs)


@pytest.mark.parametrize(("make", "variant"), CASES)
def test_every_step_reruns_from_one_file(make, variant, path, tmp_path):
    torch.manual_seed(0)
    (model, blocks, loss_of_batch), wanted = make(), VARIANTS[variant]
    for block in blocks if "reentrant" in wanted else ():
        with_checkpoint(block, reentrant=wanted["reentrant"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, **wanted["optimizer"])
    steps = range(2 if make is distilgpt2 else 3)
    with steptape.torch.record(path, model, optimizer, rerunnable=True, strict=True, max_stall=float("inf")):
        for _ in steps:
            with torch.autocast("cpu", torch.bfloat16) if "autocast" in wanted else contextlib.nullcontext():
                loss = loss_of_batch()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    trace = steptape.open(path)
    assert ("reentrant" in wanted) == any(op.phase == "recompute" for op in trace.step(1).ops)
    tensors = [t for step in steps for t in trace.tensors(step) if t.name not in ("lr", "grad_norm")]
    made = sum(1 for t in tensors if t.kind != "input" and t.summary.count)

    (folder := tmp_path / "sent").mkdir()
    trace.extract(steps[1:], folder / "later.tape")
    trace.extract(0, tmp_path / "first.tape")
    shutil.rmtree(path)
    later = steptape_json("rerun", "later.tape", "--steps", "all", cwd=folder)
    (folder / "later.tape").unlink()
    first = steptape_json("rerun", (tmp_path / "first.tape").rename(folder / "first.tape").name, cwd=folder)
    shutil.rmtree(folder)
    for report in (first, later):
        assert (report["mismatched"], report["unverified"], report["unsupported"]) == (0, 0, 0)
    assert first["verified"] + later["verified"] >= made
