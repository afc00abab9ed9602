"""The models that overhead is measured on. Each workload is the same from run to run."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc, self.act, self.out = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.drop = nn.Dropout(0.1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        q, k, v = self.qkv(self.ln1(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, dropout_p=0.1 * self.training)
        x = x + self.drop(self.proj(attended.transpose(1, 2).reshape(batch, length, width)))
        output: torch.Tensor = x + self.drop(self.out(self.act(self.fc(self.ln2(x)))))
        return output


class GPT(nn.Module):
    def __init__(self, blocks: int = 4, width: int = 256, heads: int = 4, length: int = 128) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Embedding(length, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(blocks))
        self.ln, self.head = nn.LayerNorm(width), nn.Linear(width, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x)
        logits: torch.Tensor = self.head(self.ln(x))
        return logits


@dataclass
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    batch: Callable[[], tuple[torch.Tensor, torch.Tensor]]

    def loss(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        output = self.model(inputs)
        return nn.functional.cross_entropy(getattr(output, "logits", output).flatten(0, -2), targets.flatten())

    def step(self, *, autocast: bool = False) -> torch.Tensor:
        inputs, targets = self.batch()
        with torch.autocast("cpu", torch.bfloat16) if autocast else contextlib.nullcontext():
            loss = self.loss(inputs, targets)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss


def gpt() -> Workload:
    """4 blocks of width 256 over bytes, with dropout, on batches of 4 x 128: 3.3 million parameters."""
    torch.manual_seed(0)
    model = GPT()

    def batch() -> tuple[torch.Tensor, torch.Tensor]:
        text = torch.randint(256, (4, 129))
        return text[:, :-1], text[:, 1:]

    return Workload(model, torch.optim.AdamW(model.parameters(), lr=3e-4), batch)


def compiled_gpt() -> Workload:
    """The same under torch.compile, with its default settings."""
    workload = gpt()
    workload.model.compile()
    return workload


def mlp() -> Workload:
    """64-128-128-10 on batches of 64. A step takes about a millisecond, so any cost per call shows."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10))
    return Workload(
        model, torch.optim.AdamW(model.parameters()), lambda: (torch.randn(64, 64), torch.randint(10, (64,)))
    )


def distilgpt2() -> Workload:
    """The pretrained model, with 82 million parameters, on batches of 2 x 64."""
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    model: nn.Module = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)

    def batch() -> tuple[torch.Tensor, torch.Tensor]:
        text = torch.randint(50_000, (2, 65))
        return text[:, :-1], text[:, 1:]

    return Workload(model.train(), torch.optim.AdamW(model.parameters(), lr=1e-5), batch)


def chain(layers: int, batch: int) -> Workload:
    """Layers of width 64, in which the number of ops and the size of their outputs can be set apart."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(layers)))
    return Workload(
        model, torch.optim.AdamW(model.parameters()), lambda: (torch.randn(batch, 64), torch.randint(64, (batch,)))
    )
