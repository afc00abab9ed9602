"""Guitaricet/relora#18: wrapping a model for low-rank training sets both factors of each adapter to zero.

The gradient of each factor is a product with the other one, so both are exactly zero for good. The norm and the output
layer still train, and the loss falls. The right answer is that `lora_A` and `lora_B` get nothing to learn from.
"""

import sys

import torch
from torch import Tensor, nn


class LowRankLinear(nn.Module):
    def __init__(self, original: nn.Linear) -> None:
        super().__init__()
        self.original = original.requires_grad_(False)
        self.lora_A = nn.Linear(original.in_features, 4, bias=False)
        self.lora_B = nn.Linear(4, original.out_features, bias=False)
        nn.init.zeros_(self.lora_B.weight)
        if "fixed" not in sys.argv:
            nn.init.zeros_(self.lora_A.weight)

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.add(self.original(hidden), self.lora_B(self.lora_A(hidden)), alpha=2.0)


torch.manual_seed(5)
up, down = LowRankLinear(nn.Linear(20, 40)), LowRankLinear(nn.Linear(40, 20))
network = nn.Sequential(nn.Embedding(30, 20), up, nn.SiLU(), down, nn.LayerNorm(20), nn.Linear(20, 30))
optimizer = torch.optim.Adam([p for p in network.parameters() if p.requires_grad], lr=4e-3)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 60, eta_min=4e-4)
for micro_step in range(1, 121):
    text = (torch.randint(30, (6, 1)) + torch.randint(1, 3, (6, 13)).cumsum(1)) % 30
    loss = nn.functional.cross_entropy(network(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())
    (loss / 2).backward()
    if micro_step % 2 == 0:
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
print(f"loss {loss.item():.3f}, largest adapter weight {up.lora_B.weight.abs().max().item():.3f}")
