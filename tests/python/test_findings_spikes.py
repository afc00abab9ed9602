"""Spikes of many shapes, and what `why` says of each cause."""

import numpy as np
import pytest
import torch
from torch import nn

import steptape
from support.commands import steptape_command, steptape_json
from support.loops import RULE, batch_of, classifier, learn, run, the_first
from support.models import Calls, line_of
from support.reports import spikes_in

STEPS = np.arange(240)
CURVES = {  # The level, and the noise as a share of it.
    "falling": (10 * np.exp(-STEPS / 60) + 1, 0.02),
    "flat": (np.full(240, 4.0), 0.01),
    "a language model's": (8 * np.exp(-STEPS / 10) + 2.5, 0.01),
    "noisy": (np.full(240, 2.0), 0.12),
    "near zero": (2.3 * np.exp(-STEPS / 8) + 0.001, 0.05),
}
HEIGHTS = {"falling": 2, "flat": 1.4, "a language model's": 1.4, "noisy": 4, "near zero": 80}


def curve(name, seed=0):
    level, noise = CURVES[name]
    return level * np.exp(noise * np.random.default_rng(seed).standard_normal(len(level)))


@pytest.mark.parametrize("name", CURVES)
def test_a_sudden_spike(path, name):
    losses = curve(name)
    losses[150] *= HEIGHTS[name]
    assert spikes_in(path, losses) == [150]


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("length", [4, 12, 40])
@pytest.mark.parametrize("shape", [np.linspace, np.geomspace])
def test_a_spike_that_builds_up(path, name, length, shape):
    losses, rise = curve(name), shape(1, 3 * HEIGHTS[name], length)
    losses[130 : 130 + 2 * length] *= np.concatenate([rise, rise[::-1]])
    (step,) = spikes_in(path, losses)
    assert 130 <= step < 130 + length


@pytest.mark.parametrize("name", CURVES)
def test_the_curves_are_healthy_without_them(tmp_path, name):
    assert [spikes_in(tmp_path / str(seed), curve(name, seed)) for seed in range(10)] == [[]] * 10


def test_restarts_of_a_cosine_schedule_are_healthy(path):
    assert spikes_in(path, curve("flat") * (1.1 + 0.1 * np.cos(np.pi * (STEPS % 60) / 60))) == []


def deep():
    layers = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(16, 16), nn.GELU())))
    return classifier(lambda m, x: m.head(m.layers(m.body(x))), layers=layers)


def explained(path, before_step, model=None, batches=None, **options):
    def step(optimizer, x, number):
        before_step(model, optimizer, number)
        return learn(model, optimizer, x)

    model = model or deep()
    batches = batches or (batch_of(number, 256) for number in range(110))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    trace = run(path, model, step, optimizer=optimizer, batches=batches, **options)
    return the_first(trace.check().hits, "loss_spike"), trace.why()


def test_a_write_to_one_weight(path, level):
    def scale(model, optimizer, number):
        if number == 100:
            model.layers[2].weight.data.mul_(-20)

    hit, found = explained(path, scale)
    assert (hit.step, found.origin.scope, found.layers[0].name, found.layers[0].step) == (
        100,
        "layers.2",
        "layers.2",
        100,
    )
    assert (found.outside, found.samples) == (None, [])
    assert "LAYERS, AS THEY MOVED" in steptape_command("why", path, status=1).stdout


def test_a_jump_of_the_rate(path, level):
    def jump(model, optimizer, number):
        optimizer.param_groups[0]["lr"] = 0.6 if number == 100 else 3e-3

    hit, found = explained(path, jump)
    assert (hit.step, found.origin.step, found.origin.op_type, found.chain[-1].kind) == (101, 100, "Adam", "parameter")
    assert "from 0.003 in step" in found.message
    assert "to 0.6." in found.message


def test_a_rate_that_climbs_until_the_run_diverges(path, level):
    def climb(model, optimizer, number):
        optimizer.param_groups[0]["lr"] = 3e-3 * 1.25 ** max(0, number - 80)

    _, found = explained(path, climb)
    assert (found.chain[-1].kind, found.outside, "learning rate" in found.message) == ("parameter", None, True)


@pytest.mark.parametrize(
    ("kind", "rate"), [(torch.optim.Adam, lambda n: 0.6 * (n / 150) ** 2), (torch.optim.SGD, lambda n: n / 100)]
)
def test_a_slow_divergence_is_not_blamed_on_a_batch(path, level, kind, rate):
    def step(optimizer, x, number):
        optimizer.param_groups[0]["lr"] = rate(number)
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(x), x @ RULE)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        return loss

    model = deep()
    found = run(path, model, step, steps=150, optimizer=kind(model.parameters())).why()
    assert (found.symptom, found.outside, "learning rate" in found.message) == ("loss_spike", None, True), found


@pytest.mark.parametrize(("spike", "explosion"), [(60, 120), (120, 60)])
def test_of_a_spike_and_an_explosion_the_earlier_comes_first(path, spike, explosion):
    with steptape.Recorder(path) as rec:
        for step, loss in enumerate(curve("flat")):
            with rec.step():
                rec.log("loss", float(loss) * (10 if step == spike else 1))
                rec.gradient("w", batch_of(step) * (1e4 if step == explosion else 1))
    found = [(hit.step, hit.condition) for hit in steptape.open(path).check().hits]
    assert found == sorted([(spike, "loss_spike"), (explosion, "exploding_gradients")])


@pytest.mark.parametrize(("rows", "found"), [(1, []), (32, [40])])
def test_a_last_batch_of_one_hard_row_is_no_spike(path, rows, found):
    with steptape.Recorder(path) as rec:
        for step in range(50):
            with rec.step():
                rec.input("x", batch_of(step, rows if step == 40 else 32))
                rec.log("loss", 5 if step == 40 else 1 + step % 3 / 50)
    assert [hit.step for hit in steptape.open(path).check().hits] == found


def test_a_layer_whose_code_changes(path):
    def forward(m, x):
        return m.head(m.middle(m.body(x).tanh()))

    def switch(model, optimizer, number):
        model.middle.factor = -30 if number == 100 else 1

    _, found = explained(path, switch, classifier(forward, middle=Calls(lambda m, hidden: hidden * m.factor)))
    assert (found.origin.step, found.origin.tensor, "other=-30" in found.message) == (100, "middle/mul-0", True)


@pytest.mark.parametrize("options", [{"keep": "inputs"}, {"keep": "inputs", "level": "modules"}])
def test_rows_of_huge_features(path, options):
    def step(optimizer, x, number):
        optimizer.zero_grad()
        target = x @ RULE
        x[[7, 3]] *= torch.tensor([[300.0], [100.0]]) if number == 30 else 1
        (loss := nn.functional.mse_loss(model(x), target)).backward()
        optimizer.step()
        return loss

    found = run(path, model := deep(), step, steps=33, **options).why()
    assert (found.origin.step, found.origin.tensor, found.outside, found.samples) == (30, "input.0", "input", [7, 3])


@pytest.mark.parametrize(
    "loss_of", [nn.functional.mse_loss, nn.functional.l1_loss, lambda a, b: (a - b).square().mean()]
)
def test_rows_with_wrong_targets_in_the_second_of_two_batches(path, loss_of):
    def step(optimizer, x, number):
        optimizer.zero_grad()
        target = x @ RULE
        target[[21, 18]] += torch.tensor([[400.0], [200.0]]) * (number == 30)
        losses = []
        for part, wanted in zip(x.chunk(2), target.chunk(2), strict=True):
            losses.append(loss_of(model(part), wanted.clone()))
            losses[-1].backward()
        optimizer.step()
        return sum(losses)

    found = run(path, model := deep(), step, steps=33, keep="*").why()
    assert (found.outside, found.samples, "input.0 (call 1)" in found.message) == ("input", [5, 2], True), found


@pytest.mark.parametrize("classes_second", [True, False])
def test_the_tokens_of_a_cross_entropy_over_sequences(path, classes_second):
    def step(optimizer, _, number):
        ids = torch.randint(12, [6, 10])
        labels = (ids + 1) % 12
        labels[4, 3:8] = ids[4, 3:8] if number == 50 else labels[4, 3:8]
        optimizer.zero_grad()
        scores = model(ids)
        loss = nn.functional.cross_entropy(
            *(scores.mT, labels) if classes_second else (scores.flatten(0, 1), labels.flatten())
        )
        loss.backward()
        optimizer.step()
        return loss

    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(12, 16), nn.Linear(16, 12))
    found = run(path, model, step, steps=52, keep="*", optimizer=torch.optim.Adam(model.parameters(), 0.03)).why()
    assert (found.samples, sorted(token.position for token in found.tokens)) == ([4], [3, 4, 5, 6, 7])


def train_llama(path, spoil, **options):
    from transformers import LlamaConfig, LlamaForCausalLM

    def step(optimizer, _, number):
        ids = (torch.randint(64, [8, 1]) + torch.arange(16)) % 64
        undo = spoil(model, ids) if number == 60 else None
        optimizer.zero_grad()
        (loss := model(input_ids=ids, labels=ids).loss).backward()
        undo and undo()
        optimizer.step()
        return loss

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=3, **sizes))
    return run(path, model, step, steps=62, **options)


def garble(model, ids):
    ids[2] = torch.randint(64, [16])
    ids[5, 4:12] = torch.randint(64, [8])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"rerunnable": True}, {"keep": "*", "keep_steps": "60", "level": "modules"}])
def test_garbage_in_two_rows_of_a_llamas_batch(path, options):
    trace = train_llama(path, garble, **options)
    found = trace.why(recompute="rerunnable" in options)
    assert (found.origin.step, found.origin.tensor, found.outside, found.samples) == (
        60,
        "input.input_ids",
        "input",
        [2, 5],
    )
    assert {token.position for token in found.tokens if token.sample == 5} <= set(range(3, 13))
    assert len(found.tokens) > 15
    if "rerunnable" in options:
        assert (trace.why().samples, "--recompute" in trace.why().message) == ([], True)
        assert steptape_json("why", path, "--recompute", status=1)["samples"] == [2, 5]


@pytest.mark.slow
def test_one_layer_of_a_llama_is_wrong_for_one_step(path, level):
    def spoil(model, ids):
        weight = model.model.layers[1].mlp.down_proj.weight.data
        saved = weight.clone()
        weight.mul_(-200)
        return lambda: weight.copy_(saved)

    found = train_llama(path, spoil).why()
    assert found.origin.scope == found.layers[0].name == "model.layers.1.mlp.down_proj"


@pytest.mark.parametrize("options", [{"keep": "*"}, {"rerunnable": True}])
def test_the_samples_and_tokens_of_a_nan(path, options):
    def forward(m, x):
        hidden = m.body(x.view(8, 4, 8)).flatten(0, 1) * (x[:, :1] != 0)
        return m.head(hidden / hidden.norm(dim=-1, keepdim=True))

    def step(optimizer, x, number):
        x = x.view(8, 4, 8)
        x[6, 1:3] = x[1, 3] = 0 if number == 2 else 1
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    model = classifier(lambda m, x: forward(m, x.flatten(0, 1)))
    found = run(path, model, step, steps=3, **options).why(recompute="rerunnable" in options)
    assert (found.samples, [(token.sample, token.position) for token in found.tokens]) == (
        [6, 1],
        [(1, 3), (6, 1), (6, 2)],
    )
    assert "hidden.norm" in line_of(found.origin)
