"""huggingface/datasets#3423: a streamed data set is repeated once for each worker of the DataLoader.

Every worker has a copy of the iterable data set and reads all of its files, so each batch arrives several times in a
row. The right answer is that the batch repeats.
"""

import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info


class ClickStream(IterableDataset[tuple[Tensor, Tensor]]):
    def __init__(self, sharded: bool) -> None:
        self.sharded = sharded

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        files, worker = range(6), get_worker_info()
        if self.sharded and worker is not None:
            files = files[worker.id :: worker.num_workers]
        for file in files:
            for actions in torch.randint(200, (128, 7), generator=torch.Generator().manual_seed(file)):
                yield actions, (actions < 100).float().mean().round()


if __name__ == "__main__":
    torch.manual_seed(3)
    ranker = nn.Sequential(nn.EmbeddingBag(200, 12), nn.Linear(12, 16), nn.Tanh(), nn.Linear(16, 1))
    criterion, optimizer = nn.BCEWithLogitsLoss(), torch.optim.Adagrad(ranker.parameters(), lr=0.05)
    seen = []
    for actions, clicked in DataLoader(ClickStream("fixed" in sys.argv), batch_size=16, num_workers=2):
        seen.append(actions.numpy().tobytes())
        ranker.zero_grad()
        criterion(ranker(actions).squeeze(1), clicked).backward()
        optimizer.step()
    print(f"{len(set(seen))} different batches of {len(seen)}")
