"""Hugging Face's trainers, on models of two layers."""

import harness
import tokenizers
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import LlamaForCausalLM, MixtralForCausalLM, Trainer
from trl import DPOTrainer, GRPOTrainer, SFTTrainer

WORDS = ["<pad>", "<end>", "times", "is", *map(str, range(50))]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}
PRODUCTS = [(a, b) for a in range(8) for b in range(8)]


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def llama():
    return LlamaForCausalLM(transformers.LlamaConfig(**SIZES))


def saved_llama():
    """TRL wants a model that has a folder."""
    llama().save_pretrained("llama")
    return LlamaForCausalLM.from_pretrained("llama")


def lora():
    return LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def rows(**columns):
    return Dataset.from_list(
        [{key: text.format(a=a, b=b, c=a * b) for key, text in columns.items()} for a, b in PRODUCTS]
    )


def sft(settings):
    data = rows(prompt="{a} times {b} is", completion=" {c}")
    arguments = trl.SFTConfig(**settings, eval_strategy="steps", eval_steps=1, per_device_eval_batch_size=2)
    held_out = data.select(range(20))
    return SFTTrainer(saved_llama(), arguments, None, data, held_out, tokenizer(), peft_config=lora())


def dpo(settings):
    data = rows(prompt="{a} times {b} is", chosen=" {c}", rejected=" {a} {b}")
    model, reference = saved_llama(), LlamaForCausalLM.from_pretrained("llama")
    return DPOTrainer(model, reference, trl.DPOConfig(**settings), train_dataset=data, processing_class=tokenizer())


def grpo(settings):
    def reward(completions, **_):
        return [float(text.count("1")) for text in completions]

    lengths = {"max_completion_length": 12, "generation_kwargs": {"min_new_tokens": 12}}
    arguments = trl.GRPOConfig(**settings, **lengths, num_generations=2, beta=0.1)
    data = rows(prompt="{a} times {b} is")
    return GRPOTrainer(saved_llama(), reward, arguments, data, processing_class=tokenizer(), peft_config=lora())


def plain_trainer(model, settings, **more):
    data = [{"input_ids": row, "labels": row} for row in torch.randint(2, len(WORDS), (64, 12))]
    return Trainer(model, transformers.TrainingArguments(**settings, **more), train_dataset=data)


def mixtral(settings):
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, output_router_logits=True)
    return plain_trainer(MixtralForCausalLM(config), settings)


def compiled(settings):
    return plain_trainer(llama(), settings, torch_compile=True, torch_compile_backend="aot_eager")


def with_deepspeed(settings):
    automatic = ["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    config = harness.deepspeed_config(2, zero_allow_untested_optimizer=True, **dict.fromkeys(automatic, "auto"))
    return plain_trainer(llama(), settings | {"use_cpu": False}, deepspeed=config, ddp_backend="gloo")


def train(run):
    if harness.WORLD > 1:
        run.join_ranks()
    settings = {"output_dir": f"out-{run.scenario}", "max_steps": harness.STEPS, "learning_rate": 1e-2}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_grad_norm": 0.2}
    settings |= {"logging_steps": 1, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    trainer = globals()[run.variant](settings | {"use_cpu": True, "bf16": False, "optim": "adamw_torch"})
    layer = next(module for name, module in trainer.model.named_modules() if name.endswith("layers.1.self_attn.o_proj"))
    for callback in run.callbacks("huggingface"):
        trainer.add_callback(callback)
    if run.variant == "with_deepspeed":

        class Noting(transformers.TrainerCallback):
            def on_train_begin(self, *args, **kwargs):
                run.note_norms_of_engine(trainer.model_wrapped, trainer.model)

        trainer.add_callback(Noting())
    else:
        run.note_norms_at_updates(trainer.model.named_parameters())
    run.plant(layer, updates_per_step=2 if run.variant == "with_deepspeed" else 1)  # ZeRO steps each of two groups.
    trainer.train()
    run.report["numbers"].clear()
    for entry in (entry for entry in trainer.state.log_history if "loss" in entry):
        for ours, theirs in {"loss": "loss", "lr": "learning_rate", "grad_norm": "grad_norm"}.items():
            run.note(ours, entry[theirs])
    run.finish(trainer.model.parameters())


harness.main(train)
