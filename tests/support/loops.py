"""A small classifier and its training loop, into which tests plant one bug each."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import steptape
from support.models import Calls, record

RULE = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


def plain(m, x):
    return m.head(m.body(x).tanh())


def classifier(forward=plain, **more):
    torch.manual_seed(0)
    return Calls(forward, **{"body": nn.Linear(8, 16), "head": nn.Linear(16, 4), **more})


def batch_of(seed, size=32):
    return torch.randn(size, 8, generator=torch.Generator().manual_seed(seed))


def loss_on(model, x):
    return cross_entropy(model(x), (x.float() @ RULE).argmax(1))


def learn(model, optimizer, x):
    optimizer.zero_grad()
    loss = loss_on(model, x)
    loss.backward()
    optimizer.step()
    return loss


def validate(model, *, restore=True):
    model.eval()
    with torch.no_grad():
        model(batch_of(10_000))
    model.train(restore)


def run(path, model, step=None, *, steps=12, optimizer=None, batches=None, **options):
    """`step` gets the optimizer, the batch and the step's number, and may return the loss."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
    step = step or (lambda optimizer, x, number: learn(model, optimizer, x))
    with record(path, model, optimizer, **{"keep": None, **options}) as recording:
        for number, x in enumerate(map(batch_of, range(steps)) if batches is None else batches):
            if (loss := step(optimizer, x, number)) is not None:
                recording.log("loss", loss.item())
    return steptape.open(path)


def hits_of(*arguments, **options):
    return run(*arguments, **options).check().hits


def the_first(hits, condition):
    assert [hit.condition for hit in hits[:1]] == [condition], hits
    return hits[0]
