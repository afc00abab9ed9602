"""DeepSpeed's own loop on two ranks. A variant is the stage of ZeRO, and perhaps a dtype."""

import deepspeed
import harness
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from torch import nn


def train(run):
    stage, _, narrow = run.variant.partition("-")
    dtype = {"": torch.float32, "bf16": torch.bfloat16}[narrow]
    config = harness.deepspeed_config(int(stage), train_micro_batch_size_per_gpu=4, gradient_accumulation_steps=2)
    config |= {"gradient_clipping": 0.1, "bf16": {"enabled": narrow == "bf16"}, "zero_allow_untested_optimizer": True}
    run.join_ranks()
    model = nn.Sequential(nn.Linear(5, 13), nn.LayerNorm(13), nn.GELU(), nn.Linear(13, 5))
    groups = [[p for p in model.parameters() if (p.dim() > 1) == decays] for decays in (True, False)]
    decayed = set(map(id, groups[0]))
    optimizer = torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=1e-3)
    decay = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=decay, config=config)[0]
    run.note_norms_of_engine(engine, model)
    run.plant(model[0], updates_per_step=2)
    torch.manual_seed(harness.RANK)
    for _ in range(harness.STEPS):
        run.note("lr", engine.get_lr()[0])
        losses = []
        for _ in range(2):
            x = torch.randn(4, 5)
            losses.append((engine(x.to(dtype)).float() - x).square().mean())
            engine.backward(losses[-1])
            engine.step()
        run.note("loss", sum(losses).item() / 2)
    assert engine.global_steps == harness.STEPS
    run.report["wholes"] = {
        f"{name}.{suffix}": whole.double().norm().item()
        for name, parameter in model.named_parameters()
        # Under ZeRO 2, DeepSpeed can gather only the state of the first group.
        for suffix, whole in [("master", safe_get_full_fp32_param(parameter))]
        + ([("opt.exp_avg", safe_get_full_optimizer_state(parameter, "exp_avg"))] if id(parameter) in decayed else [])
    }
    run.finish(model.parameters())


harness.main(train)
