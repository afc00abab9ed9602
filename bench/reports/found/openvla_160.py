"""moojink/openvla-oft#160: the action head's gradients are not synchronised between devices.

The backbone and the head each have a DDP wrapper, but the loop calls a method of the head's `module`. The backbone's
gradients are reduced and the head's are not. The right answer is that the replicas of the head drift apart.
"""

import os
import sys
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from torch.distributed import barrier, destroy_process_group, init_process_group
from torch.multiprocessing.spawn import spawn
from torch.nn.parallel import DistributedDataParallel


class ActionHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.regressor = nn.Sequential(nn.LayerNorm(28), nn.Linear(28, 7))

    def predict_action(self, hidden: Tensor) -> Tensor:
        action: Tensor = self.regressor(hidden)
        return action

    def forward(self, hidden: Tensor) -> Tensor:
        return self.predict_action(hidden)


def finetune(rank: int, address: str) -> None:
    init_process_group("gloo", address, rank=rank, world_size=2)
    torch.manual_seed(70 + rank)
    vla = DistributedDataParallel(nn.Sequential(nn.Linear(14, 28), nn.SiLU(), nn.Linear(28, 28)))
    action_head = DistributedDataParallel(ActionHead())
    optimizer = torch.optim.AdamW([*vla.parameters(), *action_head.parameters()], lr=2e-3)
    predict = action_head if "fixed" in sys.argv else action_head.module.predict_action
    for observations in torch.randn(30, 12, 14):
        nn.L1Loss()(predict(vla(observations)), observations[:, ::2].tanh()).backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"rank {rank}: sums", [sum(p.sum().item() for p in part.parameters()) for part in (vla, action_head)])
    barrier()
    destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with TemporaryDirectory() as place:
        spawn(finetune, args=[f"file://{place}/ranks"], nprocs=2)
