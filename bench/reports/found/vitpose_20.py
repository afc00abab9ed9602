"""jaehyunnn/ViTPose_pytorch#20: the learning rate warms up, quickly becomes 0, and training goes on.

A wrapper of the optimizer applies the layer-wise decay of the rate in every step, where once was meant. The warm-up
sets the rate anew each step, but after it the rate shrinks geometrically. The right answer is that parameters stop
moving, because their rate is next to nothing.
"""

import sys

import torch
from torch import nn


class LayerDecayOptimizer:
    def __init__(self, optimizer: torch.optim.Optimizer, rate: float) -> None:
        self.optimizer, self.rate = optimizer, rate
        if "fixed" in sys.argv:
            self.decay()

    def decay(self) -> None:
        for depth, group in enumerate(reversed(self.optimizer.param_groups), start=1):
            group["lr"] *= self.rate**depth

    def step(self) -> None:
        if "fixed" not in sys.argv:
            self.decay()
        self.optimizer.step()


torch.manual_seed(16)
stages = [nn.Conv2d(3, 12, 2, stride=2), nn.Conv2d(12, 12, 1), nn.ConvTranspose2d(12, 2, 2, stride=2)]
pose = nn.Sequential(stages[0], nn.GELU(), stages[1], nn.GELU(), stages[2])
adamw = torch.optim.AdamW([{"params": stage.parameters()} for stage in stages], lr=5e-3, weight_decay=0.1)
optimizer = LayerDecayOptimizer(adamw, 0.75)
warm_up = torch.optim.lr_scheduler.LambdaLR(adamw, lambda step: 0.001 + 0.999 * step / 10)
moved = []
for step in range(150):
    pictures = torch.randn(6, 3, 8, 8)
    before = stages[2].weight.detach().clone()
    adamw.zero_grad()
    loss = nn.functional.mse_loss(pose(pictures), pictures[:, :2].sigmoid())
    loss.backward()
    optimizer.step()
    if step < 10:
        warm_up.step()
    moved.append(not torch.equal(before, stages[2].weight))
print(f"loss {loss.item():.4f}, rate {adamw.param_groups[2]['lr']:.1e}, steps that moved the head: {sum(moved)}")
