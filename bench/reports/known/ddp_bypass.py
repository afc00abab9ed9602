"""jingyaogong/minimind#854: training in several processes silently becomes several trainings.

The loop computes the loss through the unwrapped model, so DDP never runs and never arms the reduction. The right
answer is that the replicas drift apart.
"""

import os
import sys
import tempfile

import torch
from torch.multiprocessing.spawn import spawn


class Autoencoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.squeeze, self.restore = torch.nn.Linear(22, 9), torch.nn.Linear(9, 22)

    def forward(self, signal: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.restore(self.squeeze(signal).tanh()), signal)


def replica(number: int, rendezvous: str) -> None:
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}/file", world_size=2, rank=number)
    torch.manual_seed(240 + number)
    wrapped = torch.nn.parallel.DistributedDataParallel(Autoencoder())
    loss_of = wrapped if "fixed" in sys.argv else wrapped.module
    sgd = torch.optim.SGD(wrapped.parameters(), lr=0.1, momentum=0.8)
    for signal in torch.randn(25, 10, 22).cumsum(2) / 3:
        sgd.zero_grad()
        loss_of(signal).backward()
        sgd.step()
    print(f"rank {number}: norm {wrapped.module.squeeze.weight.norm().item():.6f}")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as directory:
        spawn(replica, (directory,), 2)
