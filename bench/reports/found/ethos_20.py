"""ipolharvard/ethos-ares#20: dropout is active while the validation loss is estimated.

The estimate runs under `inference_mode`, which turns gradients off but leaves the model in training mode, and nothing
calls `eval()`. The right answer is that the model is evaluated in the wrong mode.
"""

import sys
from collections import OrderedDict

import torch
from torch import Tensor, nn

torch.manual_seed(6)
events = torch.randint(1, 4, (30000,)).cumsum(0) % 40
layers: OrderedDict[str, nn.Module] = OrderedDict(wte=nn.Embedding(40, 24), drop=nn.Dropout(0.3))
layers.update(c_fc=nn.Linear(24, 48), gelu=nn.GELU(), mlp_drop=nn.Dropout(0.3), lm_head=nn.Linear(48, 40))
model = nn.Sequential(layers)
optimizer = torch.optim.AdamW(model.parameters(), lr=6e-3, betas=(0.9, 0.95))


def loss_at(starts: Tensor) -> Tensor:
    places = starts[:, None] + torch.arange(16)
    return nn.functional.cross_entropy(model(events[places]).mT, events[places + 1])


@torch.inference_mode()
def estimate_loss() -> float:
    if "fixed" in sys.argv:
        model.eval()
    losses = [loss_at(starts).item() for starts in torch.arange(28000, 28384, 16).chunk(3)]
    model.train()
    return sum(losses) / len(losses)


for iteration in range(80):
    if iteration % 20 == 0:
        print(f"iteration {iteration}: validation loss {estimate_loss():.3f}")
    loss_at(torch.randint(27000, (8,))).backward()
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
print(f"two estimates of the same weights: {estimate_loss():.4f} and {estimate_loss():.4f}")
