"""Healthy runs whose memory grows for a reason, or whose loss is sometimes exactly zero."""

import collections
import copy
import random

import torch
import torch.nn.functional as F
from loops import adamw, chosen, cross_entropy, fit, follow_streams, sgd, start, update
from networks import GPT, CharacterLSTM, mlp
from samples import batches, loader, passages, table, text, windows
from torch import nn


def replay_buffer():
    """A DQN with a target network learns to walk to the origin, while its buffer fills for 100 steps."""
    network, moves = mlp(2, 4), 0.2 * torch.tensor([[1.0, 0], [-1, 0], [0, 1], [0, -1]])
    target, optimizer = copy.deepcopy(network).eval(), adamw(network)
    buffer, states = collections.deque(maxlen=100), torch.randn(64, 2)
    for step in range(150):
        with torch.no_grad():
            actions = torch.where(torch.rand(64) < 0.3, torch.randint(4, (64,)), network(states).argmax(1))
        reached = states + moves[actions]
        buffer.append((states, actions, states.norm(dim=1) - reached.norm(dim=1), reached))
        states = torch.where(torch.rand(64, 1) < 0.15, torch.randn(64, 2), reached)
        before, taken, rewards, after = map(torch.cat, zip(*random.choices(buffer, k=4), strict=True))
        with torch.no_grad():
            values = rewards + 0.8 * target(after).amax(1)
        update(optimizer, F.smooth_l1_loss(network(before).gather(1, taken[:, None]).squeeze(1), values))
        if step % 20 == 19:
            target.load_state_dict(network.state_dict())
    print(f"last reward {buffer[-1][2].mean():.2f}")


def growing_queue():
    """A contrastive loss draws its negatives from a queue of keys, which grows for 64 steps until it is full."""
    encoder, queue = mlp(outputs=32), torch.empty(0, 32)
    optimizer = adamw(encoder)
    for x, _ in batches(table(4096)):
        queries = F.normalize(encoder(x + 0.3 * torch.randn_like(x)))
        with torch.no_grad():
            queue = torch.cat([F.normalize(encoder(x + 0.3 * torch.randn_like(x))), queue])[:2048]
        update(optimizer, cross_entropy(queries @ queue.T / 0.1, torch.arange(len(x))))


def feature_cache():
    """The features of a frozen encoder are cached during the first epoch, and the second reads them back."""
    encoder, head, cache = mlp(outputs=1024).requires_grad_(False).eval(), nn.Linear(1024, 4), {}
    optimizer, data = adamw(head), loader(table(), shuffle=False)
    for _ in range(2):
        for number, (x, y) in enumerate(data):
            if number not in cache:
                cache[number] = encoder(x)
            update(optimizer, cross_entropy(head(cache[number]), y))


def varying_lengths():
    """Each batch is padded to its longest sequence, of up to 96 characters."""
    model, tokens = GPT(context=96), text()
    optimizer = adamw(model)
    for _ in range(80):
        lengths = torch.randint(4, random.randint(12, 96), (8, 1))
        ids, labels = windows(tokens, length=int(lengths.max()))
        padding = torch.arange(ids.shape[1]) >= lengths
        update(optimizer, cross_entropy(model(ids.masked_fill(padding, 0)), labels.masked_fill(padding, -100)))


def growing_lengths():
    """A curriculum makes the sequences one character longer in every step."""
    model, tokens = GPT(context=108), text()
    fit(model, adamw(model), (windows(tokens, length=8 + step) for step in range(100)), clip=1.0)


def truncated_bptt():
    """An LSTM carries its detached state from each step to the next."""
    model = CharacterLSTM()
    for _ in follow_streams(model, adamw(model, lr=0.01), text()[:19_000], streams=8, length=24):
        pass


def hinge_loss():
    """A hinge loss on separable classes falls to exactly 0, and nearly always stays there."""
    model = mlp()
    optimizer = sgd(model)
    for x, y in batches(table(noise=0.4), epochs=2):
        update(optimizer, F.multi_margin_loss(model(x), y))


def triplet_loss():
    """A triplet loss on separable classes is exactly 0 once every triplet clears the margin."""
    x, y = table(noise=0.5)
    members, encoder = [x[y == label] for label in range(4)], mlp(outputs=8)
    optimizer = adamw(encoder)
    for _ in range(120):
        own, other = random.sample(members, 2)
        triplet = [F.normalize(encoder(rows[torch.randint(len(rows), (16,))])) for rows in (own, own, other)]
        update(optimizer, F.triplet_margin_loss(*triplet, margin=0.5))


def masked_batches():
    """Only answers count towards the loss, and now and then a batch is all prompt and has a loss of 0."""
    model = GPT()
    optimizer = adamw(model)
    for ids, labels in passages(120, count=2):
        answer = torch.arange(32) >= torch.randint(4, 44, (2, 1))
        total = cross_entropy(model(ids), labels.masked_fill(~answer, -100), reduction="sum")
        update(optimizer, total / answer.sum().clamp(min=1), clip=1.0)


if __name__ == "__main__":
    start(chosen(globals()))
