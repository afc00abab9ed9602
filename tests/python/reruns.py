"""What the tests of reruns share. Steps are recorded here, and executed again in other processes."""

import torch
from torch import nn

import steptape
import steptape.torch
from support.models import train_step


def record(*arguments, **options):
    return steptape.torch.record(*arguments, **{"rerunnable": True, "strict": True, **options})


def dropout_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 16), nn.BatchNorm1d(16), nn.Dropout(0.3), nn.Tanh(), nn.Linear(16, 1))
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def train(path, steps, between=lambda step, model, optimizer: None, **options):
    """Returns what PyTorch itself had as the activation and the weight of each step."""
    model, optimizer = dropout_model()
    activations, weights = [], []
    model[3].register_forward_hook(lambda *call: activations.append(call[2].detach().clone()))
    with record(path, model, optimizer, **options):
        for step in range(steps):
            train_step(model, optimizer)
            between(step, model, optimizer)
            weights.append(model[0].weight.detach().clone())
    return activations, weights


def assert_exact(report):
    assert (report.mismatched, report.unverified, report.unsupported) == (0, 0, 0), report
    assert report.verified > 0
