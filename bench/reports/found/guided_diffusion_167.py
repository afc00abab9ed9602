"""openai/guided-diffusion#167: dropout together with gradient checkpointing makes the loss diverge.

The repository has a checkpoint function of its own, which runs a block again in the backward pass without restoring the
generator. The right answer is that the recomputed dropout differs from that of the forward pass.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

mismatches: list[bool] = []


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: nn.Module, features: Tensor, *parameters: Tensor) -> Any:
        ctx.block, ctx.features, ctx.rng = block, features, torch.get_rng_state()
        output = block(features)
        ctx.checksum = output.sum().item()
        return output

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        features = ctx.features.detach().requires_grad_()
        with torch.enable_grad(), torch.random.fork_rng(enabled="fixed" in sys.argv):
            if "fixed" in sys.argv:
                torch.set_rng_state(ctx.rng)
            output = ctx.block(features)
        mismatches.append(output.detach().sum().item() != ctx.checksum)
        return None, *torch.autograd.grad(output, [features, *ctx.block.parameters()], incoming)


class ResBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.out_layers = nn.Sequential(nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout(0.2), nn.Conv2d(8, 8, 3, padding=1))

    def forward(self, features: Tensor) -> Tensor:
        return torch.add(features, Recompute.apply(self.out_layers, features, *self.parameters()))


torch.manual_seed(9)
denoiser = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), ResBlock(), ResBlock(), nn.Conv2d(8, 1, 3, padding=1))
optimizer = torch.optim.AdamW(denoiser.parameters(), lr=3e-3, weight_decay=0.0)
for _ in range(50):
    clean, noise = torch.randn(8, 1, 1, 1).expand(8, 1, 8, 8), torch.randn(8, 1, 8, 8)
    kept = torch.rand(8, 1, 1, 1) * 0.8
    optimizer.zero_grad()
    loss = (denoiser(kept.sqrt() * clean + (1 - kept).sqrt() * noise) - noise).square().mean()
    loss.backward()
    optimizer.step()
print(f"loss {loss.item():.3f}, recomputations that differed: {sum(mismatches)} of {len(mismatches)}")
