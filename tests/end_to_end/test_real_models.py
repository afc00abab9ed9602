"""Pretrained models compute the same bits when recorded, and a healthy fine-tune has no findings."""

import hashlib
import os

import pytest
import timm
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import steptape
from support.models import record
from support.reports import assert_clean

pytestmark = pytest.mark.slow

TEXTS = ["The recorder wrote down every step of the run.", "Nobody had to train it again.", "It went well."]


def distilgpt2():
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return model, lambda: model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss


def t5_small():
    batch = AutoTokenizer.from_pretrained("google-t5/t5-small")(TEXTS, padding=True, return_tensors="pt")
    model = AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
    return model, lambda: model(**batch, labels=batch.input_ids[:, :4].contiguous()).loss


def resnet18():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    return model, lambda: torch.nn.functional.cross_entropy(model(torch.randn(4, 3, 64, 64)), torch.arange(4))


def digest(tensors):
    return [hashlib.blake2b(tensor.detach().contiguous().numpy()).hexdigest() for tensor in tensors]


CASES = [(distilgpt2, False), (resnet18, False), (t5_small, False), (resnet18, True)]
if os.environ.get("STEPTAPE_THOROUGH"):  # Each takes a minute on a CPU without bfloat16 instructions.
    CASES += [(distilgpt2, True), (t5_small, True)]


@pytest.mark.parametrize(("make", "autocast"), CASES)
def test_the_same_bits_and_no_findings(path, make, autocast):
    def fine_tune(enabled):
        model, loss_of = make()
        torch.manual_seed(0)
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-4, fused=True), []
        with record(path, model, optimizer, keep=None, enabled=enabled) as rec:
            for _ in range(3):  # Enough for every finding that needs a symptom to last.
                optimizer.zero_grad()
                with torch.autocast("cpu", enabled=autocast):
                    losses.append(loss_of().float())
                losses[-1].backward()
                optimizer.step()
                rec.log("loss", losses[-1])
        return digest([*losses, *model.state_dict().values(), *(p.grad for p in model.parameters())])

    assert fine_tune(True) == fine_tune(False)
    trace = steptape.open(path)
    assert sum(op.op_type.startswith("aten::") for op in trace.step(2).ops) > 200
    assert_clean(trace.check())


def test_generate_makes_a_step_of_each_token(path):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = torch.tensor([[464, 3290]])
    expected = model.generate(prompt, max_new_tokens=4, do_sample=False)
    with record(path, model, keep="input.input_ids") as rec, rec.tags(request="r1"):
        assert torch.equal(model.generate(prompt, max_new_tokens=4, do_sample=False), expected)
    trace = steptape.open(path)
    assert [trace.tensor("input.input_ids", step).values()[0, -1] for step in trace.steps] == expected[0, 1:-1].tolist()
    assert (trace.step(3).tags, trace.check().hits) == ({"request": "r1"}, [])
