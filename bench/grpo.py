"""What recording adds to a step of TRL's GRPO on SmolLM2-135M with LoRA. As a script, it trains and prints JSON."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 320


class Cost(NamedTuple):
    plain_bytes: int
    added_bytes: int
    trace_bytes: int
    verdict: str
    gradients: int  # In the last step.
    trainable: int


def of_one_step(directory: Path, command: Path) -> Cost:
    [packages] = Path(os.environ["STEPTAPE_STACKS"]).glob("lib/python*/site-packages")
    variables = os.environ | {"PYTHONPATH": str(packages)}

    def run(*prefix: str | Path) -> dict[str, int]:
        printed = subprocess.check_output([*prefix, sys.executable, __file__], cwd=directory, env=variables)
        return dict(json.loads(printed.splitlines()[-1]))

    def ask(*arguments: str) -> bytes:
        return subprocess.run([command, *arguments, "--json"], cwd=directory, stdout=subprocess.PIPE).stdout

    plain, recorded = run(), run(command, "record", "-o", "trace", "--")
    return Cost(
        plain["peak_bytes"],
        recorded["peak_bytes"] - plain["peak_bytes"],
        sum(file.stat().st_size for file in (directory / "trace").iterdir()),
        json.loads(ask("check", "trace"))["verdict"],
        len(json.loads(ask("show", "trace", "gradients"))["tensors"]),
        plain["trainable"],
    )


def train() -> None:
    import peft
    import torch
    import transformers
    from datasets import Dataset
    from trl.trainer.grpo_config import GRPOConfig
    from trl.trainer.grpo_trainer import GRPOTrainer

    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    settings: dict[str, Any] = {
        "output_dir": "out",
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
    }
    settings |= {"bf16": True, "use_cpu": True, "gradient_checkpointing": True}
    settings |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    settings |= {"max_completion_length": NEW_TOKENS, "generation_kwargs": {"min_new_tokens": NEW_TOKENS}}

    def length(completions: list[str], **_: object) -> list[float | None]:
        return [float(len(text)) for text in completions]

    trainer: Any = GRPOTrainer(
        model,
        length,
        GRPOConfig(**settings, max_steps=1, num_generations=2, beta=0.04),
        Dataset.from_list([{"prompt": f"What is {n} times {n + 3}?"} for n in range(64)]),
        processing_class=transformers.AutoTokenizer.from_pretrained(MODEL),
        peft_config=peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    )
    trainer.train()
    measured = {
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "trainable": sum(parameter.requires_grad for parameter in trainer.model.parameters()),
    }
    print(json.dumps(measured))


if __name__ == "__main__":
    train()
