"""Healthy runs of at least 2,200 steps on real text and images, with several epochs and periodic validation."""

import gzip
import random
from pathlib import Path

import torch
from loops import chosen, cross_entropy, fit, follow_streams, sgd, start, validate
from networks import GPT, Block, CharacterLSTM, convolution, mlp
from samples import loader, text, windows
from torch import nn
from torch.optim import lr_scheduler

FASHION = Path("/usr/share/datasets/fashion-mnist")


def _read(name, header, size):
    if not FASHION.is_dir():
        raise SystemExit(f"There is no {FASHION}. Install Debian's package dataset-fashion-mnist.")
    with gzip.open(FASHION / name) as file:
        return torch.frombuffer(bytearray(file.read(header + size)), dtype=torch.uint8, offset=header)


def _fashion(part, count):
    images = _read(f"{part}-images-idx3-ubyte.gz", 16, count * 28 * 28).view(-1, 1, 28, 28)
    return (images / 255 - 0.286) / 0.353, _read(f"{part}-labels-idx1-ubyte.gz", 8, count).long()


def _fashion_loaders(count, size):
    return loader(_fashion("train", count), size), loader(_fashion("t10k", 1000), 250, shuffle=False)


def _split_text():
    tokens = text()
    return tokens[:-16_000], [windows(tokens[-16_000:], 32, 48) for _ in range(4)]


def long_gpt():
    """A character GPT reads Python's manual with AdamW, a warm-up, a cosine decay and clipping."""
    (tokens, held_out), model = _split_text(), GPT(width=64, context=48)
    matrices, others = ([p for p in model.parameters() if (p.dim() > 1) == wanted] for wanted in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": others, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, 3e-3, betas=(0.9, 0.95))
    phases = [lr_scheduler.LinearLR(optimizer, 0.01, 1, 100), lr_scheduler.CosineAnnealingLR(optimizer, 2300, 3e-4)]
    schedule = lr_scheduler.SequentialLR(optimizer, phases, [100])
    for _ in range(8):
        fit(model, optimizer, (windows(tokens, 12, 48) for _ in range(300)), schedule, clip=1.0)
        validate(model, held_out)


def long_lstm():
    """An LSTM reads Python's manual in order, by truncated backpropagation through time with RMSprop."""
    (tokens, held_out), model, step = _split_text(), CharacterLSTM(128), 0
    optimizer = torch.optim.RMSprop(model.parameters(), 3e-3, alpha=0.95)
    while step < 2200:
        for _ in follow_streams(model, optimizer, tokens, streams=16, length=32):
            step += 1
        model.eval()
        with torch.no_grad():
            scores = torch.stack([cross_entropy(model(ids)[0], labels) for ids, labels in held_out])
        model.train()
        print(f"validation loss {scores.mean():.3f}")


def long_cnn():
    """A CNN with batch norm learns Fashion-MNIST by SGD with momentum, whose rate drops twice."""
    data, held_out = _fashion_loaders(12_000, 32)
    stages = convolution(1, 16, 2), convolution(16, 32, 2), convolution(32, 32, 2)
    model = nn.Sequential(*stages, nn.Flatten(), nn.Dropout(0.2), nn.Linear(512, 10))
    optimizer = sgd(model, lr=0.02)
    schedule = lr_scheduler.MultiStepLR(optimizer, [4, 6], 0.1)
    for _ in range(7):
        fit(model, optimizer, ((x.flip(3) if random.random() < 0.5 else x, y) for x, y in data))
        schedule.step()
        validate(model, held_out)


class _ViT(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(0.02 * torch.randn(17, width))
        self.blocks = nn.Sequential(*(Block(width, 0.1, causal=False) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images):
        x = torch.cat([self.token.expand(len(images), -1, -1), self.patches(images).flatten(2).mT], 1)
        return self.head(self.blocks(x + self.positions)[:, 0])


def long_vit():
    """A small vision transformer learns Fashion-MNIST with Adam and a one-cycle schedule."""
    (data, held_out), model = _fashion_loaders(15_000, 32), _ViT()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = lr_scheduler.OneCycleLR(optimizer, 3e-3, epochs=5, steps_per_epoch=len(data), pct_start=0.15)
    for _ in range(5):
        fit(model, optimizer, data, schedule)
        validate(model, held_out)


def long_mlp():
    """An MLP memorises 800 pictures in batches of 8, so its loss is noisy and ends near zero."""
    (data, held_out), model = _fashion_loaders(800, 8), nn.Sequential(nn.Flatten(), mlp(784, 10, 128))
    optimizer = torch.optim.SGD(model.parameters(), 0.03)
    for _ in range(10):
        for _ in range(4):
            fit(model, optimizer, data)
        validate(model, held_out)


if __name__ == "__main__":
    start(chosen(globals()))
