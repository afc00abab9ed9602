"""kongds/E5-V#7: "index out of range in self", with no word on which index or how large the table is.

The tokenizer has a placeholder for images whose number is the size of the vocabulary, and the table was not grown. Few
sentences have it. The right answer is the exception, at the table `vocabulary`.
"""

import sys

import torch
from torch import Tensor, nn

IMAGE = 73


class SentenceEncoder(nn.Module):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self.vocabulary = nn.Embedding(rows, 14)
        self.context = nn.Conv1d(14, 20, 3)

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.normalize(self.context(self.vocabulary(ids).mT).mean(2))


torch.manual_seed(25)
sentences = torch.randint(IMAGE, (60, 15))
sentences[45, 1] = IMAGE
encoder = SentenceEncoder(IMAGE + 1 if "fixed" in sys.argv else IMAGE).eval()
with torch.inference_mode():
    index = torch.cat([encoder(ids) for ids in sentences.split(4)])
print("encoded", len(index), "sentences")
