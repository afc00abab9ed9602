"""ajbrock/BigGAN-PyTorch#25: the discriminator's gradients are not cleared between its steps.

Both optimizers are cleared once for each step of the generator, but the discriminator takes several steps in that time.
Each but the first also applies the gradients of those before. The right answer is the discriminator's stale gradients.
"""

import sys

import torch
from torch import nn
from torch.nn.functional import relu

torch.manual_seed(2)
generator = nn.Sequential(nn.Linear(6, 32), nn.LeakyReLU(0.2), nn.Linear(32, 8))
discriminator = nn.Sequential(nn.Linear(8, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1, bias=False))
g_optimizer = torch.optim.Adam(generator.parameters(), lr=5e-4, betas=(0.0, 0.999))
d_optimizer = torch.optim.Adam(discriminator.parameters(), lr=2e-3, betas=(0.0, 0.999))
mixing = torch.randn(8, 8) / 3

stale = 0
for _ in range(40):
    g_optimizer.zero_grad()
    d_optimizer.zero_grad()
    discriminator.requires_grad_(True)
    generator.requires_grad_(False)
    for _ in range(2):
        if "fixed" in sys.argv:
            d_optimizer.zero_grad()
        stale += any(p.grad is not None for p in discriminator.parameters())
        fake, real = generator(torch.randn(48, 6)), torch.randn(48, 8) @ mixing + 0.5
        on_fake, on_real = discriminator(torch.cat([fake, real])).chunk(2)
        d_loss = relu(1 + on_fake).mean() + relu(1 - on_real).mean()
        d_loss.backward()
        d_optimizer.step()

    discriminator.requires_grad_(False)
    generator.requires_grad_(True)
    (-discriminator(generator(torch.randn(48, 6))).mean()).backward()
    g_optimizer.step()
print(f"discriminator's loss {d_loss.item():.3f}, steps that began with old gradients: {stale}")
