"""locuslab/open-unlearning#178: with checkpointing on, the adapters never train.

Everything before the adapters is frozen, so reentrant checkpointing sees no input that needs a gradient and cuts the
graph. The last layers still train. The right answer is that the checkpointed adapters get no gradient.
"""

import sys

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint_sequential


class Adapted(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.pretrained = nn.Conv1d(12, 12, 3, padding=1).requires_grad_(False)
        self.adapter_in = nn.Parameter(torch.randn(3, 12) / 4)
        self.adapter_out = nn.Parameter(torch.zeros(12, 3))

    def forward(self, frames: Tensor) -> Tensor:
        return torch.tanh(self.pretrained(frames) + self.adapter_out @ (self.adapter_in @ frames))


class KeywordSpotter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frontend = nn.Conv1d(4, 12, 1).requires_grad_(False)
        self.trunk = nn.Sequential(Adapted(), Adapted(), Adapted(), nn.Conv1d(12, 3, 1))

    def forward(self, sound: Tensor) -> Tensor:
        frames = self.frontend(sound).requires_grad_("fixed" in sys.argv)
        return torch.log_softmax(checkpoint_sequential(self.trunk, 4, frames, use_reentrant=True), 1)


torch.manual_seed(28)
spotter = KeywordSpotter()
trained = {name: p for name, p in spotter.named_parameters() if p.requires_grad}
adam = torch.optim.Adam(trained.values(), lr=8e-3)
for sound in torch.randn(45, 6, 4, 20):
    adam.zero_grad()
    nn.functional.nll_loss(spotter(sound), sound[:, :3].argmax(1)).backward()
    adam.step()
print("without a gradient:", [name for name, p in trained.items() if p.grad is None])
