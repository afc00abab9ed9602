"""pytorch/pytorch#20275: the host's memory grows with every step, until there is none left.

A hand-written norm updates its running statistics with autograd on, so they chain the graphs of all steps. The right
answer is that memory grows, through the buffers of `whiten`.
"""

import resource
import sys

import torch
from torch import Tensor, nn


class TrackedNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.running_power: Tensor = nn.Buffer(torch.ones(channels))

    def forward(self, maps: Tensor) -> Tensor:
        observed = maps.detach() if "fixed" in sys.argv else maps
        self.running_power = torch.lerp(self.running_power, observed.square().mean((0, 2, 3)), 0.05)
        return nn.functional.group_norm(maps, 4)


torch.manual_seed(26)
segmenter = nn.Sequential()
segmenter.add_module("lift", nn.Conv2d(2, 16, 1))
segmenter.add_module("whiten", TrackedNorm(16))
segmenter.add_module("mask", nn.Conv2d(16, 1, 1))
rmsprop = torch.optim.RMSprop(segmenter.parameters(), lr=2e-3)
mebibytes: list[int] = []
while len(mebibytes) < 140:
    scans = torch.randn(10, 2, 48, 48)
    rmsprop.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(segmenter(scans), scans[:, :1].sigmoid()).backward()
    rmsprop.step()
    mebibytes.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
print("peak MiB", mebibytes[9::26])
