"""The optimizers and loops that the healthy runs share, and how a run starts."""

import random
import statistics
import sys

import torch
import torch.nn.functional as F
from torch import nn

losses = []


def adamw(*modules, lr=3e-3):
    return torch.optim.AdamW([parameter for module in modules for parameter in module.parameters()], lr)


def sgd(model, lr=0.05):
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, weight_decay=1e-4)


def cross_entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten(), **options)


def log(loss):
    losses.append(loss.item())


def update(optimizer, loss, clip=None, logged=True):
    optimizer.zero_grad()
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], clip)
    optimizer.step()
    if logged:
        log(loss)


def fit(model, optimizer, data, schedule=None, clip=None):
    for inputs, labels in data:
        update(optimizer, cross_entropy(model(inputs), labels), clip)
        if schedule:
            schedule.step()


def follow_streams(model, optimizer, tokens, streams, length):
    """Reads a text once by truncated backpropagation through time, and yields after each step."""
    rows, state = tokens[: len(tokens) // streams * streams].view(streams, -1), None
    for inputs, labels in zip(rows[:, :-1].split(length, 1), rows[:, 1:].split(length, 1), strict=True):
        logits, state = model(inputs, state)
        update(optimizer, cross_entropy(logits, labels), clip=1.0)
        state = tuple(part.detach() for part in state)
        yield


@torch.no_grad()
def validate(model, data):
    was_training = model.training
    model.eval()
    scores = []
    for inputs, labels in data:
        logits = model(inputs)
        scores.append((cross_entropy(logits, labels), (logits.argmax(-1) == labels).float().mean()))
    model.train(was_training)
    loss, accuracy = torch.tensor(scores).mean(0).tolist()
    print(f"validation loss {loss:.3f}, accuracy {accuracy:.3f}")


def start(run, *arguments):
    """Seeds a run and does it, then prints its mean loss in each tenth of the way."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    run(*arguments)
    tenths = (losses[len(losses) * i // 10 : len(losses) * (i + 1) // 10] for i in range(10))
    if losses:
        print(f"{len(losses)} losses:", *(f"{statistics.fmean(part):.3g}" for part in tenths))


def chosen(namespace):
    """Returns the run that the command line names, among a script's globals."""
    functions = {name: value for name, value in namespace.items() if callable(value) and not name.startswith("_")}
    runs = {name: value for name, value in functions.items() if value.__module__ == "__main__"}
    if len(sys.argv) != 2 or sys.argv[1] not in runs:
        sys.exit(f"usage: python {sys.argv[0]} {'|'.join(runs)}")
    return runs[sys.argv[1]]
