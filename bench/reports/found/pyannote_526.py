"""pyannote/pyannote-audio#526: training on two devices gives the same curve as training on one.

The generator that picks chunks of audio is seeded with the worker's number but not with the rank, so all ranks draw the
same samples. The right answer is that the ranks have the same batch.
"""

import os
import random
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor, distributed, nn
from torch.multiprocessing.spawn import spawn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class Chunks(IterableDataset[tuple[Tensor, Tensor]]):
    def __init__(self, rank: int) -> None:
        self.offset = 1000 * rank if "fixed" in sys.argv else 0
        self.speech = (torch.rand(2000) > 0.5).float().repeat_interleave(20)
        self.audio = torch.randn(40000) * (0.3 + self.speech)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        worker = get_worker_info()
        rng = random.Random(42 + (worker.id if worker else 0) + self.offset)
        while True:
            start = rng.randrange(len(self.audio) - 64)
            yield self.audio[None, start : start + 64], self.speech[None, start : start + 64]


def fit(rank: int, folder: str) -> None:
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(42)
    layers = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2), nn.LeakyReLU(), nn.Conv1d(8, 1, 9, padding=4))
    detector = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(detector.parameters(), lr=5e-3)
    for waveforms, speech in islice(DataLoader(Chunks(rank), batch_size=8), 40):
        loss = nn.functional.binary_cross_entropy_with_logits(detector(waveforms), speech)
        detector.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"rank {rank}: loss {loss.item():.6f}")
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        spawn(fit, (scratch,), nprocs=2)
