"""stanford-crfm/mistral#115: the training loss has large spikes now and then, from which it recovers.

The report does not settle on a cause. This program takes its first guess, a batch of garbage text. The right answer is
the spike in the loss.
"""

import sys

import torch
from torch import nn

torch.manual_seed(32)
documents = (torch.randint(45, (130, 12, 1)) + torch.randint(2, 4, (130, 12, 21)).cumsum(2)) % 45
if "fixed" not in sys.argv:
    documents[85].random_(45)
bigram = nn.Sequential(nn.Embedding(45, 28), nn.LayerNorm(28), nn.Linear(28, 45))
adamw = torch.optim.AdamW(bigram.parameters(), lr=2e-2, betas=(0.9, 0.95))
history = []
for text in documents:
    adamw.zero_grad()
    entropy = nn.functional.cross_entropy(bigram(text[:, :-1]).mT, text[:, 1:])
    history.append(round(entropy.item(), 2))
    entropy.backward()
    adamw.step()
print("losses of steps 82 to 89:", history[82:90])
