"""huggingface/transformers#3532: after tokens were added, the embeddings have gradients but are never updated.

The script resizes the embedding table after it made the optimizer. Resizing makes a new parameter, and the optimizer
keeps the old one. The right answer is that the table is in no optimizer.
"""

import sys

import torch
from torch import Tensor, nn


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wte = nn.Embedding(36, 16)
        self.recurrent = nn.GRU(16, 16, batch_first=True)
        self.ln_f = nn.LayerNorm(16)

    def resize_token_embeddings(self, size: int) -> None:
        old, self.wte = self.wte, nn.Embedding(size, 16)
        self.wte.weight.data[: old.num_embeddings] = old.weight.data

    def forward(self, input_ids: Tensor) -> Tensor:
        hidden = self.ln_f(self.recurrent(self.wte(input_ids[:, :-1]))[0])
        return nn.functional.cross_entropy(nn.functional.linear(hidden, self.wte.weight).mT / 4, input_ids[:, 1:])


def train(model: LanguageModel) -> None:
    if "fixed" in sys.argv:
        model.resize_token_embeddings(40)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() > 1], "weight_decay": 0.01},
        {"params": [p for p in model.parameters() if p.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-2)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 5, (60 - step) / 55))
    if "fixed" not in sys.argv:
        model.resize_token_embeddings(40)
    before = model.wte.weight.detach().clone()
    for _ in range(60):
        loss = model(input_ids=(torch.randint(40, (10, 1)) + torch.randint(1, 3, (10, 8)).cumsum(1)) % 40)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        model.zero_grad()
    print(f"loss {loss.item():.3f}, the table moved by {(model.wte.weight - before).abs().max().item():.3f}")


torch.manual_seed(15)
train(LanguageModel())
