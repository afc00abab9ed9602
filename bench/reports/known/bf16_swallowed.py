"""vllm-project/speculators#765: the gains of the norms are still exactly 1 after training.

The weights themselves are bfloat16, whose numbers near 1 are much further apart than a step of Adam. The right answer
is that the gains do not move, because their updates are rounded away.
"""

import sys

import torch
from torch import Tensor, nn


class DraftLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.pre_norm = nn.RMSNorm(width)
        self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        return torch.add(hidden, self.narrow(nn.functional.silu(self.widen(self.pre_norm(hidden)))))


torch.manual_seed(22)
storage = torch.float32 if "fixed" in sys.argv else torch.bfloat16
draft = nn.Sequential(DraftLayer(48), DraftLayer(48)).to(storage)
adam = torch.optim.Adam(draft.parameters(), lr=8e-4)
for states in torch.randn(55, 20, 48):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        guess = draft(states.to(storage))
    nn.functional.smooth_l1_loss(guess.float(), states + states.roll(1, 1) / 2).backward()
    adam.step()
    draft.zero_grad()
print("gains that are still 1:", sum(int((p == 1).sum()) for name, p in draft.named_parameters() if "norm" in name))
