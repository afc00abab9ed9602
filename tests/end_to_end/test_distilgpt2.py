"""distilgpt2, with its real weights, is fine-tuned, recorded and stepped through in the real MindInsight server."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import steptape
import steptape.torch
import workloads
from support.mindinsight import hits_of_check
from support.reports import assert_clean

pytestmark = pytest.mark.slow

MODEL = "distilbert/distilgpt2"
TEXT = "The recorder wrote down every step, so that nobody had to train the model again to see where it went wrong."
WEIGHT, ACTIVATION, GRADIENT = (
    "transformer.h.2.attn.c_proj.weight",
    "transformer.h.2.mlp.act",
    "transformer.ln_f.bias.grad",
)


@dataclass
class Run:
    path: Path
    losses: list
    seen: list  # For each step, what PyTorch itself held.
    parameters: dict


def fine_tune(path, *, enabled):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    tokens = AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses, seen = [], []
    model.get_submodule(ACTIVATION).register_forward_hook(
        lambda *call: seen.append({ACTIVATION: call[2].detach().clone()})
    )
    with steptape.torch.record(
        path,
        model,
        optimizer,
        level="modules",
        keep=[WEIGHT, ACTIVATION, GRADIENT],
        shadow="1GiB",
        strict=True,
        enabled=enabled,
    ) as rec:
        for _ in range(3):
            loss = model(input_ids=tokens, labels=tokens).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            rec.log("loss", loss)
            losses.append(loss.item())
            seen[-1] |= {
                WEIGHT: model.get_parameter(WEIGHT).detach().clone(),
                GRADIENT: model.transformer.ln_f.bias.grad.clone(),
            }
    return Run(path, losses, seen, dict(model.named_parameters()))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return fine_tune(tmp_path_factory.mktemp("distilgpt2") / "run", enabled=True)


def last_part(node):
    return node.rsplit("/", 1)[-1]


def test_at_level_modules_too_recording_changes_no_bit_and_check_is_silent(run):
    plain = fine_tune(run.path, enabled=False)
    assert run.losses == plain.losses
    assert run.losses[-1] < run.losses[0]
    assert all(torch.equal(value, plain.parameters[name]) for name, value in run.parameters.items())
    assert_clean(steptape.open(run.path).check())


def test_weights_gradients_and_activations_show_as_such(server, run):
    with server.replay(run.path) as session:
        assert set(map(last_part, session.search(category="weight"))) == set(run.parameters)
        assert set(map(last_part, session.search(category="gradient"))) == {f"{name}.grad" for name in run.parameters}
        assert set(map(last_part, session.search(category="activation"))) == {
            f"transformer.h.{i}.mlp.act" for i in range(6)
        }


def test_hits_equal_those_of_check(server, run):
    rules = [
        "tensor_too_large(max_gt=600)",
        "tensor_too_large(abs_mean_gt=0.02) on gradients",
        "tensor_change_too_large(abs_mean_update_ratio_gt=1e-3)",
        "tensor_too_small(min_lt=-5) on parameters",
    ]
    with server.replay(run.path) as session:
        session.watch("tensor_too_large", max_gt=600)
        session.watch("gradient_too_large", abs_mean_gt=0.02)
        session.watch("weight_change_too_large", abs_mean_update_ratio_gt=1e-3)
        for step in range(2):
            session.run_to_end_of_step()
            hits = session.hits_by(last_part)
            assert hits == hits_of_check(run.path, rules[:3], step)
            assert {watchpoint for watchpoint, _, _ in hits} == {1, 2, 3}
        session.watch("weight_too_small", min_lt=-5)
        session.recheck()
        assert session.hits_by(last_part) == hits_of_check(run.path, rules, 1) != hits


def test_values_equal_those_that_pytorch_held(server, run):
    with server.replay(run.path) as session:
        weight, activation, gradient = map(session.find, (WEIGHT, ACTIVATION, GRADIENT))
        session.run_steps()
        assert session.run_node(activation) == (2, activation)
        np.testing.assert_array_equal(session.values(activation, part="[0,:,:]"), run.seen[1][ACTIVATION][0])
        assert last_part(session.run_node()[1]) == "transformer.h.2.mlp.c_proj"
        assert session.run_steps() == (2, "")
        np.testing.assert_array_equal(session.values(gradient), run.seen[1][GRADIENT])
        np.testing.assert_array_equal(session.values(weight, part="[700:,:]"), run.seen[1][WEIGHT][700:])
        np.testing.assert_array_equal(session.values(weight, part="[700:,:]", prev=True), run.seen[0][WEIGHT][700:])

        assert session.run_steps() == (3, "")
        embedding = run.parameters["transformer.wte.weight"].detach().double()  # Its 154 MB were not kept.
        statistics = session.statistics(session.find("transformer.wte.weight"))
        assert (statistics["overall_count"], statistics["overall_min"]) == (embedding.numel(), embedding.min())
        assert statistics["overall_avg"] == pytest.approx(
            embedding.mean().item(), abs=1e-6 * embedding.abs().mean().item()
        )


def test_single_ops_show_in_the_debugger(server, path):
    workload = workloads.mlp()
    with steptape.torch.record(path, workload.model, workload.optimizer, keep="outputs", strict=True):
        for _ in range(2):
            workload.step()
    with server.replay(path) as session:
        node = session.find("1/relu-0")
        assert session.run_node(node) == (1, node)
        np.testing.assert_array_equal(session.values(node), steptape.open(path).tensor("1/relu-0", 0).values())
