"""Healthy runs that use eval() on purpose, or that compute their activations twice."""

import functools

import torch
import torch.nn.functional as F
from loops import adamw, chosen, cross_entropy, fit, sgd, start, update, validate
from networks import GPT, cnn, convolution, llama, mlp
from samples import batches, loader, passages, pictures, table
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts


def frozen_batch_norm():
    """After an epoch, batch norm is frozen in eval() while the rest goes on training with dropout."""
    model, data = cnn(), loader(pictures(1280))
    optimizer = sgd(model, lr=0.02)
    for epoch in range(3):
        model.train()
        for module in model.modules():
            if epoch and isinstance(module, nn.BatchNorm2d):
                module.eval().requires_grad_(False)
        fit(model, optimizer, data)
        validate(model, [pictures(128)])


def trains_in_eval():
    """A model is fine-tuned in eval() from the start, to keep dropout off and batch norm's statistics fixed."""
    model = cnn().eval()
    optimizer, data = adamw(model, lr=0.01), loader(pictures(1024))
    for _ in range(3):
        fit(model, optimizer, data)
        validate(model, [pictures(128)])


def validation():
    """A model is validated before training and after every 10 steps, and is switched back each time."""
    model, held_out = cnn(), loader(pictures(96), shuffle=False)
    optimizer = adamw(model, lr=0.01)
    for step, (x, y) in enumerate(batches(pictures(1024), epochs=3)):
        if step % 10 == 0:
            validate(model, held_out)
        update(optimizer, cross_entropy(model(x), y))


def frozen_teacher():
    """A teacher trains for an epoch, and then stays in eval() while a student learns from it."""
    teacher, student, data = mlp(width=128, dropout=0.2), mlp(width=32, dropout=0.1), loader(table())
    fit(teacher, adamw(teacher), data)
    teacher.eval().requires_grad_(False)
    optimizer = adamw(student)
    for x, y in data:
        logits = student(x)
        distance = F.kl_div((logits / 2).log_softmax(1), (teacher(x) / 2).softmax(1), reduction="batchmean")
        update(optimizer, 2 * distance + 0.5 * cross_entropy(logits, y))


def mean_teacher():
    """A moving average of the model stays in eval(), and gives it targets for unlabelled pictures."""
    from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

    model = cnn()
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9)).eval()
    optimizer = sgd(model)
    for x, y in batches(pictures(3200)):
        with torch.no_grad():
            targets = average(x[16:]).softmax(1)
        logits = model(x + 0.1 * torch.randn_like(x))
        update(optimizer, cross_entropy(logits[:16], y[:16]) + F.mse_loss(logits[16:].softmax(1), targets))
        average.update_parameters(model)
    validate(average, [pictures(128)])


def generate_samples():
    """A Llama pauses every 15 steps to sample from the same prompt with generate."""
    model, prompt = llama(), torch.tensor([list(b"The ")])
    optimizer = adamw(model)
    for step, (ids, _) in enumerate(passages(60), 1):
        update(optimizer, model(input_ids=ids, labels=ids).loss, clip=1.0)
        if step % 15 == 0:
            model.eval()
            sample = model.generate(prompt, do_sample=True, top_k=20, top_p=0.95, max_new_tokens=16)
            print(bytes(sample[0].tolist()))
            model.train()


class _VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = mlp(16, 8, dropout=0.05), mlp(4, 16)

    def forward(self, x):
        mean, log_variance = self.encoder(x).chunk(2, 1)
        decoded = self.decoder(mean + torch.randn_like(mean) * (log_variance / 2).exp())
        divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2
        return (F.mse_loss(decoded, x, reduction="sum") + divergence) / len(x)


def vae():
    """A VAE draws its latent noise in eval() too, and decodes samples after each epoch."""
    model, data, (held_out, _) = _VAE(), loader(table(800, noise=0.5)), table(128, noise=0.5)
    optimizer = adamw(model)
    for _ in range(5):
        model.train()
        for x, _ in data:
            update(optimizer, model(x))
        model.eval()
        with torch.no_grad():
            print(f"validation loss {model(held_out):.2f}, spread {model.decoder(torch.randn(64, 4)).std():.2f}")


class _Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.reentrant = reentrant
        self.layers = nn.Sequential(convolution(8, 8), nn.Dropout2d(0.1), convolution(8, 8), nn.Dropout(0.1))

    def forward(self, x):
        return x + checkpoint(self.layers, x, use_reentrant=self.reentrant)


def _fit_checkpointed_cnn(reentrant):
    stem, *rest = cnn()
    model = nn.Sequential(stem, _Checkpointed(reentrant), _Checkpointed(reentrant), *rest)
    fit(model, sgd(model), batches(pictures(960), size=16))


def reentrant_checkpoint():
    """Reentrant checkpoints recompute blocks with dropout and batch norm, whose statistics move twice."""
    _fit_checkpointed_cnn(reentrant=True)


def plain_checkpoint():
    """Checkpoints that are not reentrant recompute the same blocks, and stop early."""
    _fit_checkpointed_cnn(reentrant=False)


def selective_checkpoint():
    """A GPT with dropout keeps its matrix products and recomputes everything else."""

    def policy(_context, op, *_arguments, **_options):
        product = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        return CheckpointPolicy.MUST_SAVE if product else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    model = GPT(dropout=0.1, call=functools.partial(checkpoint, use_reentrant=False, context_fn=contexts))
    fit(model, adamw(model), passages(40))


if __name__ == "__main__":
    start(chosen(globals()))
