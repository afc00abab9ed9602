"""kan-bayashi/ParallelWaveGAN#177: distributed training never calls `set_epoch` on its sampler.

A DistributedSampler seeds its shuffle with the epoch that it was told, so every epoch has the same batches in the same
order, although shuffling was asked for. The right answer is that the batches repeat.
"""

import os
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class Trainer:
    def __init__(self) -> None:
        mels = torch.randn(192, 6, 10)
        clips = TensorDataset(mels, mels[:, :2].mean(1, keepdim=True).sin().repeat_interleave(4, -1))
        self.sampler: DistributedSampler[tuple[Tensor, ...]] = DistributedSampler(clips, shuffle=True)
        self.loader = DataLoader(clips, batch_size=8, sampler=self.sampler)
        self.vocoder = nn.parallel.DistributedDataParallel(
            nn.Sequential(nn.ConvTranspose1d(6, 12, 4, stride=4), nn.ELU(), nn.Conv1d(12, 1, 3, padding=1))
        )
        self.optimizer = torch.optim.RAdam(self.vocoder.parameters(), lr=1e-2)

    def train_epoch(self, epoch: int) -> float:
        """Returns a checksum of the epoch's last batch."""
        if "fixed" in sys.argv:
            self.sampler.set_epoch(epoch)
        for mel, wave in self.loader:
            self.optimizer.zero_grad()
            nn.functional.l1_loss(self.vocoder(mel), wave).backward()
            self.optimizer.step()
        return round(float(mel.sum()), 2)


def main(rank: int, store: str) -> None:
    torch.manual_seed(8)
    dist.init_process_group("gloo", store, world_size=2, rank=rank)
    trainer = Trainer()
    print(f"rank {rank}: the last batch of each epoch", [trainer.train_epoch(epoch) for epoch in range(5)])
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as meeting:
        os.environ.update(GLOO_SOCKET_IFNAME="lo")
        spawn(main, (f"file://{meeting}/store",), 2)
