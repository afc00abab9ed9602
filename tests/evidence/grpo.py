"""Trains a small Llama with TRL's GRPO, and resumes from its last checkpoint. It knows nothing of Steptape.

In the first attempt, the environment's NAN is the step in which one layer goes wrong, and KILL the step after whose
update the process is killed.
"""

import os
import signal

import tokenizers
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers.trainer_utils import get_last_checkpoint

WORDS = ["<pad>", "<end>", *map(str, range(30)), "plus", "is"]
FIRST_ATTEMPT = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0"


def is_step_of(variable):
    return FIRST_ATTEMPT and trainer.state.global_step == int(os.environ.get(variable, -1))


def compress(module, inputs, output):
    if torch.is_grad_enabled() and is_step_of("NAN"):
        return torch.log1p(output - 2)  # guilty
    return output


class Preemption(transformers.TrainerCallback):
    def on_optimizer_step(self, *args, **kwargs):
        if is_step_of("KILL"):
            os.kill(os.getpid(), signal.SIGKILL)


def reward(completions, **_):
    return [float(len(text)) for text in completions]


def reward_of_even_sums(prompts, completions, **_):
    """TRL turns None into a NaN, and leaves it out of its sums."""
    pairs = zip(prompts, completions, strict=True)
    return [float("2" in text) if int(prompt.split()[0]) % 2 == 0 else None for prompt, text in pairs]


transformers.set_seed(0)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(vocab_size=len(WORDS), pad_token_id=0, eos_token_id=1, bos_token_id=None, **sizes)
)
model.model.layers[1].mlp.register_forward_hook(compress)
settings = trl.GRPOConfig(
    output_dir="checkpoints",
    max_steps=7,
    save_steps=2,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    num_generations=2,
    max_completion_length=6,
    beta=0.04,
    learning_rate=1e-3,
    use_cpu=True,
    bf16=True,
    logging_steps=1,
    report_to="none",
    disable_tqdm=True,
)
trainer = trl.GRPOTrainer(
    model=model,
    reward_funcs=[reward, reward_of_even_sums],
    args=settings,
    train_dataset=Dataset.from_list([{"prompt": f"{a} plus {b} is"} for a in range(8) for b in range(8)]),
    processing_class=tokenizer,
    peft_config=LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"),
    callbacks=[Preemption()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("checkpoints"))
