"""fartashf/vsepp#4: after a validation in the middle of an epoch, the rest of the epoch trains in evaluation mode.

Validation calls `eval()`, and only the start of the next epoch calls `train()`. Until then dropout is off and batch
norm is frozen. The right answer is that the model is trained in the wrong mode.
"""

import sys

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset


class JointEmbedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.img_enc = nn.Sequential(
            nn.Linear(20, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 16)
        )
        self.txt_enc = nn.Linear(12, 16)

    def forward(self, images: Tensor, captions: Tensor) -> Tensor:
        return nn.functional.normalize(self.img_enc(images)) @ nn.functional.normalize(self.txt_enc(captions)).T


def ranking_loss(scores: Tensor) -> Tensor:
    return ((0.2 + scores - scores.diag()[:, None]).clamp(min=0) * (1 - torch.eye(len(scores)))).sum()


@torch.no_grad()
def validate() -> float:
    model.eval()
    return float((model(images[:64], captions[:64]).argmax(1) == torch.arange(64)).float().mean())


torch.manual_seed(4)
images = torch.randn(864, 20)
captions = images[:, :12] + torch.randn(864, 12)
loader = DataLoader(TensorDataset(images[64:], captions[64:]), batch_size=32, shuffle=True)
model = JointEmbedding()
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
modes = []
for _ in range(3):
    model.train()
    for pair in loader:
        if "fixed" in sys.argv:
            model.train()
        modes.append(model.training)
        optimizer.zero_grad()
        ranking_loss(model(*pair)).backward()
        optimizer.step()
        if len(modes) % 15 == 0:
            recall = validate()
print(f"recall {recall:.2f}, updates in evaluation mode: {modes.count(False)} of {len(modes)}")
