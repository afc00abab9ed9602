"""A tiny GPT-2 of transformers, and a port with other names, other classes, and split and transposed weights."""

import torch
import transformers
from torch import nn
from torch.nn import functional

WIDTH, HEADS, WORDS, DEPTH = 48, 3, 101, 4
SPOILED = 2  # The only stage that has the bug.


def reference():
    torch.manual_seed(0)
    sizes = {"n_embd": WIDTH, "n_head": HEADS, "vocab_size": WORDS, "n_layer": DEPTH, "n_positions": 400}
    settings = transformers.GPT2Config(
        **sizes, initializer_range=0.12, bos_token_id=0, eos_token_id=0, use_cache=False, attn_implementation="eager"
    )
    return transformers.GPT2LMHeadModel(settings).eval()


def tokens(batch=2, length=12, seed=1):
    return torch.randint(WORDS, (batch, length), generator=torch.Generator().manual_seed(seed))


def _linear(weight, bias):
    layer = nn.Linear(*weight.shape)
    layer.load_state_dict({"weight": weight.T, "bias": bias})
    return layer


def _norm(source, eps=1e-5):
    layer = nn.LayerNorm(WIDTH, eps=eps)
    layer.load_state_dict(source.state_dict())
    return layer


class Stage(nn.Module):
    def __init__(self, source, bug):
        super().__init__()
        self.scale = 1.0 if bug == "scale" else None
        self.before = _norm(source.ln_1, 1e-3 if bug == "eps" else 1e-5)
        fused, merge, mlp = source.attn.c_attn, source.attn.c_proj, source.mlp
        self.query, self.key, self.value = map(_linear, fused.weight.chunk(3, 1), fused.bias.chunk(3))
        self.merge = _linear(merge.weight.T if bug == "transpose" else merge.weight, merge.bias)
        self.between = _norm(source.ln_2)
        self.widen = _linear(mlp.c_fc.weight * (1.01 if bug == "weight" else 1), mlp.c_fc.bias)
        self.bend = nn.GELU("none" if bug == "gelu" else "tanh")
        self.narrow = _linear(mlp.c_proj.weight, mlp.c_proj.bias)

    def forward(self, stream):
        normed = self.before(stream)
        heads = [part(normed).unflatten(2, (HEADS, -1)).transpose(1, 2) for part in (self.query, self.key, self.value)]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, scale=self.scale)
        stream = stream + self.merge(mixed.transpose(1, 2).flatten(2))
        return stream + self.narrow(self.bend(self.widen(self.between(stream))))


class Port(nn.Module):
    def __init__(self, source, bug=None):
        super().__init__()
        body = source.transformer
        self.words = nn.Embedding.from_pretrained(body.wte.weight.detach().clone(), freeze=False)
        self.places = nn.Embedding.from_pretrained(body.wpe.weight.detach().clone(), freeze=False)
        self.stages = nn.Sequential(*(Stage(block, bug if i == SPOILED else None) for i, block in enumerate(body.h)))
        self.last = _norm(body.ln_f)

    def forward(self, ids):
        stream = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        return self.last(self.stages(stream)) @ self.words.weight.T


# Each bug, with the first module of the port whose output it changes, and that module in the reference.
BUGS = {
    "eps": ("stages.2.before", "transformer.h.2.ln_1"),
    "scale": ("stages.2.merge", "transformer.h.2.attn.c_proj"),
    "transpose": ("stages.2.merge", "transformer.h.2.attn.c_proj"),
    "weight": ("stages.2.widen", "transformer.h.2.mlp.c_fc"),
    "gelu": ("stages.2.bend", "transformer.h.2.mlp.act"),
}
