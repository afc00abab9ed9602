"""Real PyTorch runs for the viewer to show."""

import torch
from torch import nn

import steptape.torch


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(width, 2 * width), nn.ReLU(), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.act(self.up(x)))


class Net(nn.Module):
    def __init__(self, width=24):
        super().__init__()
        self.stem, self.head = nn.Linear(8, width), nn.Linear(width, 1)
        self.blocks = nn.ModuleList(Block(width) for _ in range(6))

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def train(path, steps, rate, decay=lambda step: 0.0, **options):
    """Each step has its own learning rate, and weight decay in the blocks.

    Returns the losses, and what `head` read in each step.
    """
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(
        [{"params": part.parameters()} for part in (model.blocks, model.stem, model.head)], lr=0.01
    )
    losses, features = [], []
    model.head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].detach().numpy()))
    with steptape.torch.record(path, model, optimizer, **options) as rec:
        for step in range(steps):
            optimizer.param_groups[0] |= {"lr": rate(step), "weight_decay": decay(step)}
            x = torch.randn(32, 8)
            loss = nn.functional.smooth_l1_loss(model(x), x[:, :1] * x[:, 1:2])
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_value_(model.parameters(), 0.1)
            optimizer.step()
            rec.log("loss", loss)
            rec.log("weight decay", decay(step))
            losses.append(loss.item())
    return losses, features


def blow_up(path):
    """The weight decay turns negative. Unlike too high a rate, that takes the same course on every processor."""
    return train(
        path, 110, lambda _: 0.1, lambda step: min(0.0, (70 - step) / 4), keep=["head.*", "blocks.5"], trigger="nan"
    )
