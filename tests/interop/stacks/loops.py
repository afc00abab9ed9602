"""Stable-Baselines3's PPO, a diffusers loop with EMA weights and sampling, and a GAN."""

import copy

import harness
import torch
from diffusers import DDPMPipeline, DDPMScheduler, EMAModel, UNet2DModel
from stable_baselines3 import PPO
from torch import nn
from torch.nn import functional


def ppo(run):
    class Noting(PPO):
        def train(self):
            super().train()
            run.note("loss", self.logger.name_to_value["train/loss"])
            run.note("lr", self.logger.name_to_value["train/learning_rate"])

    # One update for each rollout, so that the library logs every step.
    settings = {"n_steps": 32, "batch_size": 32, "n_epochs": 1, "learning_rate": lambda left: 1e-3 * (1 + left)}
    agent = Noting("MlpPolicy", "CartPole-v1", seed=0, device="cpu", **settings)
    run.note_norms_at_updates(agent.policy.named_parameters())
    run.plant(agent.policy.mlp_extractor.policy_net[0])
    agent.learn(32 * harness.STEPS)
    run.finish(agent.policy.parameters())


def diffusion(run):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    unet = UNet2DModel(8, 1, 1, layers_per_block=1, norm_num_groups=2, add_attention=False, **blocks)
    noise_schedule, ema = DDPMScheduler(20), EMAModel(unet.parameters())
    optimizer = torch.optim.AdamW(unet.parameters(), lr=1e-3)
    run.note_norms_at_updates(unet.named_parameters())
    run.plant(unet.conv_in)
    for _ in range(harness.STEPS):
        images, noise, times = torch.rand(4, 1, 8, 8), torch.randn(4, 1, 8, 8), torch.randint(20, (4,))
        loss = functional.mse_loss(unet(noise_schedule.add_noise(images, noise, times), times).sample, noise)
        loss.backward()
        run.note("grad_norm", nn.utils.clip_grad_norm_(unet.parameters(), 0.5))
        optimizer.step()
        optimizer.zero_grad()
        run.note("loss", loss.item())
        run.note("lr", optimizer.param_groups[0]["lr"])
        run.note("conv_in.weight", unet.conv_in.weight.detach().max())
        ema.step(unet.parameters())
        ema.store(unet.parameters())
        ema.copy_to(unet.parameters())
        pipeline = DDPMPipeline(unet, noise_schedule)
        pipeline.set_progress_bar_config(disable=True)
        pipeline(generator=torch.Generator().manual_seed(0), num_inference_steps=10, output_type="np")
        ema.restore(unet.parameters())
    run.finish(unet.parameters())


def gan(run):
    critic, generator = (nn.Sequential(nn.Linear(2, 9), nn.ELU(), nn.Linear(9, width)) for width in (1, 2))
    averaged = copy.deepcopy(generator).requires_grad_(False).eval()
    critic_optimizer = torch.optim.Adam(critic.parameters(), lr=2e-3)
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=1e-3)
    run.note_norms_at_updates([*critic.named_parameters("critic"), *generator.named_parameters("generator")])
    run.plant(critic[0], averaged[0], updates_per_step=2)
    for _ in range(harness.STEPS):
        real, fake = torch.randn(8, 2) + 3, generator(torch.randn(8, 2))
        critic_optimizer.zero_grad()
        losses = [functional.softplus(-critic(real)).mean(), functional.softplus(critic(fake.detach())).mean()]
        for loss in losses:
            loss.backward()
        critic_optimizer.step()
        generator_optimizer.zero_grad()
        (fooling := functional.softplus(-critic(fake)).mean()).backward()
        generator_optimizer.step()
        for name, value in {"loss": sum(losses).item(), "loss1": fooling.item(), "lr": 2e-3, "lr1": 1e-3}.items():
            run.note(name, value)
        with torch.no_grad():
            for mean, parameter in zip(averaged.parameters(), generator.parameters(), strict=True):
                mean.lerp_(parameter, 0.1)
            for _ in range(10):
                averaged(torch.ones(1, 2))
    run.report["norms"] = [a | b for a, b in zip(run.report["norms"][::2], run.report["norms"][1::2], strict=True)]
    run.finish([*critic.parameters(), *generator.parameters(), *averaged.parameters()])


harness.main(lambda run: globals()[run.variant](run))
