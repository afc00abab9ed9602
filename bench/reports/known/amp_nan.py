"""pytorch/pytorch#86362: under mixed precision a NaN appears in the backward pass, in the middle of an epoch.

The report gives no cause, so this one stands in. Now and then both sides of a pair are the same, their distance is 0,
and the square root's derivative is infinite. The scaler skips each such step. The right answer is that square root.
"""

import sys

import torch
from torch import Tensor, nn


class Siamese(nn.Module):
    def __init__(self, floor: float) -> None:
        super().__init__()
        self.floor = floor
        self.tower = nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 6, bias=False))

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        gap = self.tower(left).float() - self.tower(right).float()
        return torch.sqrt(gap.pow(2).sum(1) + self.floor)


torch.manual_seed(21)
matcher = Siamese(1e-4 if "fixed" in sys.argv else 0.0)
scaler = torch.GradScaler("cpu", init_scale=4096.0)
sgd = torch.optim.SGD(matcher.parameters(), lr=0.05, momentum=0.9)
pairs = torch.randn(70, 2, 24, 10)
for duplicate in (31, 38, 47, 52, 61, 66):
    pairs[duplicate, 1, 5] = pairs[duplicate, 0, 5]
for left, right in pairs:
    with torch.autocast("cpu", dtype=torch.float16):
        error = nn.functional.huber_loss(matcher(left, right), (left - right)[:, :3].norm(dim=1))
    scaler.scale(error).backward()
    scaler.step(sgd)
    scaler.update()
    sgd.zero_grad()
print(f"loss {error.item():.3f}, scale {scaler.get_scale()}")
