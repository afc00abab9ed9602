"""jiawei-ren/BalancedMSE#19: with a batch of one sample, the balanced loss is a constant 0.

The loss classifies each prediction among the targets of its batch. With one target there is one class, whose
probability is always 1. The right answer is that the loss is exactly zero.
"""

import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class BatchMonteCarloLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.noise_sigma = nn.Parameter(torch.tensor(1.0))

    def forward(self, predicted: Tensor, target: Tensor) -> Tensor:
        variance = self.noise_sigma.square()
        logits = -(predicted - target.T).square() / (2 * variance)
        return nn.functional.cross_entropy(logits, torch.arange(len(target))) * 2 * variance.detach()


torch.manual_seed(12)
batch_size = 16 if "fixed" in sys.argv else 1
faces = torch.randn(60 * batch_size, 10)
ages = 3 * faces[:, :1] + faces[:, 1:2].abs() + 0.5 * torch.randn(len(faces), 1)
regressor, criterion = nn.Sequential(nn.Linear(10, 24), nn.ReLU(), nn.Linear(24, 1)), BatchMonteCarloLoss()
optimizer = torch.optim.Adam(regressor.parameters(), lr=2e-2)
optimizer.add_param_group({"params": criterion.parameters(), "lr": 1e-2})

losses, errors = [], []
for face, age in DataLoader(TensorDataset(faces, ages), batch_size, shuffle=True):
    guess = regressor(face)
    loss = criterion(guess, age)
    errors.append((guess - age).abs().mean().item())
    losses.append(loss.item())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"recent error {sum(errors[-10:]) / 10:.3f}, losses that were zero: {losses.count(0)} of {len(losses)}")
