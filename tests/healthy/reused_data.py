"""Healthy runs that see the same inputs more than once."""

import copy
import functools
import itertools
import random

import torch
import torch.nn.functional as F
from loops import adamw, chosen, cross_entropy, fit, sgd, start, update
from networks import GPT, cnn, mlp
from samples import VOCABULARY, batches, loader, passages, pictures, table, text, windows
from torch import nn
from torch.distributions import Categorical
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler


def full_batch():
    """Gradient descent fits a curve on the whole data set in every step."""
    x = torch.linspace(-3, 3, 200)[:, None]
    y = x.sin() + 0.1 * torch.randn_like(x)
    model = mlp(1, 1, activation=nn.Tanh)
    optimizer = sgd(model, lr=0.02)
    for _ in range(120):
        update(optimizer, F.mse_loss(model(x), y))


class _GraphNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 4)

    def forward(self, x, adjacency):
        x = F.dropout(F.relu(adjacency @ self.first(x)), 0.5, self.training)
        return adjacency @ self.second(x)


def graph_network():
    """A GCN with dropout trains on one whole graph, and is evaluated on it after every step."""
    x, y = table(300, noise=4.0)
    edges = torch.rand(300, 300) < torch.where(y[:, None] == y, 0.025, 0.004)
    adjacency = (edges | edges.T).float().fill_diagonal_(1)
    scale = adjacency.sum(1).rsqrt()
    adjacency, known = scale[:, None] * adjacency * scale, torch.arange(300) < 100
    model, accuracies = _GraphNetwork(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)
    for _ in range(100):
        model.train()
        update(optimizer, cross_entropy(model(x, adjacency)[known], y[known]))
        model.eval()
        with torch.no_grad():
            accuracies.append((model(x, adjacency).argmax(1) == y)[~known].float().mean().item())
    print(f"best accuracy {max(accuracies):.3f}")


def overfit_one_batch():
    """A GPT memorises the first batch of its loader, as a check before a real run."""
    tokens, model = text(), GPT()
    batch = next(iter(loader(windows(tokens, 256), size=4)))
    fit(model, adamw(model, lr=5e-3), itertools.repeat(batch, 150))


def shuffled_epochs():
    """A CNN trains for 5 shuffled epochs, each of which ends with a smaller batch."""
    model = cnn()
    fit(model, sgd(model), batches(pictures(650), epochs=5))


def ordered_epochs():
    """Each of 6 epochs has the same 20 batches in the same order."""
    model = mlp(dropout=0.1)
    fit(model, adamw(model), batches(table(640), epochs=6, shuffle=False))


def three_ordered_batches():
    """A data set of 3 batches is read in order for 40 epochs."""
    model = mlp()
    fit(model, adamw(model, lr=1e-3), batches(table(96), epochs=40, shuffle=False))


def four_shuffled_batches():
    """Four prepared batches are shuffled in each epoch, so one sometimes comes twice in a row."""
    model, prepared = GPT(dropout=0.1), list(passages(4))
    optimizer = adamw(model)
    for _ in range(25):
        random.shuffle(prepared)
        fit(model, optimizer, prepared)


def with_replacement():
    """A weighted sampler draws pairs from 12 examples with replacement, so some batches recur."""
    x, y = table(12)
    sampler = WeightedRandomSampler(1 / y.bincount()[y], 300)
    model = mlp()
    fit(model, adamw(model, lr=1e-3), DataLoader(TensorDataset(x, y), 2, sampler=sampler))


def _clipped_objective(log_ratio, advantages):
    ratio = log_ratio.exp()
    return -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()


def ppo():
    """PPO takes 8 epochs over each whole rollout of a contextual bandit."""
    actor, critic = mlp(activation=nn.Tanh), mlp(outputs=1, activation=nn.Tanh)
    optimizer = adamw(actor, critic, lr=1e-3)
    for _ in range(15):
        observations, best = table(128)
        with torch.no_grad():
            policy = Categorical(logits=actor(observations))
            actions = policy.sample()
            rewards, before = (actions == best).float(), policy.log_prob(actions)
            advantages = rewards - critic(observations).squeeze(1)
            advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        for _ in range(8):
            policy = Categorical(logits=actor(observations))
            loss = _clipped_objective(policy.log_prob(actions) - before, advantages) - 0.01 * policy.entropy().mean()
            update(optimizer, loss + 0.5 * F.mse_loss(critic(observations).squeeze(1), rewards), clip=0.5)
    print(f"last reward {rewards.mean():.2f}")


def grpo():
    """GRPO rewards lower-case letters and updates 4 times on each batch, whose first loss is about zero."""
    model = GPT()
    reference, optimizer = copy.deepcopy(model).eval(), adamw(model, lr=1e-3)

    def score(policy, ids):
        return policy(ids[:, :-1])[:, -6:].log_softmax(-1).gather(2, ids[:, -6:, None]).squeeze(2)

    for prompts, _ in passages(20, count=4, length=6):
        ids = prompts.repeat_interleave(8, 0)
        model.eval()
        with torch.no_grad():
            for _ in range(6):
                ids = torch.cat([ids, model(ids)[:, -1].softmax(-1).multinomial(1)], 1)
            before, anchor = score(model, ids), score(reference, ids)
        model.train()
        rewards = (ids[:, -6:] >= ord("a")).float().mean(1).view(4, 8)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        for _ in range(4):
            now = score(model, ids)
            divergence = ((anchor - now).exp() - (anchor - now) - 1).mean()
            update(optimizer, _clipped_objective(now - before, advantages.view(-1, 1)) + 0.02 * divergence, clip=1.0)
    print(f"last reward {rewards.mean():.2f}")


class _MaskedEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.types, self.tokens = (nn.Embedding(size, 32) for size in (32, 2, VOCABULARY))
        self.layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, positions, types, mask, ids):
        return self.head(self.layer(self.positions(positions) + self.types(types) + self.tokens(ids), mask))


def constant_inputs():
    """The position ids, token types and attention mask are the same in every step, and come before the tokens."""
    model = _MaskedEncoder()
    positions, mask = torch.arange(32).repeat(8, 1), nn.Transformer.generate_square_subsequent_mask(32)
    fit(functools.partial(model, positions, torch.zeros_like(positions), mask), adamw(model), passages(80))


if __name__ == "__main__":
    start(chosen(globals()))
