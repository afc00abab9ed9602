"""allenai/OLMo-core#828: activation checkpointing makes the loss clearly worse.

The checkpoint wrapper is told not to preserve the generator's state, so the recomputation draws other masks than the
forward pass did. The right answer is that the recomputed dropout differs.
"""

import sys
from collections import OrderedDict

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


def stage(inputs: int) -> nn.Module:
    parts = OrderedDict(project=nn.Linear(inputs, 40), squash=nn.Tanh(), thin=nn.Dropout(0.25), back=nn.Linear(40, 18))
    return checkpoint_wrapper(nn.Sequential(parts), preserve_rng_state="fixed" in sys.argv)


torch.manual_seed(23)
points = torch.randn(60, 40, 9)
classifier = nn.Sequential(stage(9), stage(18), stage(18), nn.Linear(18, 5))
nadam = torch.optim.NAdam(classifier.parameters(), lr=6e-3)
total = 0.0
for batch in points:
    nadam.zero_grad()
    surprise = nn.functional.cross_entropy(classifier(batch), batch[:, 2:7].argmin(1))
    surprise.backward()
    nadam.step()
    total += surprise.item()
print(f"mean loss {total / len(points):.3f}")
