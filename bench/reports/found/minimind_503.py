"""jingyaogong/minimind#503: supervised fine-tuning has a series of spikes in its loss.

The DataLoader does not shuffle, so the data comes in blocks in the order of its files, and the loss jumps wherever the
domain changes. The right answer is the spike in the loss.
"""

import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


def conversations(count: int, domain: int) -> Tensor:
    """Each domain has sixteen tokens of its own, and a token is followed by one of two others."""
    return (torch.randint(16, (count, 1)) + torch.randint(1, 3, (count, 17)).cumsum(1)) % 16 + 16 * domain


torch.manual_seed(17)
corpus = torch.cat([conversations(count, domain) for domain, count in enumerate([960, 640, 640])])
loader = DataLoader(TensorDataset(corpus[:, :-1], corpus[:, 1:]), batch_size=16, shuffle="fixed" in sys.argv)
chat = nn.Sequential(nn.Embedding(48, 32), nn.Linear(32, 64), nn.SiLU(), nn.RMSNorm(64), nn.Linear(64, 48))
optimizer = torch.optim.AdamW(chat.parameters(), lr=5e-3)
curve = []
for prompt, answer in loader:
    loss = nn.CrossEntropyLoss()(chat(prompt).view(-1, 48), answer.view(-1))
    loss.backward()
    nn.utils.clip_grad_norm_(chat.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad(set_to_none=True)
    curve.append(round(loss.item(), 2))
print("every fifth loss", curve[::5])
