"""PriorLabs/TabPFN#1138: fine-tuning with activation checkpointing silently loses the transformer's gradients.

To free memory early, each block takes its input out of a list with one element. Reentrant checkpointing does not look
inside lists, so it sees no input that needs a gradient and cuts the graph. The right answer is that the blocks, and the
encoder before them, get no gradient.
"""

import sys

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


class RowBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.TransformerEncoderLayer(24, 2, 48, dropout=0.0, activation="gelu", batch_first=True)

    def forward(self, state: Tensor | list[Tensor]) -> Tensor:
        mixed: Tensor = self.mix(state.pop(0) if isinstance(state, list) else state)
        return mixed


class TableModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.cell_encoder = nn.Linear(5, 24)
        self.blocks = nn.ModuleList([RowBlock(), RowBlock()])
        self.decoder = nn.Sequential(nn.Linear(24, 24), nn.GELU(), nn.Linear(24, 3))

    def forward(self, table: Tensor) -> Tensor:
        state = self.cell_encoder(table)
        for block in self.blocks:
            state = checkpoint(block, state if "fixed" in sys.argv else [state], use_reentrant=True)
        logits: Tensor = self.decoder(state)
        return logits


torch.manual_seed(11)
model = TableModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
for table in torch.randn(50, 4, 20, 5):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(table).transpose(1, 2), table[..., :3].argmax(-1))
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
print(f"loss {loss.item():.3f}, parameters without a gradient: {sum(p.grad is None for p in model.parameters())}")
