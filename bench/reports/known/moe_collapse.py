"""pytorch/torchtitan#1246: as training goes on, the router sends nearly every token to the same expert.

Each token goes to one expert, and nothing balances the load, so whichever expert is ahead gets further ahead. The fix
is a bias that favours idle experts. The right answer is that the other experts get no tokens.
"""

import sys

import torch
from torch import Tensor, nn


class Switch(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.dispatcher = nn.Linear(12, count, bias=False)
        self.specialists = nn.ModuleList([nn.Linear(12, 5) for _ in range(count)])
        self.favour: Tensor = nn.Buffer(torch.zeros(count))
        self.loads: list[list[int]] = []

    def forward(self, tokens: Tensor) -> Tensor:
        affinity = self.dispatcher(tokens)
        winner = (affinity + self.favour).argmax(1)
        load = winner.bincount(minlength=len(self.specialists))
        self.loads.append(load.tolist())
        if "fixed" in sys.argv:
            self.favour += 0.2 * (len(tokens) / len(load) - load) / 20
        order = winner.argsort(stable=True)
        shares = tokens[order].split(self.loads[-1])
        answers = torch.cat([specialist(share) for specialist, share in zip(self.specialists, shares, strict=True)])
        return torch.mul(answers[order.argsort()], affinity.softmax(1).gather(1, winner[:, None]))


torch.manual_seed(29)
switch = Switch(6)
forecaster = nn.Sequential(nn.Linear(7, 12), switch)
adam = torch.optim.Adam(forecaster.parameters(), lr=8e-3)
for readings in torch.randn(170, 120, 7) + 0.3:
    adam.zero_grad()
    (forecaster(readings) - readings[:, :5] / 2 - 3).square().mean().backward()
    adam.step()
print("tokens", switch.loads[::42], "steps with an idle expert:", sum(0 in load for load in switch.loads))
