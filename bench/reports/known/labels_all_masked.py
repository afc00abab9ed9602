"""huggingface/trl#6668: fine-tuning ends normally with a loss of 0, and has learnt nothing.

Truncation cuts off every completion, so all labels are ignored. The trainer divides by at least one token, which turns
the NaN of an empty mean into 0. The right answer is that the loss is exactly zero.
"""

import sys

import torch
from torch import Tensor, nn

PROMPT, COMPLETION, IGNORED = 20, 6, -100
MAX_LENGTH = 32 if "fixed" in sys.argv else 18


def collate(examples: Tensor) -> dict[str, Tensor]:
    completion = (examples[:, -1:] + torch.arange(1, COMPLETION + 1)) % 27
    ids = torch.cat([examples, completion], 1)
    labels = torch.cat([torch.full_like(examples, IGNORED), completion], 1)
    return {"ids": ids[:, :MAX_LENGTH], "labels": labels[:, :MAX_LENGTH]}


torch.manual_seed(27)
speller = nn.Sequential(nn.Embedding(27, 18), nn.LayerNorm(18), nn.Linear(18, 27))
token_losses = nn.CrossEntropyLoss(reduction="none", ignore_index=IGNORED)
adamw = torch.optim.AdamW(speller.parameters(), lr=1e-2, weight_decay=0.0)
for batch in map(collate, torch.randint(27, (45, 5, PROMPT))):
    wanted = batch["labels"][:, 1:]
    mean = token_losses(speller(batch["ids"])[:, :-1].mT, wanted).sum() / max(1, int(wanted.ne(IGNORED).sum()))
    mean.backward()
    adamw.step()
    adamw.zero_grad()
print(f"loss {mean.item():.3f}")
