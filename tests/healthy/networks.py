"""The models that the healthy runs share."""

import torch
import torch.nn.functional as F
from samples import VOCABULARY
from torch import nn


def mlp(inputs=16, outputs=4, width=64, dropout=0.0, activation=nn.ReLU):
    layers = []
    for size in (inputs, width):
        layers += [nn.Linear(size, width), activation(), *([nn.Dropout(dropout)] if dropout else [])]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def convolution(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def cnn():
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 4))
    return nn.Sequential(convolution(1, 8), convolution(8, 16, 2), head)


class Block(nn.Module):
    def __init__(self, width=32, dropout=0.0, causal=True):
        super().__init__()
        self.causal = causal
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.project = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2)
        x = x + self.dropout(self.project(attended))
        return x + self.dropout(self.mlp(self.norm2(x)))


class GPT(nn.Module):
    """`call` runs one block, so that a run can checkpoint or skip it."""

    def __init__(self, width=32, depth=2, context=32, dropout=0.0, call=lambda block, x: block(x)):
        super().__init__()
        self.call = call
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(self.norm(x))


class CharacterLSTM(nn.Module):
    def __init__(self, width=48):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(VOCABULARY, 32), nn.Dropout(0.1)
        self.lstm, self.head = nn.LSTM(32, width, batch_first=True), nn.Linear(width, VOCABULARY)

    def forward(self, ids, state=None):
        outputs, state = self.lstm(self.embedding(ids), state)
        return self.head(self.dropout(outputs)), state


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, pad_token_id=0, **sizes))
