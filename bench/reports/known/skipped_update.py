"""NVIDIA/TransformerEngine#3207: a fused optimizer skips the update of a group that ends with an empty tensor.

It collects chunks of tensors, and launches its kernel at the last chunk of the last tensor. An empty tensor has no
chunks, so the launch never comes. The right answer is that the optimizer does not write the parameters of `readout`.
"""

import sys
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn


class ChunkedSGD(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            tensors = [p for p in group["params"] if p.numel() or "fixed" not in sys.argv]
            weights: list[Tensor] = []
            gradients: list[Tensor] = []
            for tensor in tensors:
                for start in range(0, tensor.numel(), 256):
                    weights.append(tensor.view(-1)[start : start + 256])
                    gradients.append(tensor.grad.view(-1)[start : start + 256])
                    if tensor is tensors[-1] and start + 256 >= tensor.numel():
                        torch._foreach_add_(weights, gradients, alpha=-group["lr"])


torch.manual_seed(34)
features, readout = nn.Linear(13, 26), nn.Linear(26, 2)
probe = nn.Sequential(OrderedDict(features=features, bend=nn.Softsign(), readout=readout))
empty_shard = nn.Parameter(torch.zeros(0))
groups = [{"params": list(features.parameters())}, {"params": [*readout.parameters(), empty_shard]}]
fused = ChunkedSGD(groups, {"lr": 0.1})
initial = readout.weight.tolist()
for sample in torch.randn(40, 30, 13):
    fused.zero_grad()
    (probe(sample) - sample[:, 4:6]).square().mean().backward()
    fused.step()
print("the readout moved:", readout.weight.tolist() != initial)
