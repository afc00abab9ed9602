"""Healthy runs in which part of the model gets no gradient, or a zero one, for a while or for good."""

import torch
import torch.nn.functional as F
from loops import adamw, chosen, cross_entropy, fit, start, update
from networks import GPT, llama, mlp
from samples import VOCABULARY, batches, loader, passages, table
from torch import nn
from torch.optim import lr_scheduler


def frozen_backbone():
    """A new head trains on a frozen backbone, whose parameters are still given to the optimizer."""
    model = mlp(width=128)
    model[:-1].requires_grad_(False)
    fit(model, adamw(model), batches(table()))


def unused_pooler():
    """A BERT learns masked characters, and its pooler is never part of the loss."""
    from transformers import BertConfig, BertModel

    config = BertConfig(vocab_size=VOCABULARY, hidden_size=32, num_hidden_layers=2, num_attention_heads=2)
    config.intermediate_size, config.max_position_embeddings = 64, 32
    bert, head = BertModel(config), nn.Linear(32, VOCABULARY)
    optimizer = adamw(bert, head)
    for ids, _ in passages(60):
        hidden = torch.rand(ids.shape) < 0.15
        states = bert(ids.masked_fill(hidden, 1), attention_mask=torch.ones_like(ids)).last_hidden_state
        update(optimizer, cross_entropy(head(states), ids.masked_fill(~hidden, -100)), clip=1.0)


class _Heads(nn.Module):
    def __init__(self, **sizes):
        super().__init__()
        self.trunk = mlp()[:-1]
        self.heads = nn.ModuleDict({name: nn.Linear(64, size) for name, size in sizes.items()})

    def forward(self, x, *names):
        features = self.trunk(x)
        return [self.heads[name](features) for name in names]


def unused_head():
    """A model keeps the head of its pretraining, which fine-tuning never calls."""
    model = _Heads(pretraining=16, classes=4)
    fit(lambda x: model(x, "classes")[0], adamw(model), batches(table()))


def heads_take_turns():
    """Three tasks share a trunk, and each trains its own head for 12 steps in turn."""
    model = _Heads(classes=4, parity=2, sign=2)
    optimizer = adamw(model)
    for step, (x, y) in enumerate(batches(table(), epochs=2)):
        task, labels = [("classes", y), ("parity", y % 2), ("sign", (x[:, 0] > 0).long())][step // 12 % 3]
        update(optimizer, cross_entropy(*model(x, task), labels))


def late_branch():
    """An auxiliary decoder joins the loss at step 70, with a weight that rises from 0."""
    model = _Heads(classes=4, decoder=16)
    optimizer = adamw(model)
    for step, (x, y) in enumerate(batches(table(), epochs=2)):
        logits, decoded = model(x, "classes", "decoder")
        loss = cross_entropy(logits, y)
        if step >= 70:
            loss = loss + 0.1 * min(1, (step - 70) / 30) * F.mse_loss(decoded, x)
        update(optimizer, loss)


def gradual_unfreezing():
    """Each epoch unfreezes one more layer, from the head down."""
    model, data = mlp().requires_grad_(False), loader(table(1024))
    optimizer = adamw(model)
    for layer in (model[4], model[2], model[0]):
        layer.requires_grad_(True)
        fit(model, optimizer, data)


def layer_drop():
    """A GPT skips each of its blocks in three steps out of ten."""
    model = GPT(depth=4, call=lambda block, x: x if block.training and torch.rand(()) < 0.3 else block(x))
    fit(model, adamw(model), passages(80))


def stochastic_depth():
    """A dropped block is multiplied by zero for the whole batch, so its gradients are zeros in that step."""

    def drop_path(block, x):
        kept = torch.empty(1, 1, 1).bernoulli_(0.7) / 0.7
        return x + kept * (block(x) - x)

    model = GPT(depth=3, call=drop_path)
    fit(model, adamw(model), passages(70), clip=1.0)


def lora():
    """PEFT's LoRA starts with B at zero, so A has a zero gradient until the warm-up has moved B."""
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=4, lora_alpha=16, lora_dropout=0.05, target_modules=["q_proj", "v_proj", "down_proj"])
    model = get_peft_model(llama(), config).train()
    optimizer = adamw(model, lr=5e-3)
    schedule = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 10))
    fit(lambda ids: model(input_ids=ids).logits, optimizer, passages(50), schedule, clip=1.0)


class _Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch, self.gate = mlp(32, 32, activation=nn.SiLU), nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x + self.gate.tanh() * self.branch(x)


def zero_gates():
    """Residual gates and the output layer all start at zero, so gradients reach the branches only in step 3."""
    model = nn.Sequential(nn.Linear(16, 32), _Gated(), _Gated(), _Gated(), nn.Linear(32, 4))
    for parameter in model[-1].parameters():
        nn.init.zeros_(parameter)
    fit(model, adamw(model, lr=1e-3), batches(table(), epochs=2))


class _Experts(nn.Module):
    def __init__(self, count=8):
        super().__init__()
        self.router = nn.Linear(32, count, bias=False)
        self.experts = nn.ModuleList(mlp(32, 32, 32, activation=nn.GELU) for _ in range(count))

    def forward(self, x):
        chances = self.router(x).softmax(-1)
        weights, choices = chances.topk(2)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(choices == number)
            if len(rows):
                mixed.index_add_(0, rows, weights[rows, slots, None] * expert(x[rows]))
        shares = choices.flatten().bincount(minlength=len(self.experts)) / choices.numel()
        return x + mixed, len(self.experts) * (shares * chances.mean(0)).sum()


def mixture_of_experts():
    """Eight balanced experts share batches of 8 tokens, so one of them often gets none."""
    model = nn.ModuleDict({"stem": nn.Linear(16, 32), "mixture": _Experts(), "head": nn.Linear(32, 4)})
    optimizer = adamw(model)
    for x, y in batches(table(960, noise=2.0), size=8):
        features, imbalance = model.mixture(model.stem(x))
        update(optimizer, cross_entropy(model.head(features), y) + 0.1 * imbalance)


def sparse_embeddings():
    """SparseAdam updates only the few rows of a large table that each batch looks up."""
    model = nn.Sequential(nn.Embedding(4096, 16, sparse=True), nn.Flatten(), mlp(64, VOCABULARY))
    sparse, dense = torch.optim.SparseAdam(model[0].parameters(), 0.02), adamw(model[2])
    for ids, following in passages(100, count=64, length=5):
        pairs = (ids[:, :-1] * 131 + ids[:, 1:]) % 4096
        sparse.zero_grad()
        update(dense, cross_entropy(model(pairs), following[:, -1]))
        sparse.step()


if __name__ == "__main__":
    start(chosen(globals()))
