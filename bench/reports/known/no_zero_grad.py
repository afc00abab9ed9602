"""facebookresearch/nwm#16: the mixed-precision branch of the loop does not clear the gradients.

Every update uses the sum of all gradients so far. Nothing overflows, and training is only worse. The right answer is
that gradients are carried from one step into the next.
"""

import sys

import torch
from torch import Tensor, nn

torch.manual_seed(30)
world_model = nn.Sequential(nn.Conv1d(3, 14, 3, padding=1), nn.Mish(), nn.Conv1d(14, 3, 3, padding=1))
adam = torch.optim.Adam(world_model.parameters(), lr=4e-3)
scaler = torch.GradScaler("cpu", init_scale=1.0)


def prediction_error(track: Tensor) -> Tensor:
    return nn.functional.mse_loss(world_model(track[..., :-1]).float(), track[..., 1:])


def update(track: Tensor, bfloat16: bool) -> float:
    with torch.autocast("cpu", enabled=bfloat16):
        error = prediction_error(track)
    if not bfloat16 or "fixed" in sys.argv:
        adam.zero_grad()
    scaler.scale(error).backward()
    scaler.step(adam)
    scaler.update()
    return round(error.item(), 3)


print("losses", [update(track, bfloat16=True) for track in torch.randn(110, 12, 3, 17)][::12])
