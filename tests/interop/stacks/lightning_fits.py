"""Lightning on two ranks, with DDP or with DeepSpeed."""

import harness
import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy
from torch import nn


class DeepSpeedOnCpu(DeepSpeedStrategy):
    """Lightning refuses DeepSpeed without CUDA GPUs. This leaves out its checks, and gives the CPU a number."""

    @property
    def root_device(self):
        return torch.device("cpu", 0)

    def setup_environment(self):
        DDPStrategy.setup_environment(self)

    def setup_distributed(self):
        self.set_world_ranks()
        self._init_deepspeed_distributed()


class Regression(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.losses = run, []
        self.net = nn.Sequential(nn.Linear(6, 11), nn.GELU(), nn.Linear(11, 3))

    def training_step(self, batch, index):
        loss = (self.net(batch) - batch[:, :3]).square().mean()
        self.losses.append(loss.item())
        if len(self.losses) == self.trainer.accumulate_grad_batches:
            self.run.note("loss", sum(self.losses) / len(self.losses))
            self.run.note("lr", self.trainer.optimizers[0].param_groups[0]["lr"])
            self.losses.clear()
        return loss

    def validation_step(self, batch, index):
        self.net(batch)

    def on_train_start(self):
        if self.run.variant == "deepspeed":
            self.run.note_norms_of_engine(self.trainer.strategy.model, self)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01)
        decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": decay, "interval": "step"}}


def train(run):
    run.join_ranks()
    model = Regression(run)
    if run.variant == "deepspeed":
        config = harness.deepspeed_config(3, train_micro_batch_size_per_gpu=4, zero_allow_untested_optimizer=True)
        strategy = DeepSpeedOnCpu(config=config, process_group_backend="gloo")
    else:
        strategy = DDPStrategy(process_group_backend="gloo")
        run.note_norms_at_updates(model.named_parameters())
    run.plant(model.net[0])
    loader = torch.utils.data.DataLoader(torch.randn(128, 6), batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=harness.WORLD,
        strategy=strategy,
        max_steps=harness.STEPS,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        val_check_interval=2,
        callbacks=run.callbacks("lightning"),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader, loader)
    assert trainer.global_step == harness.STEPS
    run.finish(model.parameters())


harness.main(train)
