"""A PyTorch model and a port of it, for the viewer to compare.

The port has other names, holds its weights transposed, and flattens the batch.
"""

from types import SimpleNamespace

import torch
from torch import nn

import steptape.torch

WIDTH = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(x))) / 4


class Reference(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.Sequential(*(Block() for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x)


class Dense(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.kernel = nn.Parameter(linear.weight.detach().T.contiguous())
        self.offset = nn.Parameter(linear.bias.detach().clone())

    def forward(self, x):
        return (x[:, :, None] * self.kernel).sum(1) + self.offset


class Layer(nn.Module):
    def __init__(self, block, approximate):
        super().__init__()
        self.fc1, self.fc2, self.approximate = Dense(block.up), Dense(block.down), approximate

    def forward(self, x):
        hidden = nn.functional.gelu(self.fc1(x), approximate=self.approximate)
        return x + self.fc2(hidden) / 4


class Port(nn.Module):
    def __init__(self, reference, broken):
        super().__init__()
        layers = (Layer(block, "tanh" if i == broken else "none") for i, block in enumerate(reference.blocks))
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x.flatten(0, 1)).view_as(x)


def record(path, model, x, **options):
    """Returns the path, with what PyTorch itself says of each module's output and each parameter."""
    tensors = dict(model.named_parameters())
    for name, module in model.named_modules():
        module.register_forward_hook(lambda _, __, output, name=name: tensors.update({name: output}))
    with steptape.torch.record(path, model, **options), torch.no_grad():
        model(x)
    return SimpleNamespace(path=path, values={name: each.detach().double().numpy() for name, each in tensors.items()})


def record_both(folder, *, broken=None, depth=5, dtype=torch.float32, gain=1, **options):
    """The port has the wrong GELU in the layer `broken`, and runs in `dtype`. `gain` scales layer 1's weights."""
    torch.manual_seed(0)
    reference, x = Reference(depth), torch.randn(2, 10, WIDTH)
    for linear in (reference.blocks[1].up, reference.blocks[1].down):
        linear.weight.data *= gain
    port = Port(reference, broken).to(dtype)
    return record(folder / "reference", reference, x, **options), record(folder / "port", port, x.to(dtype), **options)
