import linecache
from pathlib import Path

import torch
from torch import nn

import steptape.torch


def record(*arguments, **options):
    return steptape.torch.record(*arguments, **{"keep": "*", "strict": True, **options})


def small_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.ReLU(inplace=True), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def train_step(model, optimizer):
    optimizer.zero_grad()
    loss = model(torch.randn(5, 3)).square().mean()
    loss.backward()
    optimizer.step()
    return loss


def ops_of(trace, step):
    """Without module outputs and whatever else no op made."""
    return [op for op in trace.step(step).ops if "::" in op.op_type]


def module_names(trace, step, graph=""):
    ops = [op for op in trace.step(step).ops if op.kind == "output" and op.graph == graph]
    return [op.name for op in ops if "-" not in op.name and op.phase != "optimizer"]


def line_of(place):
    file, _, number = place.source.rpartition(":")
    return linecache.getline(file, int(number)).strip()


class Calls(nn.Module):
    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def line_with(file, text):
    """Its only line that has this text, as "file:line"."""
    (number,) = (number for number, line in enumerate(Path(file).read_text().splitlines(), 1) if text in line)
    return f"{file}:{number}"
