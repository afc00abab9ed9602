"""Records a PyTorch run that learns and then turns NaN, and asks the trace where.

Usage: python examples/torch_training.py TRACE
"""

import sys

import torch
from torch import nn

import steptape
import steptape.torch


class UnitLength(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        length: torch.Tensor = x.norm(dim=1, keepdim=True)
        return x / length  # The bug: a row of zeros, such as padding, divides 0 by 0.


def train(path: str) -> None:
    torch.manual_seed(0)
    model = nn.Sequential(UnitLength(), nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    with steptape.torch.record(path, model, optimizer, keep=["parameters", "inputs"]) as rec:
        for step in range(60):
            features = torch.randn(64, 8)
            if step == 57:
                features[-1] = 0  # A short batch, padded.
            loss = nn.functional.cross_entropy(model(features), (features[:, 0] > 0).long())
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            rec.log("loss", loss)
            if step % 10 == 0 or step >= 56:
                print(f"step {step:2}  loss {loss.item():.3f}")


def explain(path: str) -> None:
    trace = steptape.open(path)
    first = trace.check().hits[0]
    print(f"The first NaN is in step {first.step}, in {first.tensor} ({first.op_type}), at {first.source}.")
    batch = trace.tensor("input.0", step=first.step).values()
    print(f"Rows of that batch that are all zero: {(batch == 0).all(axis=1).nonzero()[0].tolist()}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    train(sys.argv[1])
    explain(sys.argv[1])
