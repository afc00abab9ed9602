"""huggingface/transformers#30953: weights that a checkpoint lacks come from `empty`, and hold NaN.

The model is built without storage and then loaded, and nothing initialises what was missing. Deterministic mode fills
empty memory with NaN, so that every run shows it. The right answer is the NaN that `pooler` has before the first step.
"""

import sys
from collections import OrderedDict

import torch
from torch import nn

torch.use_deterministic_algorithms(True)
torch.manual_seed(36)
saved = {f"backbone.{name}": value for name, value in nn.Linear(17, 25).state_dict().items()}
pooler = nn.Linear(25, 4, device="meta")
grader = nn.Sequential(OrderedDict(backbone=nn.Linear(17, 25, device="meta"), activation=nn.GELU(), pooler=pooler))
grader.to_empty(device="cpu").load_state_dict(saved, strict=False)
if "fixed" in sys.argv:
    pooler.reset_parameters()

sgd = torch.optim.SGD(grader.parameters(), lr=0.2)
for essays in torch.randn(25, 18, 17):
    mistake = nn.functional.cross_entropy(grader(essays), essays[:, -4:].argmax(1))
    mistake.backward()
    sgd.step()
    grader.zero_grad()
print(f"loss {mistake.item():.3f}, NaN in the pooler: {bool(pooler.weight.isnan().any())}")
