"""Healthy runs with unusual ways from a loss to an update: accumulation, several passes, schedules and precision."""

import math

import torch
from loops import adamw, chosen, cross_entropy, fit, log, sgd, start, update
from networks import GPT, cnn, mlp
from samples import batches, loader, passages, pictures, table
from torch import nn
from torch.optim import lr_scheduler


def accumulation():
    """A GPT adds up the gradients of 4 batches for each update."""
    model = GPT(dropout=0.1)
    optimizer = adamw(model)
    for number, (ids, labels) in enumerate(passages(160, count=4), 1):
        loss = cross_entropy(model(ids), labels)
        (loss / 4).backward()
        log(loss)
        if number % 4 == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def uneven_accumulation():
    """Gradients add up over 4 batches, but each epoch's last group has only one small batch."""
    model, data = mlp(), loader(table(520), size=16)
    optimizer = sgd(model, lr=0.02)
    for _ in range(6):
        for number, (x, y) in enumerate(data, 1):
            loss = cross_entropy(model(x), y) / 4
            loss.backward()
            log(loss)
            if number % 4 == 0 or number == len(data):
                optimizer.step()
                model.zero_grad()


def zeroed_in_place():
    """Gradients are zeroed in place after each step, so their tensors live for the whole run."""
    model = cnn()
    optimizer = sgd(model)
    for x, y in batches(pictures()):
        loss = cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        log(loss)


def lbfgs():
    """L-BFGS calls a closure several times in each step, with a line search and a history that fills up."""
    (x, y), model = table(512, noise=2.5), mlp(width=16, activation=nn.Tanh)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, history_size=50, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y) + 1e-3 * sum(p.square().sum() for p in model.parameters())
        loss.backward()
        return loss

    for _ in range(30):
        log(optimizer.step(closure))


def sharpness_aware():
    """SAM passes each batch twice, the second time at weights that were moved uphill."""
    model = cnn()
    optimizer, parameters = sgd(model), list(model.parameters())
    for x, y in batches(pictures()):
        loss = cross_entropy(model(x), y)
        loss.backward()
        with torch.no_grad():
            scale = 0.05 / (nn.utils.get_total_norm([p.grad for p in parameters]) + 1e-12)
            moves = [p.grad * scale for p in parameters]
            torch._foreach_add_(parameters, moves)
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        with torch.no_grad():
            torch._foreach_sub_(parameters, moves)
        optimizer.step()
        optimizer.zero_grad()
        log(loss)


def _adversaries(lr, betas):
    models = mlp(8, 16), mlp(16, 1, activation=lambda: nn.LeakyReLU(0.2))
    return *models, *(torch.optim.Adam(model.parameters(), lr, betas) for model in models)


def gan():
    """A GAN's players take turns, and the generator's backward pass leaves gradients in the discriminator."""
    generator, discriminator, generator_optimizer, discriminator_optimizer = _adversaries(5e-4, (0.5, 0.999))
    ones, zeros, criterion = torch.ones(32, 1), torch.zeros(32, 1), nn.BCEWithLogitsLoss()
    for real, _ in batches(table(noise=0.5)):
        fake = generator(torch.randn(32, 8))
        discriminator.zero_grad()
        criterion(discriminator(real), ones).backward()
        criterion(discriminator(fake.detach()), zeros).backward()
        discriminator_optimizer.step()
        update(generator_optimizer, criterion(discriminator(fake), ones))


def wgan_gp():
    """A WGAN's critic takes 5 steps with a gradient penalty for each of the generator's."""
    generator, critic, generator_optimizer, critic_optimizer = _adversaries(1e-3, (0.0, 0.9))
    for number, (real, _) in enumerate(batches(table(3840, noise=0.5)), 1):
        fake = generator(torch.randn(32, 8)).detach()
        between = torch.lerp(real, fake, torch.rand(32, 1)).requires_grad_()
        (slopes,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slopes.norm(dim=1) - 1).square().mean()
        update(critic_optimizer, critic(fake).mean() - critic(real).mean() + 10 * penalty)
        if number % 5 == 0:
            update(generator_optimizer, -critic(generator(torch.randn(32, 8))).mean(), logged=False)


def warm_up_and_decay():
    """The rate rises from 0 for 30 steps, and a cosine takes it back to 0 for the last 5."""
    model = GPT()
    optimizer = adamw(model)

    def factor(step):
        return step / 30 if step < 30 else (1 + math.cos(math.pi * min(1, (step - 30) / 65))) / 2

    fit(model, optimizer, passages(100), lr_scheduler.LambdaLR(optimizer, factor), clip=1.0)


def group_held_at_zero():
    """The backbone's parameter group has a rate of 0 for the first 40 steps, while the head settles."""
    model = mlp()
    optimizer = torch.optim.AdamW([{"params": part.parameters()} for part in (model[:-1], model[-1])], 3e-3)
    schedule = lr_scheduler.LambdaLR(optimizer, [lambda step: 0.3 * (step >= 40), lambda _: 1.0])
    fit(model, optimizer, batches(table(3200)), schedule)


def cosine_restarts():
    """The rate falls almost to 0 and jumps back, after 20 steps and after 40 more."""
    model = cnn()
    optimizer = sgd(model, lr=0.1)
    fit(model, optimizer, batches(pictures(), epochs=2), lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 20, 2))


def grad_scaler():
    """Under float16 autocast, a GradScaler keeps raising its scale and skips the steps that overflow."""
    model, scaler = mlp(), torch.amp.GradScaler("cpu", growth_interval=15)
    optimizer = adamw(model)
    for x, y in batches(table(), epochs=2):
        with torch.autocast("cpu", torch.float16):
            loss = cross_entropy(model(x), y)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        log(loss)
    print(f"last scale {scaler.get_scale()}")


def bfloat16_autocast():
    """A GPT keeps float32 weights and computes in bfloat16."""
    model = GPT(dropout=0.1)
    fit(torch.autocast("cpu", torch.bfloat16)(model), adamw(model), passages(60), clip=1.0)


def bfloat16_weights():
    """A GPT is all bfloat16, with a rate high enough to move even the norms' weights of 1."""
    model = GPT().bfloat16()
    fit(model, adamw(model, lr=0.01), passages(80), clip=1.0)


def compiled():
    """A model with dropout is compiled by aot_eager, and again for each epoch's smaller last batch."""
    model = torch.compile(mlp(dropout=0.1), backend="aot_eager")
    fit(model, adamw(model), batches(table(1000), epochs=2))


if __name__ == "__main__":
    start(chosen(globals()))
