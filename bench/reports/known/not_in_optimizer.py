"""zjunlp/HVPNeT#5: a group of parameters is built but never handed to the optimizer.

The groups are chosen by name, and one of them is not appended to the list. Its parameters get gradients and keep their
first values. The right answer is that `visual_prompt` is in no optimizer.
"""

import sys

import torch
from torch import Tensor, nn


class RelationModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.text = nn.EmbeddingBag(64, 20)
        self.visual_prompt = nn.Linear(11, 20)
        self.relation = nn.Linear(20, 3)

    def forward(self, words: Tensor, picture: Tensor) -> Tensor:
        return torch.log_softmax(self.relation(torch.tanh(self.text(words) + self.visual_prompt(picture))), 1)


torch.manual_seed(31)
extractor = RelationModel()
settings = []
for prefix, rate in {"text": 2e-3, "visual_prompt": 5e-3, "relation": 2e-2}.items():
    group = {"params": [p for name, p in extractor.named_parameters() if name.startswith(prefix)], "lr": rate}
    if prefix != "visual_prompt" or "fixed" in sys.argv:
        settings.append(group)
adamw = torch.optim.AdamW(settings)
first = extractor.visual_prompt.weight.tolist()
for words, picture in zip(torch.randint(64, (50, 28, 9)), torch.randn(50, 28, 11), strict=True):
    nn.functional.nll_loss(extractor(words, picture), picture[:, :3].argmax(1)).backward()
    adamw.step()
    adamw.zero_grad()
print("the prompt moved:", extractor.visual_prompt.weight.tolist() != first)
