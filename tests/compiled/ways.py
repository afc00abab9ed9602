"""Trains one small model in each way that it can be compiled, and prints what recording must leave as it is.

usage: ways.py OUTPUT_FOLDER|plain [WAY...]
"""

import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.codecache import PyCodeCache
from torch.utils.checkpoint import checkpoint

STEPS, BAD_STEP, WIDTH = 4, 3, 16


class Gate(nn.Module):
    def __init__(self, *, breaks=False):
        super().__init__()
        self.register_buffer("floor", torch.ones(()))
        self.breaks = breaks

    def forward(self, x):
        size = x.abs() + self.floor
        if self.breaks:
            torch._dynamo.graph_break()
        return x * size.log()  # guilty


class Block(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH)
        self.gate, self.down = Gate(**options), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.gate(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, *, checkpoints=False, **options):
        super().__init__()
        self.blocks = nn.ModuleList(Block(**options) for _ in range(3))
        self.head = nn.Linear(WIDTH, 4)
        self.checkpoints = checkpoints

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.checkpoints else block(x)
        return self.head(x)


def loss_of(model, x):
    return model(x).square().mean()


def set_up(way):
    """Returns the model, its optimizer, and functions for the loss and the update."""
    torch.manual_seed(0)
    model = Net(checkpoints="checkpoint" in way, breaks=way == "graph-break")
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    run, loss, update = model, loss_of, optimizer.step
    if way == "in-place":
        model.compile()
    elif way in ("blocks", "checkpointed-blocks"):
        for block in model.blocks:
            block.compile()
    elif way == "with-loss":
        loss = torch.compile(loss_of)
    elif way != "uncompiled":
        if way == "optimizer":
            update = torch.compile(optimizer.step)
        if way == "hooked":
            model.blocks[0].register_forward_hook(lambda *_: None)
        backend = next((name for name in ("aot_eager", "eager") if way.endswith(name)), "inductor")
        mode = way if way == "reduce-overhead" else None
        run = torch.compile(model, backend=backend, mode=mode, dynamic=way == "dynamic" or None)
    return model, optimizer, lambda x: loss(run, x), update


def train(way, folder):
    model, optimizer, loss, update = set_up(way)
    recording, bits = contextlib.nullcontext(), hashlib.sha256()
    if folder:
        import steptape.torch

        recording = steptape.torch.record(Path(folder, way), model, optimizer, rerunnable=True, strict=True)
    with recording:
        for step in range(STEPS):
            model.blocks[1].gate.floor.fill_(-1.0 if step == BAD_STEP else 1.0)
            optimizer.zero_grad()
            loss(torch.randn(2, 5 + step * (way in ("dynamic", "recompile")), WIDTH)).backward()
            update()
            for parameter in model.parameters():
                bits.update(parameter.detach().numpy().tobytes())
    return bits.hexdigest()


def triton_if_asked(way):
    if not way.startswith("triton"):
        return contextlib.nullcontext()
    from support.triton_interpreter import interpreted_triton

    return interpreted_triton()


def facts_of(way, folder):
    torch.compiler.reset()
    counters.clear()
    loaded = len(PyCodeCache.modules)
    with triton_if_asked(way):
        bits = train(way, folder)
    cache = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
    return {
        "bits": bits,
        "code": sorted(module.key for module in PyCodeCache.modules[loaded:] if hasattr(module, "call")),
        "keys": sorted(key.name for kind in ("fxgraph/*/*", "aotautograd/*") for key in cache.glob(kind)),
        "graphs": counters["stats"]["unique_graphs"],
        "frames": counters["frames"]["total"],
        "misses": [counters["inductor"]["fxgraph_cache_miss"], counters["aot_autograd"]["autograd_cache_miss"]],
    }


if __name__ == "__main__":
    output = None if sys.argv[1] == "plain" else sys.argv[1]
    print(json.dumps({way: facts_of(way, output) for way in sys.argv[2:]}))
