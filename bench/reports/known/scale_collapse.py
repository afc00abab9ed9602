"""pytorch/pytorch#99640: the gradient scaler's scale falls step after step, to far below 1.

The cause here stands in for the report's. From one step on, each batch has a silent recording, whose embedding is 0.
Normalising it multiplies its gradient by 1e12, which overflows float16 at any sensible scale, while the loss stays
finite. The right answer is the collapse of the scale.
"""

import sys

import torch
from torch import nn

torch.manual_seed(35)
voiceprint = nn.Sequential(nn.Linear(15, 30, bias=False), nn.Tanh(), nn.Linear(30, 8, bias=False))
adam, scaler = torch.optim.Adam(voiceprint.parameters(), lr=4e-3), torch.GradScaler("cpu", init_scale=8192.0)
recordings = torch.randn(60, 20, 15)
recordings[30:, 7] = 0
for clips in recordings:
    audible = clips[clips.any(1)] if "fixed" in sys.argv else clips
    adam.zero_grad()
    with torch.autocast("cpu", dtype=torch.half):
        embedding = voiceprint(audible)
    similarity = 5 * nn.functional.normalize(embedding.float())
    scaler.scale(nn.functional.cross_entropy(similarity, audible[:, :8].argmax(1))).backward()
    scaler.step(adam)
    scaler.update()
print("scale", scaler.get_scale())
