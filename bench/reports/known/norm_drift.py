"""NVIDIA/TransformerEngine#441: under tensor parallelism, the copies of a norm's weights differ after one update.

Here each rank normalises its own part of the sequence, and nothing sums the norm's gradients over the ranks. The linear
layers are sharded and rightly differ. The right answer is that the replicas of `layer_norm` drift apart.
"""

import os
import sys
import tempfile
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.multiprocessing.spawn import spawn


def shard(rank: int, path: str) -> None:
    dist.init_process_group("gloo", init_method=f"file://{path}/group", world_size=2, rank=rank)
    torch.manual_seed(33)
    norm = nn.LayerNorm(16)
    mlp = nn.Sequential(OrderedDict(layer_norm=norm, fc1=nn.Linear(16, 32), act=nn.GELU(), fc2=nn.Linear(32, 16)))
    plan = {"fc1": ColwiseParallel(input_layouts=Shard(0)), "fc2": RowwiseParallel(output_layouts=Shard(0))}
    parallelize_module(mlp, init_device_mesh("cpu", (2,)), plan)
    adam = torch.optim.Adam(mlp.parameters(), lr=3e-3)
    for sequence in torch.randn(20, 24, 16):
        mine = sequence.chunk(2)[rank]
        nn.functional.mse_loss(mlp(mine), mine.flip(1)).backward()
        if "fixed" in sys.argv:
            for parameter in norm.parameters():
                assert parameter.grad is not None
                dist.all_reduce(parameter.grad)
        adam.step()
        adam.zero_grad()
    print(f"rank {rank}: sum of gains {norm.weight.sum().item():.6f}")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as shared:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        spawn(shard, nprocs=2, args=(shared,))
