"""Each test plants a bug, and expects `why` to name its step, op and line."""

import numpy as np
import torch
from torch import nn

import steptape
import steptape.torch
from support.commands import steptape_command, steptape_json
from support.models import Calls, line_of


def train(path, forward, *, steps=6, batch=None, prepare=None, before_update=None, optimizer=None, **options):
    """`forward` gets the model, the batch and the step's number, and gives the loss."""
    torch.manual_seed(0)
    model = Calls(forward, fc=nn.Linear(4, 6), norm=nn.BatchNorm1d(6), out=nn.Linear(6, 1))
    if prepare:
        prepare(model)
    optimizer = (optimizer or torch.optim.Adam)(model.parameters())
    with steptape.torch.record(path, model, optimizer, strict=True, **options) as recording:
        for step in range(steps):
            x = torch.randn(8, 4)
            loss = model(batch(x, step) if batch else x, step)
            optimizer.zero_grad()
            loss.backward()
            if before_update:
                before_update(model, optimizer, step)
            optimizer.step()
            recording.log("loss", loss)
    return steptape.open(path)


def healthy(self, x, step):
    return self.out(self.fc(x).tanh()).square().mean()


def sqrt_of_zeros(self, x, step):
    hidden = self.fc(x)
    squares = (hidden * (torch.arange(48).view(8, 6) >= (3 if step == 3 else 0))).square()
    distance = squares.sqrt()
    return self.out(distance).mean()


def test_a_nan_loss_is_followed_through_the_update_to_a_sqrt_of_zeros(path):
    trace = train(path, sqrt_of_zeros)
    for found in (trace.why(), trace.why("loss"), trace.why("loss", 5)):
        assert (found.origin.step, found.origin.phase, found.symptom) == (3, "backward", "inf")
        assert line_of(found.origin) == "distance = squares.sqrt()"
        assert found.forward.op_type == "aten::sqrt"
        assert "held 3 zeros" in found.message
    links = [(link.step, link.tensor) for link in trace.why().chain]
    milestones = [(4, "loss"), (3, "fc.bias"), (3, "optimizer"), (3, "fc.bias.grad")]
    assert [link for link in links if link in milestones] == milestones
    assert not [name for _, name in links if name in ("fc", "out", "Calls")]

    answer = steptape_json("why", path, status=1)
    assert answer["origin"] == vars(trace.why().origin)
    assert answer["chain"][-1]["tensor"] == answer["origin"]["tensor"]
    assert steptape_command("why", path, status=1).stdout.startswith(
        "The run finished.\nThe Inf was born in step 3, in "
    )


def test_the_inf_that_became_a_nan_is_the_origin_and_a_mask_is_not(path):
    def forward(self, x, step):
        scores = self.fc(x).masked_fill(torch.eye(8, 6, dtype=torch.bool), -torch.inf).softmax(1)
        weights = (scores * (1000 if step == 2 else 1)).exp()
        return self.out(weights / weights.sum()).mean()

    trace = train(path, forward)
    origin = trace.why("loss").origin
    assert (origin.step, origin.op_type) == (2, "aten::exp")
    assert line_of(origin).startswith("weights = ")
    mask = trace.why("Calls/masked_fill-0", 0)
    assert mask.origin is None
    assert "deliberate" in mask.message


def test_a_row_that_is_wholly_masked(path):
    def forward(self, x, step):
        padding = torch.arange(6) >= (0 if step == 4 else 3)
        attention = self.fc(x).masked_fill(padding, -torch.inf).softmax(1)
        return self.out(attention).mean()

    origin = train(path, forward).why().origin
    assert (origin.step, origin.op_type) == (4, "aten::_softmax")
    assert line_of(origin).startswith("attention = ")


def test_an_overflow_in_float16(path):
    def forward(self, x, step):
        hidden = self.fc(x) * 10.0**step
        narrow = hidden.half()
        return self.out(narrow.float().clone() / 10.0**step).square().mean()

    found = train(path, forward, steps=7).why("loss")
    assert (found.origin.step, found.origin.op_type, line_of(found.origin)) == (
        5,
        "aten::_to_copy",
        "narrow = hidden.half()",
    )
    assert "65504" in found.message
    assert "aten::clone" not in [link.op_type for link in found.chain]


def test_a_nan_in_the_batch_lies_outside(path):
    found = train(
        path, healthy, batch=lambda x, step: x.index_fill(0, torch.tensor([1]), torch.nan) if step == 2 else x
    ).why()
    assert (found.origin.step, found.origin.tensor, found.outside) == (2, "input.0", "input")


def test_a_weight_that_was_never_initialised_lies_outside(path):
    found = train(path, healthy, prepare=lambda model: model.out.weight.data[0, 2:4].fill_(torch.nan)).why()
    assert (found.origin.step, found.origin.tensor, found.outside) == ("initial", "out.weight", "initial")
    assert found.chain[0].tensor == "loss"


def test_an_optimizer_without_epsilon(path):
    def forward(self, x, step):
        return healthy(self, x * torch.tensor([1, 1, 1, 0]), step)

    found = train(path, forward, optimizer=lambda parameters: torch.optim.Adam(parameters, eps=0)).why()
    assert (found.origin.step, found.origin.tensor, found.origin.op_type) == (0, "fc.weight", "Adam")
    assert line_of(found.origin) == "optimizer.step()"
    assert "eps=0" in found.message


def test_clipping_takes_one_bad_gradient_to_every_weight(path):
    def forward(self, x, step):
        penalty = (self.norm.weight * (step != 2)).pow(0.5)
        return healthy(self, x, step) + penalty.sum()

    trace = train(path, forward, before_update=lambda model, *_: nn.utils.clip_grad_norm_(model.parameters(), 1))
    origin = trace.why("out.weight").origin
    assert (origin.step, origin.phase) == (2, "backward")
    assert line_of(origin).startswith("penalty = ")


def test_running_statistics_stay_bad_after_one_batch(path):
    def forward(self, x, step):
        self.norm.train(step < 4)
        with torch.no_grad():
            logs = (self.fc(x).abs() - int(step == 1)).log()
            watched = self.norm(logs)
        return healthy(self, x, step) + (watched.mean() if step == 5 else 0)

    found = train(path, forward).why("loss")
    assert (found.origin.step, found.origin.op_type) == (1, "aten::log")
    assert "norm.running_mean" in [link.tensor for link in found.chain]


def test_a_loss_spike_is_followed_to_its_batch(path):
    def forward(self, x, step):
        return (self.out(self.fc(x)) - 1).square().mean()

    found = train(path, forward, steps=80, batch=lambda x, step: x * (300 if step == 70 else 1)).why()
    assert (found.origin.step, found.origin.tensor, found.outside) == (70, "input.0", "input")


def test_at_level_modules_it_names_the_module(path):
    def forward(self, x, step):
        return self.out(self.norm(self.fc(x) * (1e30 if step == 2 else 1) * 1e9)).square().mean()

    found = train(path, forward, level="modules").why("loss")
    assert (found.origin.step, found.origin.tensor) == (2, "norm")


def test_it_says_when_the_step_of_birth_is_not_recorded(path):
    found = train(path, sqrt_of_zeros, every=5).why("loss")
    assert found.outside == "not_recorded"


def test_a_weight_that_another_optimizer_spoiled_earlier_in_the_step(path):
    models = {"maker": nn.Linear(2, 2), "critic": nn.Linear(2, 1)}
    maker, critic = models.values()
    optimizers = [torch.optim.SGD(critic.parameters(), lr=torch.inf), torch.optim.SGD(maker.parameters())]
    with steptape.torch.record(path, models, optimizers, strict=True) as recording:
        fake = maker(torch.randn(4, 2))
        critic(fake.detach()).sum().backward()
        optimizers[0].step()
        (loss := critic(fake).sum()).backward()
        optimizers[1].step()
        recording.log("loss", loss)
    origin = steptape.open(path).why("loss").origin
    assert (origin.tensor, line_of(origin)) == ("critic.bias", "optimizers[0].step()")


def test_a_gradient_that_only_a_scaler_s_skipped_steps_spoil(path):
    with steptape.Recorder(path) as recorder, recorder.step():
        recorder.gradient("w", np.array([np.inf]))
        recorder.log("scaler.skipped", 1.0)
    found = steptape.open(path).why("w.grad")
    assert found.origin.tensor == "w.grad"
    assert "scaler skipped" in found.message


def test_an_input_that_was_not_read_may_be_the_origin(path):
    with steptape.Recorder(path, exclude="table") as recorder, recorder.step():
        recorder.input("table", np.array([1, np.nan]))
        recorder.op("pick", inputs="table", outputs=np.array([np.nan]))
    assert steptape.open(path).why("pick").outside == "not_recorded"
    assert steptape.open(path).why("table").not_recorded


def test_a_gradient_that_numpy_spoiled(path):
    def spoil(model, optimizer, step):
        model.out.weight.grad.numpy()[0, 0] += np.nan if step == 2 else 0

    origin = train(path, healthy, before_update=spoil, rerunnable=True).why().origin
    assert (origin.step, origin.tensor, origin.call) == (2, "out.weight.grad", 1)


def test_the_rank_that_made_it_comes_before_those_that_got_it(path):
    for rank in range(3):
        with steptape.Recorder(path, rank=rank, world_size=3) as recorder, recorder.step():
            recorder.op("root", outputs=np.array([np.nan if rank == 1 else 1]), source="t.py:1")
            recorder.input("reduced", np.array([np.nan]))
            recorder.op("sum", inputs=["root", "reduced"], outputs=np.array([np.nan]))
    for found in (steptape.open(path).why(), steptape.open(path).why("sum")):
        assert (found.origin.rank, found.origin.tensor) == (1, "root")


def test_a_healthy_run_has_no_origin(path):
    trace = train(path, healthy)
    assert trace.why().origin is None
    assert steptape_json("why", path, "loss")["chain"] == []
    assert "Did you mean loss" in steptape_command("why", path, "los", status=2).stderr


def test_it_works_for_any_framework(path, demo_trace):
    with steptape.Recorder(path) as recorder, np.errstate(all="ignore"):
        recorder.parameter("w", w := np.ones(3))
        for step in range(4):
            with recorder.step():
                recorder.op("mul", type="Mul", inputs="w", outputs=(y := w * (step - 1)))
                recorder.op("inverse", type="Reciprocal", inputs="mul", outputs=(inverse := 1 / y), phase="backward")
                recorder.gradient("w", inverse)
                recorder.parameter("w", w := w - inverse)
                recorder.log("loss", y.sum())
    chain = [(link.step, link.tensor) for link in steptape.open(path).why("loss").chain]
    assert chain == [(2, "loss"), (2, "mul"), (1, "w"), (1, "w.grad"), (1, "inverse")]

    found, hit = steptape.open(demo_trace).why(), steptape.open(demo_trace).check().hits[0]
    assert (found.origin.step, found.origin.tensor) == (hit.step, hit.tensor)


def test_it_does_not_vouch_for_what_it_has_not_seen(tmp_path):
    with steptape.Recorder(tmp_path / "a", exclude="hidden") as rec, rec.step():
        rec.op("hidden", outputs=np.float32([np.nan]))
        rec.log("loss", np.nan)
    assert "neither is hidden before it" in steptape.open(tmp_path / "a").why().message
    with steptape.Recorder(tmp_path / "b", environment={"torch.level": "modules"}) as rec, rec.step():
        rec.op("fc", outputs=np.float32([np.nan]))
    assert "Only modules are recorded" in steptape.open(tmp_path / "b").why("fc").message
