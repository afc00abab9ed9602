"""Hugging Face's GPT-2 and Llama, and a port of GPT-2 in which a bug can be planted."""

import math

import torch
import transformers
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HEADS = 80, 32, 4
GUILTY_LAYER = 1


def trained_looking(model):
    """Zero biases and unit gains would hide bugs."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 20
    return model.eval()


def gpt2():
    torch.manual_seed(1)
    sizes = {"vocab_size": VOCABULARY, "n_embd": WIDTH, "n_head": HEADS, "n_layer": 3, "n_positions": 24}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, attn_implementation="eager")
    return trained_looking(transformers.GPT2LMHeadModel(config))


def llama(attention="sdpa", **more):
    torch.manual_seed(2)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 3}
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": 2, "attn_implementation": attention}
    return trained_looking(transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, **more)))


def text(*shape):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(3))


def logits_and_gradients(model, ids, autocast=None):
    def call():
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            logits = model(ids)
        logits = logits if isinstance(logits, torch.Tensor) else logits.logits
        functional.cross_entropy(logits[:, :-1].float().mT, ids[:, 1:]).backward()
        return logits

    return call


def tanh_gelu(x, root):
    return x / 2 * (1 + torch.tanh(root * (x + 0.044715 * x * x * x)))


class Layer(nn.Module):
    """Its weights are transposed, its projections split, and its attention is fused."""

    def __init__(self, bug):
        super().__init__()
        self.bug = bug
        self.norm_a, self.norm_b = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH, eps=1e-6 if bug == "eps" else 1e-5)
        self.query, self.key, self.value, self.merge = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.expand, self.contract = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def weights_from(self, block):
        fused = block.attn.c_attn
        pairs = {"merge": block.attn.c_proj, "expand": block.mlp.c_fc, "contract": block.mlp.c_proj}
        state = {"norm_a": (block.ln_1.weight, block.ln_1.bias), "norm_b": (block.ln_2.weight, block.ln_2.bias)}
        state |= {name: (conv.weight.T, conv.bias) for name, conv in pairs.items()}
        state |= zip(
            ("query", "key", "value"), zip(fused.weight.T.chunk(3), fused.bias.chunk(3), strict=True), strict=True
        )
        if self.bug == "not transposed":
            state["merge"] = block.attn.c_proj.weight, block.attn.c_proj.bias
        if self.bug == "permuted heads":
            state["key"] = state["key"][0].roll(WIDTH // HEADS, 0), state["key"][1]
        self.load_state_dict(
            {f"{name}.{part}": pair[n] for name, pair in state.items() for n, part in enumerate(("weight", "bias"))}
        )

    def forward(self, x):
        normed = self.norm_a(x)
        heads = [each(normed).unflatten(2, (HEADS, -1)).transpose(1, 2) for each in (self.query, self.key, self.value)]
        scale = 1.0 if self.bug == "no scale" else None
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True, scale=scale)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        normed = self.norm_b(x)
        hidden = self.expand(normed)
        if self.bug == "tensor constant":
            hidden = tanh_gelu(hidden, torch.tensor(math.sqrt(2 / math.pi)))
        elif self.bug == "typed constant":
            hidden = tanh_gelu(hidden, 0.79788456)
        else:
            hidden = functional.gelu(hidden, approximate="none" if self.bug == "erf" else "tanh")
        return x + self.contract(hidden)


class Port(nn.Module):
    def __init__(self, original, bug=None):
        super().__init__()
        body = original.transformer
        self.tokens, self.positions = (nn.Parameter(table.weight.detach().clone()) for table in (body.wte, body.wpe))
        self.layers = nn.Sequential(*(Layer(bug if n == GUILTY_LAYER else None) for n in range(len(body.h))))
        self.last = nn.LayerNorm(WIDTH)
        self.last.load_state_dict(body.ln_f.state_dict())
        for layer, block in zip(self.layers, body.h, strict=True):
            layer.weights_from(block)

    def forward(self, ids):
        x = functional.embedding(ids, self.tokens) + self.positions[: ids.shape[1]]
        return functional.linear(self.last(self.layers(x)), self.tokens)
