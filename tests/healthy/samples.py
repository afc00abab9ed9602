"""The data that the healthy runs share."""

from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY = 128


def table(rows=2048, noise=1.5):
    """Returns rows of 16 features in 4 classes, which overlap unless the noise is low."""
    labels = torch.randint(4, (rows,))
    centres = torch.randn(4, 16, generator=torch.Generator().manual_seed(1))
    return centres[labels] + noise * torch.randn(rows, 16), labels


def pictures(count=2048):
    """Returns noisy pictures of stripes, 12 pixels square, whose class is one of 4 directions."""
    labels = torch.randint(4, (count,))
    angle = (labels * torch.pi / 4 + 0.2 * torch.randn(count)).view(-1, 1, 1, 1)
    pixels = torch.arange(12.0)
    stripes = torch.sin(pixels * angle.cos() + pixels[:, None] * angle.sin() + 6.3 * torch.rand(count, 1, 1, 1))
    return stripes + 0.7 * torch.randn_like(stripes), labels


def text():
    """Returns the reference manual that comes with Python, as ASCII codes."""
    words = " ".join(" ".join(dict.fromkeys(topics.values())).split())
    return torch.frombuffer(bytearray(words, "ascii", "ignore"), dtype=torch.uint8).long()


def windows(tokens, count=8, length=32):
    """Returns random pieces of a text, and the characters that follow each of theirs."""
    places = torch.randint(len(tokens) - length - 1, (count, 1)) + torch.arange(length)
    return tokens[places], tokens[places + 1]


def passages(steps, count=8, length=32):
    tokens = text()
    return (windows(tokens, count, length) for _ in range(steps))


def loader(data, size=32, shuffle=True):
    return DataLoader(TensorDataset(*data), size, shuffle)


def batches(data, size=32, epochs=1, shuffle=True):
    for _ in range(epochs):
        yield from loader(data, size, shuffle)
