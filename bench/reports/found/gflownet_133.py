"""alexhernandezgarcia/gflownet#133: memory grows with every iteration of training.

The loop keeps running averages of the losses of terminal and other states, and computes them from tensors that were not
detached. Each average holds the graphs of all iterations so far. The right answer is that memory grows.
"""

import resource
import sys

import torch
from torch import Tensor, nn

torch.manual_seed(14)
flows = nn.Sequential(nn.Linear(4, 128), nn.LeakyReLU(), nn.Linear(128, 128), nn.LeakyReLU(), nn.Linear(128, 5))
optimizer = torch.optim.Adam(flows.parameters(), lr=1e-3)


def flow_matching(steps: int) -> tuple[Tensor, Tensor]:
    """The losses of the terminal states and of the others, along a batch of random walks."""
    state, errors = torch.rand(64, 4), []
    edges = flows(state)
    for _ in range(steps):
        move = torch.randint(4, (64,))
        inflow = edges.gather(1, move[:, None]).squeeze(1)
        state = state + nn.functional.one_hot(move, 4) / steps
        edges = flows(state)
        errors.append((inflow - edges.logsumexp(1)).square().mean())
    return (edges[:, 4] - state[:, 0].sin()).square().mean(), torch.stack(errors).mean()


averages: list[Tensor | float] = [0.0, 0.0]
peaks = []
for _ in range(200):
    parts = flow_matching(24)
    (parts[0] + parts[1]).backward()
    optimizer.step()
    optimizer.zero_grad()
    for index, part in enumerate(parts):
        averages[index] = 0.9 * averages[index] + 0.1 * (part.item() if "fixed" in sys.argv else part)
    peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
print("running losses", averages, "peak MiB", peaks[10::40])
