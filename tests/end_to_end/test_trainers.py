"""The callbacks, in the real trainers."""

import lightning
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import steptape
from steptape.torch import huggingface
from steptape.torch.lightning import SteptapeCallback
from support.models import module_names

pytestmark = pytest.mark.slow


def test_hugging_face_with_accumulation_evaluation_and_a_resume(path, tmp_path):
    def train(steps, **options):
        torch.manual_seed(0)
        config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (32, 8))]
        arguments = transformers.TrainingArguments(
            tmp_path / "out",
            max_steps=steps,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            logging_steps=1,
            report_to=[],
            use_cpu=True,
            disable_tqdm=True,
        )
        callback = huggingface.SteptapeCallback(path, keep="parameters", strict=True)
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=[callback]
        )
        trainer.train(**options)
        return trainer

    train(3)
    trainer = train(5, resume_from_checkpoint=str(tmp_path / "out/checkpoint-2"))
    trace = steptape.open(path)
    assert [attempt.steps for attempt in trace.attempts] == [[0, 1, 2], [2, 3, 4]]
    assert module_names(trace, 4).count("GPT2LMHeadModel") == 2
    logged = {key: value for entry in trainer.state.log_history if entry["step"] == 4 for key, value in entry.items()}
    assert [trace.tensor(name, 3).values() for name in ("loss_mean", "eval_loss")] == [
        logged["loss"],
        logged["eval_loss"],
    ]
    assert sum(tensor.values() for tensor in trace.tensors(3, "loss")) == pytest.approx(logged["loss"])
    np.testing.assert_array_equal(
        trace.tensor("transformer.wte.weight", 4).values(), trainer.model.lm_head.weight.detach()
    )
    assert trace.check().hits == []


class Regression(lightning.LightningModule):
    def __init__(self, fail_at=None):
        super().__init__()
        self.layer, self.losses, self.fail_at = nn.Linear(2, 1), [], fail_at

    def training_step(self, batch, index):
        self.losses.append((self.layer(batch) - 1).square().mean())
        if index == self.fail_at:
            raise RuntimeError("broken")
        return self.losses[-1]

    def validation_step(self, batch, index):
        self.layer(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def fit(path, model, **options):
    loader = torch.utils.data.DataLoader(torch.randn(8, 2), batch_size=2)
    callbacks = [SteptapeCallback(path, keep="*", strict=True)]
    trainer = lightning.Trainer(
        accelerator="cpu", logger=False, enable_checkpointing=False, callbacks=callbacks, **options
    )
    trainer.fit(model, loader, loader)


@pytest.mark.parametrize("batches", [1, 2])
def test_lightning(path, batches):
    fit(path, model := Regression(), max_epochs=2, accumulate_grad_batches=batches)
    trace = steptape.open(path)
    assert trace.steps == list(range(8 // batches))
    assert [tensor.values() for step in trace.steps for tensor in trace.tensors(step, "mean-?")] == [
        loss.item() for loss in model.losses
    ]
    assert trace.tensor("loss", 1).values() == pytest.approx(sum(model.losses[batches : 2 * batches]).item() / batches)
    assert len(trace.tensors(1, "layer.weight.grad")) == batches
    np.testing.assert_array_equal(trace.tensor("layer.weight", trace.steps[-1]).values(), model.layer.weight.detach())


def test_an_exception_in_lightning_closes_the_trace(path):
    with pytest.raises(RuntimeError, match="broken"):
        fit(path, Regression(fail_at=2), max_epochs=1)
    trace = steptape.open(path)
    assert [trace.step(step).interrupted for step in trace.steps] == [False, False, True]
