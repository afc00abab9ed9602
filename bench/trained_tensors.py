"""Trains a model on real text, and saves its tensors for codec_bench.cc."""

from collections.abc import Iterable
from pathlib import Path
from pydoc_data.topics import topics

import torch

import workloads

TRAINING_STEPS = 400
KEPT_STEPS = 32  # Two keyframes, and all the differences after each.


def save_trained_tensors(directory: Path) -> tuple[float, float]:
    """Returns the first and the last loss."""
    run = workloads.gpt()
    text = torch.frombuffer(bytearray("".join(topics.values()).encode()), dtype=torch.uint8).long()

    def batch() -> tuple[torch.Tensor, torch.Tensor]:
        lines = text[torch.randint(len(text) - 129, (4, 1)) + torch.arange(129)]
        return lines[:, :-1], lines[:, 1:]

    def save(case: str, tensors: Iterable[torch.Tensor], step: int = 0, dtype: str = "float32") -> None:
        (directory / case).mkdir(exist_ok=True)
        for index, tensor in enumerate(tensors):
            raw = tensor.detach().to(getattr(torch, dtype)).contiguous().view(torch.uint8).numpy()
            raw.tofile(directory / case / f"{step:04}-{index:04}.{dtype}")

    run.batch = batch
    losses = [run.step().item() for _ in range(TRAINING_STEPS)]
    for dtype in ("float32", "bfloat16"):
        save(f"{dtype} weights", run.model.parameters(), dtype=dtype)
    save("float32 gradients", (p.grad for p in run.model.parameters() if p.grad is not None))
    outputs: list[torch.Tensor] = []
    layers = [module for module in run.model.modules() if isinstance(module, torch.nn.Linear | torch.nn.GELU)]
    hooks = [layer.register_forward_hook(lambda _, __, output: outputs.append(output)) for layer in layers]
    run.step()
    save("float32 activations", outputs)
    for hook in hooks:
        hook.remove()
    for step in range(KEPT_STEPS):
        run.step()
        for dtype in ("float32", "bfloat16"):
            save(f"{dtype} weights, every step", run.model.parameters(), step, dtype)
    return losses[0], losses[-1]
