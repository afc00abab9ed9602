"""Trains the model of ways.py compiled on two gloo ranks. torchrun starts it, with a folder for the traces."""

import contextlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from compiled.ways import BAD_STEP, STEPS, WIDTH, Net, loss_of
from support.models import record

BAD_RANK = 1
WAYS = ("ddp-inside", "ddp-outside", "fsdp2")


def wrapped(way, model):
    if way == "ddp-inside":  # Dynamo splits the graph at the buckets, which are made small for that.
        return torch.compile(DistributedDataParallel(model, bucket_cap_mb=0.002, broadcast_buffers=False))
    if way == "ddp-outside":
        return DistributedDataParallel(torch.compile(model), broadcast_buffers=False)
    for block in model.blocks:
        block.compile()
        fully_shard(block)
    return fully_shard(model)


def train(way, path):
    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)
    model = Net()
    run = wrapped(way, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    torch.manual_seed(dist.get_rank())
    with record(path, run, optimizer, rerunnable=True, keep=()) if path else contextlib.nullcontext():
        for step in range(STEPS):
            if step == BAD_STEP:
                whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
                weights = [weight.flatten().tolist() for weight in whole]
            model.blocks[1].gate.floor.fill_(-1.0 if (step, dist.get_rank()) == (BAD_STEP, BAD_RANK) else 1.0)
            optimizer.zero_grad()
            loss_of(run, torch.randn(2, 5, WIDTH)).backward()
            optimizer.step()
    return {"weights": weights, "graphs": counters["stats"]["unique_graphs"]}


if __name__ == "__main__":
    dist._DEFAULT_FIRST_BUCKET_BYTES = 2048
    dist.init_process_group("gloo")
    folder = Path(sys.argv[1])
    facts = {way: [train(way, path) for path in (folder / way, None)] for way in WAYS}
    if dist.get_rank() == 0:
        (folder / "facts.json").write_text(json.dumps(facts))
    dist.barrier()
    dist.destroy_process_group()
