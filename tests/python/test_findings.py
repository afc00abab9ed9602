"""Planted bugs, several of them retold from public reports, and what `check` says of each without rules."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import steptape
from support.commands import steptape_command, steptape_json
from support.models import Calls, line_of, record


def train(path, model, steps, loss_of=None, *, lr=0.01, parameters=None, scaler=None, log=True, **options):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=lr)
    loss_of = loss_of or (lambda step: (model(torch.randn(32, 8)) - 1).square().mean())
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with record(path, model, optimizer, keep=None, **options) as rec:
        for step in range(steps):
            model.zero_grad()
            loss = loss_of(step)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            if log:
                rec.log("loss", loss)
    return steptape.open(path).check()


def layers(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 1))


def the_one(report, condition):
    assert [hit.condition for hit in report.hits] == [condition], report.hits
    return report.hits[0]


def test_the_first_producer_of_a_nan_in_the_forward_pass(path):
    def forward(m, x):
        m.calls += 1
        return (x.abs() - 9 * (m.calls == 4)).log().tanh()

    (middle := Calls(forward)).calls = 0
    hit = the_one(train(path, layers(middle), 8), "nan")
    assert (hit.step, hit.tensor, hit.op_type, hit.scope, hit.phase) == (3, "1/log-0", "aten::log", "1", "forward")
    assert ".log()" in line_of(hit)
    verdict = steptape_command("check", path, status=1).stdout.splitlines()
    assert verdict[1:3] == ["Found NaN in step 3, in 1/log-0.", f"  aten::log, forward phase, at {hit.source}"]
    assert steptape_json("check", path, status=1)["hits"][0]["message"] == hit.message


def test_the_first_producer_in_the_backward_pass_has_the_line_of_its_forward_op(path):
    def forward(m, x):
        return (x * 0).sqrt() + x

    hit = the_one(train(path, layers(Calls(forward)), 3), "inf")
    assert (hit.step, hit.tensor, hit.phase) == (0, "1/sqrt-0/backward/div-0", "backward")
    assert line_of(hit) == "return (x * 0).sqrt() + x"


def test_a_nan_that_the_update_makes(path):
    model = layers()
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    with record(path, model, optimizer):
        for _ in range(3):
            model(torch.zeros(8)).sum().backward()
            optimizer.step()
    hit = the_one(steptape.open(path).check(), "nan")
    assert (hit.step, hit.tensor, hit.phase, line_of(hit)) == (0, "0.weight", "optimizer", "optimizer.step()")


@pytest.mark.parametrize("level", ["ops", "modules"])
def test_weights_from_empty_were_bad_before_the_first_step(path, level):
    model = layers()
    model[1].weight.data[0, 3] = math.nan
    hit = the_one(train(path, model, 3, level=level), "nan")
    assert (hit.step, hit.tensor) == ("initial", "1.weight")


def test_a_bad_batch_that_recurs_in_inference_is_one_finding(path):
    with record(path, model := layers()), torch.no_grad():
        for step in range(6):
            model(torch.full([8], math.nan if step % 2 else 1.0))
    hit = the_one(steptape.open(path).check(), "nan")
    assert (hit.step, hit.tensor, "recurs in 2 steps, last in step 5" in hit.message) == (1, "input.0", True)


CAUSAL = torch.ones(8, 8, dtype=torch.bool).triu(1)
HARMLESS = {
    "filled": lambda m, x: (x.T @ x).masked_fill(CAUSAL, -math.inf).softmax(-1),
    "added": lambda m, x: (x.T @ x + torch.full([8, 8], -math.inf).triu(1)).softmax(-1),
    "chosen": lambda m, x: torch.where(CAUSAL, torch.tensor(-math.inf), x.T @ x).softmax(-1),
    "logarithm": lambda m, x: (x.T @ x + (~CAUSAL).float().log()).softmax(-1),
    "lowest": lambda m, x: (x.T @ x).masked_fill(CAUSAL, torch.finfo().min).bfloat16().softmax(-1).float(),
    "buffer": lambda m, x: (x.T @ x + m.mask).softmax(-1),
    "attention": lambda m, x: nn.functional.scaled_dot_product_attention(*[x[None]] * 3, dropout_p=0.1, is_causal=True),
    "minimum": lambda m, x: (x.T @ x).masked_fill(CAUSAL, math.inf).amin(-1) / 32,
    "norm of zeros": lambda m, x: x + (x * 0).norm(dim=1, keepdim=True),
    "uninitialised": lambda m, x: x + m.room[:2].fill_(1).sum(),
}


@pytest.mark.parametrize("level", ["ops", "modules"])
@pytest.mark.parametrize("case", HARMLESS)
def test_masks_and_uninitialised_buffers_are_no_findings(path, case, level):
    middle = Calls(HARMLESS[case])
    middle.register_buffer("mask", torch.full([8, 8], -math.inf).triu(1))
    middle.register_buffer("room", torch.full([8], math.nan))
    hits = train(path, layers(middle), 4, level=level).hits
    assert hits == []


def test_a_row_that_is_all_masked_is_found_at_its_softmax(path):
    middle = Calls(lambda m, x: (x.T @ x).masked_fill(~CAUSAL, -math.inf).softmax(-1))
    assert the_one(train(path, layers(middle), 2), "nan").op_type == "aten::_softmax"


def test_an_inf_that_becomes_a_nan_is_the_origin(path):
    middle = Calls(lambda m, x: x.relu().log() * 0 + x)
    assert the_one(train(path, layers(middle), 2), "inf").op_type == "aten::log"


def test_float16_overflows_after_growing_towards_its_limit(path):
    model = Calls(lambda m, x: m.fc(x * 16), fc=nn.Linear(8, 8, bias=False).half())
    nn.init.ones_(model.fc.weight)
    with record(path, model), torch.no_grad():
        for step in range(12):
            model(torch.full([8], 2.0**step, dtype=torch.half))
    overflow, growth = steptape.open(path).check().hits
    assert (overflow.condition, overflow.step, overflow.tensor) == ("inf", 9, "fc/mm-0")  # 128 * 2^9 is 65536.
    assert "reached 512 in input.0, then 8192 in Calls/mul-0" in overflow.message
    assert (growth.condition, growth.step, growth.tensor) == ("near_dtype_limit", 6, "fc/mm-0")
    assert growth.params[0].actual_value == 8192


@pytest.mark.parametrize("level", ["ops", "modules"])
def test_a_scalers_routine_overflow_is_a_note(path, level):
    def loss_of(step):
        with torch.autocast("cpu", torch.float16):
            return (model(torch.randn(32, 8)).float() - 1).square().mean()

    model, scaler = layers(), torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=4)
    report = train(path, model, 60, loss_of, scaler=scaler, level=level)
    trace = steptape.open(path)
    skipped = [step for step in trace.steps if trace.step(step).skipped]
    assert skipped[0] == 0
    assert skipped[-1] > 20
    assert (report.hits, f"skipped {len(skipped)} steps" in report.notes[0]) == ([], True)
    assert steptape_json("info", path)["skipped_steps"] == skipped


def test_a_collapsing_loss_scale_with_the_step_where_it_began(path):
    def loss_of(step):
        output = model(torch.randn(32, 8))
        return output.square().mean() + (output * 0 + (step < 25)).sqrt().mean()

    model = layers()
    hit = the_one(train(path, model, 40, loss_of, scaler=torch.amp.GradScaler("cpu")), "loss_scale_collapse")
    assert (hit.step, hit.tensor) == (25, "sqrt-0/backward/div-0")


def test_a_scaler_excuses_no_nan_of_the_forward_pass(path):
    model = layers()
    loss_of = lambda step: (model(torch.randn(32, 8)).square() - 99 * (step == 2)).sqrt().mean()  # noqa: E731
    assert the_one(train(path, model, 5, loss_of, scaler=torch.amp.GradScaler("cpu")), "nan").step == 2


@pytest.mark.parametrize("log", [True, False])
def test_a_loss_spike_from_a_bad_batch(path, log):
    model = layers()
    loss_of = lambda step: (model(torch.randn(32, 8)) - torch.randn(32, 1) - 30 * (step == 40)).square().mean()  # noqa: E731
    assert the_one(train(path, model, 60, loss_of, lr=1e-4, log=log), "loss_spike").step == 40


def test_exploding_gradients(path):
    hit = the_one(train(path, layers(), 2, lr=8), "exploding_gradients")
    assert hit.tensor.endswith("weight.grad")


def test_vanishing_gradients(path):
    model = layers(*[layer for _ in range(12) for layer in (nn.Sigmoid(), nn.Linear(8, 8))])
    assert the_one(train(path, model, 5), "vanishing_gradients").tensor.endswith("weight.grad")


@pytest.mark.parametrize(
    ("bad_step", "every", "words"),
    [
        (None, 1, "for 15 steps in a row"),
        (7, 1, "from step 0 to 14, in all 14 steps"),
        (None, 2, "from step 0 to 14, in all 8 steps"),
    ],
)
def test_a_streak_counts_the_steps_that_were_judged(path: Path, bad_step: int | None, every: int, words: str) -> None:
    with steptape.Recorder(path, every=every) as rec:
        for step in range(15):
            with rec.step():
                for name, size in (("small", 1e-9), ("large", math.nan if step == bad_step else 1)):
                    rec.gradient(name, np.full((2, 2), size))
                    rec.parameter(name, np.full((2, 2), float(step)))
    (hit,) = [hit for hit in steptape.open(path).check().hits if hit.condition == "vanishing_gradients"]
    assert f"That held {words}" in hit.message


@pytest.mark.parametrize("level", ["ops", "modules"])
@pytest.mark.parametrize(
    ("activation", "bias", "condition"),
    [
        (nn.ReLU, -99, "dead_activation"),
        (nn.Tanh, 9, "saturated_activation"),
        (nn.Sigmoid, -15, "saturated_activation"),
    ],
)
def test_dead_and_saturated_activations_explain_the_gradients_behind_them(path, activation, bias, condition, level):
    model = layers(activation())
    nn.init.constant_(model[0].bias, bias)
    hit = the_one(train(path, model, 25, level=level), condition)
    assert (hit.step, hit.scope) == (0, "1")


def test_a_confident_prediction_is_not_saturation(path):
    model = nn.Sequential(layers(), nn.Sigmoid())
    nn.init.constant_(model[0][1].bias, 9)
    assert train(path, model, 5, lambda step: -model(torch.randn(32, 8)).log().mean(), lr=10).hits == []


def test_a_parameter_that_no_optimizer_has(path):
    model = layers()
    hit = the_one(train(path, model, 5, parameters=[*model[1].parameters(), model[0].bias]), "stuck_parameter")
    assert (hit.step, hit.tensor) == (0, "0.weight")


def test_a_parameter_whose_updates_are_rounded_away(path):
    model = layers(nn.LayerNorm(8, bias=False)).bfloat16()
    loss_of = lambda step: (model(torch.randn(32, 8).bfloat16()) - 1).square().mean()  # noqa: E731
    assert the_one(train(path, model, 8, loss_of, lr=2e-3), "stuck_parameter").tensor == "1.weight"


def test_a_critics_bias_whose_gradients_cancel_is_not_stuck(path):
    critic = layers()
    with record(path, critic, optimizer := torch.optim.SGD(critic.parameters(), lr=0.01)):
        for _ in range(5):
            optimizer.zero_grad()
            (critic(torch.randn(4, 8)).mean() - critic(torch.randn(4, 8)).mean()).backward()
            optimizer.step()
            critic(torch.randn(4, 8)).mean().backward()
    assert steptape.open(path).check().hits == []


def test_running_statistics_that_overflow(path):
    model = layers(nn.BatchNorm1d(8))
    hits = train(path, model, 4, lambda step: model(torch.randn(32, 8) * (1e20 if step == 2 else 1)).mean()).hits
    assert (hits[0].condition, hits[0].step, hits[0].tensor) == ("inf", 2, "1.running_var")


def test_a_spike_in_one_of_several_batches_of_a_step(path):
    with steptape.Recorder(path) as rec:
        for step in range(20):
            with rec.step():
                for batch in range(3):
                    rec.log("loss", 1 + step % 3 / 50 + 9 * ((step, batch) == (15, 1)))
    hit = the_one(steptape.open(path).check(), "loss_spike")
    assert (hit.step, hit.call) == (15, 1)


def test_a_long_run_is_read_through_its_rollups_and_still_shows_single_steps(path):
    random = np.random.default_rng(0)
    with steptape.Recorder(path) as rec:
        for step in range(6000):
            with rec.step():
                rec.op("mask", outputs=np.array([0, -np.inf]))
                rec.op("x", outputs=np.array([np.nan if step == 5003 else 1.0]))
                rec.gradient("w", random.normal(size=50) * (1e4 if step == 4321 else 1))
                rec.log("loss", random.normal(3, 0.05) + 4 * (step == 3210))
    hits = steptape.open(path).check().hits
    assert [(hit.condition, hit.step) for hit in hits] == [
        ("nan", 5003),
        ("loss_spike", 3210),
        ("exploding_gradients", 4321),
    ]


def record_accumulation(path, groups):
    """`groups` has each step's losses."""
    with steptape.Recorder(path) as rec:
        for losses in groups:
            with rec.step():
                for loss in losses:
                    rec.op("head", outputs=np.float32(loss))
                    rec.log("loss", loss)
    return steptape.open(path)


@pytest.mark.parametrize("last", [[3.4], [0.85], [0.425] * 8, [0.85] * 8])
def test_a_step_with_more_or_fewer_batches_is_no_spike(path, last):
    assert record_accumulation(path, [[0.85] * 4] * 12 + [last] + [[0.85] * 4]).check().hits == []


@pytest.mark.parametrize("last", [[34.0], [8.5] * 4, [8.5] * 8])
def test_a_spike_is_one_with_any_number_of_batches(path, last):
    hit = the_one(record_accumulation(path, [[0.85] * 4] * 12 + [last]).check(), "loss_spike")
    assert (hit.step, hit.params[0].actual_value) == (12, last[0])


def test_an_extra_term_in_some_steps_is_no_spike(path):
    assert record_accumulation(path, ([[1.4, 0.7]] * 15 + [[1.4, 30, 0.7]]) * 3).check().hits == []


def test_a_spike_is_found_between_the_steps_that_log_a_loss(path):
    with steptape.Recorder(path) as rec:
        for step in range(20):
            with rec.step():
                rec.op("mean", outputs=np.float32(9 if step == 15 else 1))
                rec.op("mean/backward", phase="backward", forward="mean", outputs=np.float32(1))
                if step % 10 == 0:
                    rec.log("loss", 100.0)
    hit = the_one(steptape.open(path).check(), "loss_spike")
    assert (hit.step, hit.tensor) == (15, "mean")


def test_why_follows_the_first_of_the_losses_that_are_not_finite(path):
    trace = record_accumulation(path, [[1.0] * 4, [1.0, math.nan, math.nan, math.nan]])
    assert [(place.tensor, place.call) for place in (trace.check().hits[0], trace.why().origin)] == [("head", 1)] * 2
