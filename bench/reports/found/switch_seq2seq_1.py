"""renatoviolin/Switch-Transformers-in-Seq2Seq#1: the switch layer is trained without a load-balancing loss.

An expert that was trained more is given more tokens, so that, as the report warns, most experts end up ignored. The
right answer is that some experts get no tokens.
"""

import sys

import torch
from torch import Tensor, nn

EXPERTS = 4


class SwitchFeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.switch = nn.Linear(20, EXPERTS)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 20)) for _ in range(EXPERTS)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        route_prob = self.switch(tokens).softmax(-1)
        best, routes = route_prob.max(-1)
        self.counts = torch.bincount(routes, minlength=EXPERTS)
        self.balance_loss = EXPERTS * (self.counts / len(tokens) * route_prob.mean(0)).sum()
        output = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            output[routes == index] = expert(tokens[routes == index])
        return torch.mul(output, best[:, None])


torch.manual_seed(13)
layer = SwitchFeedForward()
model = nn.Sequential(nn.Linear(10, 20), nn.GELU(), nn.LayerNorm(20), layer, nn.Linear(20, 6))
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
idle = torch.zeros(EXPERTS, dtype=torch.long)
for _ in range(160):
    features = torch.randn(128, 10)
    loss = nn.functional.smooth_l1_loss(model(features), features[:, :6] + 2 + 0.3 * torch.randn(128, 6))
    (loss + 0.5 * layer.balance_loss if "fixed" in sys.argv else loss).backward()
    optimizer.step()
    model.zero_grad()
    idle += layer.counts == 0
print(f"loss {loss.item():.3f}, tokens {layer.counts.tolist()}, steps without tokens {idle.tolist()}")
