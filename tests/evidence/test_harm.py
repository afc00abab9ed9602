"""A NaN or Inf is judged by where it goes, alike by the recorder and by `check`. So are spikes and skipped steps."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

import steptape
from support.commands import steptape_json
from support.models import Calls, line_of, record
from support.reports import spikes_in


def train(path, aside, *, bug=None, steps=6, **options):
    """`aside` gets the hidden values in each step, and returns what goes on. `bug` does the same in step 3."""
    torch.manual_seed(0)

    def forward(m, x):
        hidden = aside(m.first(x))
        return m.last(bug(hidden) if bug and step == 3 else hidden)

    model = Calls(forward, first=nn.Linear(8, 8), last=nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with record(path, model, optimizer, keep=None, **options) as rec:
        for step in range(steps):  # noqa: B007
            optimizer.zero_grad()
            (loss := model(torch.randn(16, 8)).square().mean()).backward()
            optimizer.step()
            rec.log("loss", loss)
    return steptape.open(path).check().hits


def pinned(path):
    return [(pin["step"], pin["tensor"]) for pin in steptape_json("info", path)["pinned_findings"]]


def beside(metric):
    return lambda hidden: (metric(hidden.detach()), hidden)[1]


HARMLESS = {
    "literal that where discards": lambda h: torch.where(h == h, h, torch.full_like(h, math.nan)),
    "literal that nobody reads": beside(lambda h: torch.full_like(h, math.nan)),
    "literal scalar": beside(lambda h: torch.tensor(math.nan) * 2),
    "literal in a metric": beside(lambda h: h.masked_fill(h > 0, math.nan).abs().nanmean()),
    "discarded branch": lambda h: h + torch.where(h.detach() > 0, h.detach().log(), 0),
    "nan_to_num": lambda h: h + h.detach().sqrt().nan_to_num(),
    "selected away": beside(lambda h: (roots := h.sqrt())[~roots.isnan()].mean()),
    "nanmean of a ratio": beside(lambda h: ((h > 0).sum(0) * 0.0 / (h > 9).sum(0)).nanmean()),
    "inf that argmin passes over": beside(lambda h: (1 / h.relu()).argmin(1)),
    "minimum of a mask": beside(lambda h: h.masked_fill(h > 0, -math.inf).min()),
    "overflow that is clamped": lambda h: h + (h.detach() * 1e30 * 1e30).clamp(-1, 1),
}


@pytest.mark.parametrize("case", HARMLESS)
def test_a_harmless_nan_is_no_finding(path, case):
    assert (train(path, HARMLESS[case]), pinned(path)) == ([], [])


@pytest.mark.parametrize("case", HARMLESS)
def test_a_harmless_nan_hides_no_later_one(path, case):
    (hit,) = train(path, HARMLESS[case], bug=lambda h: h + torch.acos(h.abs() + 2), trigger="nan")
    assert (hit.step, hit.op_type, pinned(path)) == (3, "aten::acos", [(3, hit.tensor)])
    assert steptape.open(path).why().origin.tensor == hit.tensor


@pytest.mark.parametrize(
    ("bug", "op_type"),
    [
        (lambda h: h.masked_fill(h > 1, math.nan), "aten::masked_fill"),
        (lambda h: h + torch.full_like(h, math.nan), "aten::full_like"),
        (lambda h: torch.where(h > 0, h.sqrt(), 0), "aten::sqrt"),  # Its gradient is not discarded.
        (lambda h: h + (-h.abs()).masked_fill(h > 1, math.nan).log(), "aten::log"),
    ],
)
def test_a_literal_or_a_branch_that_reaches_the_gradients_is_the_finding(path, bug, op_type):
    (hit,) = train(path, lambda h: h, bug=bug)
    assert (hit.step, hit.op_type, steptape.open(path).why().origin.op_type) == (3, op_type, op_type)


@pytest.mark.parametrize("level", ["ops", "modules"])
def test_a_nan_that_reaches_the_loss_outranks_an_earlier_one_that_goes_nowhere(path, level):
    hits = train(path, beside(lambda h: h.log().mean()), bug=lambda h: h / 0 * 0, level=level)
    assert [(hit.step, "not seen to reach" in hit.message) for hit in hits] == [(3, False), (0, True)][: len(hits)]
    assert (len(hits), pinned(path)[-1]) == (2 if level == "ops" else 1, (3, hits[0].tensor))


def test_a_nan_that_goes_nowhere_does_not_take_the_blame_for_the_update(path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters(), eps=0)
    with record(path, model, optimizer):
        output = model(torch.zeros(2))
        (-output.detach().abs()).log()
        output.sum().backward()
        optimizer.step()
    assert line_of(steptape.open(path).check().hits[0]) == "optimizer.step()"


METRICS = {
    "ratio that is compared": lambda rec, y: (y.relu() / y.relu() < 1.25).float().mean(),
    "mean of classes in NumPy": lambda rec, y: np.nanmean(((y > 0).sum(1) / (y > 0).sum(1)).numpy()),
    "precision behind isfinite": lambda rec, y: torch.isfinite((y > 9).sum() / (y > 8).sum()),
    "recall behind isnan": lambda rec, y: ((y.argmax(1) == 2).float().sum() / (y > 8).float().sum()).isnan(),
    "precision as a Python number": lambda rec, y: math.isnan(((y > 9).sum() / (y > 8).sum()).item()),
    "mean of an empty class": lambda rec, y: y[y > 9].mean().item(),
    "scores without the missing ones": lambda rec, y: (s := y.relu() / y.relu())[~s.isnan()].mean(),
    "best loss so far": lambda rec, y: rec.log("best_loss", math.inf),
}


@pytest.mark.parametrize("case", METRICS)
def test_a_metric_outside_the_model_is_no_finding(path, case):
    torch.manual_seed(0)
    model = nn.Linear(4, 2)
    with record(path, model, optimizer := torch.optim.SGD(model.parameters())) as rec:
        for _ in range(3):
            METRICS[case](rec, (output := model(torch.randn(64, 4))).detach())
            output.sum().backward()
            optimizer.step()
    trace = steptape.open(path)
    assert (trace.check().hits, pinned(path), trace.check(["nan", "inf"]).hit_count > 0) == ([], [], True)


SKIPPED_LOSSES = {
    "mean of no tokens": lambda y: (y * (mask := y > 9)).sum() / mask.sum(),
    "log for each sample": lambda y: (-y.abs()).log(),
    "mean for each sample": lambda y: (y * (y > 9)).sum(1) / (y > 9).sum(1),
    "weights of no samples": lambda y: (y * (torch.zeros(2) / torch.zeros(2).sum())).sum(),
}


@pytest.mark.parametrize("case", SKIPPED_LOSSES)
def test_a_loss_that_the_script_tests_and_skips_is_a_finding(path, case):
    model = nn.Linear(4, 2)
    with record(path, model, optimizer := torch.optim.SGD(model.parameters())):
        for batch in range(4):
            output = model(torch.ones(3, 4))
            loss = SKIPPED_LOSSES[case](output) if batch == 2 else output.sum()
            if torch.isfinite(loss).all():
                loss.backward()
                optimizer.step()
    (hit,) = steptape.open(path).check().hits
    assert (hit.condition, line_of(hit).startswith(f'"{case}"')) == ("nan", True)


@pytest.mark.parametrize(
    ("evaluate", "findings"),
    [(lambda y: (-y.abs()).log().argmax(1), 1), (lambda y: np.nanmean(((y > 0).sum(1) / (y > 0).sum(1)).numpy()), 0)],
    ids=["scores that are NaN", "classes without samples"],
)
def test_a_nan_in_an_evaluation_without_gradients(path, evaluate, findings):
    torch.manual_seed(0)
    with record(path, model := nn.Linear(4, 2)):
        evaluate(model(torch.randn(64, 4)).detach())
    trace = steptape.open(path)
    assert (len(trace.check().hits), trace.check(["nan"]).hit_count > 0) == (findings, True)


@pytest.mark.parametrize(("smoothing", "label", "trains"), [(0.1, 1, True), (0, 0, False)])
def test_a_mask_that_makes_the_loss_infinite_is_a_finding(path, smoothing, label, trains):
    model = nn.Linear(2, 3)
    with record(path, model, optimizer := torch.optim.SGD(model.parameters())):
        logits = model(torch.ones(2, 2)).masked_fill(torch.tensor([True, False, False]), -math.inf)
        loss = nn.functional.cross_entropy(logits, torch.tensor([label, 2]), label_smoothing=smoothing)
        if trains:
            loss.backward()
            optimizer.step()
    (hit,) = steptape.open(path).check().hits
    assert (hit.condition, "cross_entropy" in line_of(hit)) == ("inf", True)


def test_a_loss_that_the_script_looks_at_and_skips_is_a_finding(path):
    model = nn.Linear(2, 2)
    with record(path, model, optimizer := torch.optim.SGD(model.parameters())):
        for labels in ([0], [-100], [1]):
            loss = nn.functional.cross_entropy(model(torch.ones(1, 2)), torch.tensor(labels))
            if not loss.isnan():
                loss.backward()
                optimizer.step()
    assert [hit.op_type for hit in steptape.open(path).check().hits] == ["aten::nll_loss_forward"]


@pytest.mark.parametrize(
    ("forward", "found"),
    [
        (lambda m, x: m.fc(x).masked_fill(x > 0, math.nan), []),
        (lambda m, x: m.fc(x.masked_fill(x > 0, math.nan)), ["aten::masked_fill"]),
        (lambda m, x: m.fc((-x).log()), ["aten::log"]),
    ],
)
def test_a_nan_in_a_models_output_counts_whatever_the_caller_does_with_it(path, forward, found):
    with record(path, model := Calls(forward, fc=nn.Linear(2, 2))), torch.no_grad():
        model(torch.ones(2)).nan_to_num()
    assert [hit.op_type for hit in steptape.open(path).check().hits] == found


def falling(seed, start, floor, half_life, noise, steps=150):
    curve = floor + (start - floor) * 0.5 ** (np.arange(steps) / half_life)
    return curve * np.random.default_rng(seed).lognormal(0, noise, steps)


@pytest.mark.parametrize(
    ("shape", "step", "height"),
    [
        ((4.9, 0.05, 6, 0.03), 60, 2.0),
        ((4.2, 0.2, 12, 0.05), 83, 8.3),
        ((10, 2, 5, 0.02), 40, 4.5),
        ((2.3, 0.01, 4, 0.05), 45, 0.6),
    ],
)
def test_a_spike_after_the_loss_has_fallen_far(path, shape, step, height):
    losses = falling(0, *shape)
    losses[step] = height
    assert spikes_in(path, losses) == [step]


@pytest.mark.parametrize("noise", [0.01, 0.05, 0.2, 0.5])
@pytest.mark.parametrize("shape", [(4.9, 0.05, 6), (10, 2, 5), (2.3, 0.001, 20), (1, 1, 1)])
def test_a_noisy_loss_that_falls_has_no_spike(tmp_path, shape, noise):
    assert [spikes_in(tmp_path / str(seed), falling(seed, *shape, noise)) for seed in range(5)] == [[]] * 5


@pytest.mark.slow
def test_a_garbage_batch_in_a_llama_that_has_learnt_its_task(path):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=96, **sizes))
    with record(path, model, optimizer := torch.optim.AdamW(model.parameters(), 3e-3), keep=None):
        for step in range(70):
            ids = (torch.randint(96, (8, 1)) + torch.arange(20)) % 96
            if step == 55:
                ids[3] = torch.randint(96, (20,))
            optimizer.zero_grad()
            model(input_ids=ids, labels=ids).loss.backward()
            optimizer.step()
    assert [(hit.condition, hit.step) for hit in steptape.open(path).check().hits] == [("loss_spike", 55)]


def train_with_scaler(path, scaler, penalty=lambda hidden, step: 0, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    with record(path, model, optimizer := torch.optim.SGD(model.parameters(), 0.01), keep=None, **options):
        for step in range(20):
            with torch.autocast("cpu", torch.float16):
                output = model(torch.randn(16, 8))
            optimizer.zero_grad()
            scaler.scale((output.float() - 1).square().mean() + penalty(output, step)).backward()
            scaler.step(optimizer)
            scaler.update()
    return steptape.open(path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("init_scale", [64.0, 2.0**19])
def test_a_singularity_under_a_scaler_is_no_routine_overflow(path, dtype, init_scale):
    def penalty(output, step):
        return (output.to(dtype).square() * (step % 6 != 5) + (step % 6 != 5)).sqrt().mean()

    report = train_with_scaler(path, torch.amp.GradScaler("cpu", init_scale), penalty).check()
    (hit,) = report.hits
    assert (hit.step, hit.phase, ".sqrt()" in line_of(hit), report.notes) == (5, "backward", True, [])
    assert ("no scale cures it" in hit.message, pinned(path)) == (True, [(5, hit.tensor)])


@pytest.mark.parametrize("kind", ["sharded", "defined later", "calls its base"])
def test_a_scaler_with_an_update_of_its_own_is_followed_like_any(tmp_path, kind):
    class Late:
        """Its class is made once recording has begun."""

        def __getattr__(self, name):
            if "scaler" not in vars(self):
                self.scaler = type("Own", (torch.amp.GradScaler,), {"update": update})("cpu", 2.0**20)
            return getattr(self.scaler, name)

    class Chained(torch.amp.GradScaler):
        def update(self):
            super().update()

    def facts(trace):
        return [(trace.step(k).loss_scale, trace.step(k).skipped) for k in trace.steps], trace.check().hits

    update = torch.amp.GradScaler.update
    expected = facts(train_with_scaler(tmp_path / "plain", torch.amp.GradScaler("cpu", 2.0**20), level="modules"))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        scaler = {"sharded": ShardedGradScaler, "calls its base": Chained}.get(kind, lambda *_: Late())("cpu", 2.0**20)
        assert facts(train_with_scaler(tmp_path / "own", scaler, level="modules")) == expected
    finally:
        dist.destroy_process_group()
    assert (len(expected[0]), expected[0][0], expected[1]) == (20, (2.0**20, True), [])
