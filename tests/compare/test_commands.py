"""Scripts that know nothing of Steptape, through `steptape record` and `steptape compare`; and the Python calls."""

import dataclasses

import pytest
import torch
from torch import nn

import steptape
import steptape.testing
import steptape.torch
from support import scripts
from support.commands import steptape_command, steptape_json
from support.comparing import assert_blames, assert_same, compare_traces

pytestmark = pytest.mark.slow

# Each takes "reference", "fixed" or "broken".
RECURRENCE = """
import sys, torch
torch.manual_seed(0)
class Scan(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.read = torch.nn.Linear(6, 12), torch.nn.Linear(6, 2)
        self.register_buffer("clock", torch.randn(8, 6))
    def forward(self, x, past=None):
        start = 0 if past is None or sys.argv[1] == "broken" else len(past)
        clock = self.clock[start : start + len(x)]
        gate, memory = self.mix(x * clock.sin()).split(6, 1)
        self.past = memory if past is None else torch.cat([past, memory])
        return self.read(gate[-1].sigmoid() * self.past.mean(0))
model, x = Scan().eval(), torch.randn(8, 6)
with torch.no_grad():
    model(x[:3])
    for n in range(3, 8):
        model(x[: n + 1]) if sys.argv[1] == "reference" else model(x[n : n + 1], model.past)
"""
TWO_MODELS = """
import sys, torch
torch.manual_seed(0)
body, head = torch.nn.Linear(5, 7), torch.nn.Linear(7, 1)
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1, momentum=0.9)
teacher = torch.nn.Linear(5, 1).requires_grad_(False)
for x in torch.randn(40, 6, 5):
    optimizer.zero_grad()
    for part in x.split(6 if sys.argv[1] == "reference" else 4):
        errors = (head(body(part).tanh()) - teacher(part)).square()
        loss = errors.mean() / 2 if sys.argv[1] == "broken" else errors.sum() / len(x)
        loss.backward()
    optimizer.step()
"""


def record_each(folder, program):
    (folder / "program.py").write_text(program)
    for way in ("reference", "fixed", "broken"):
        done = scripts.record(folder, "program.py", way, flags=("-o", way, "--rerunnable"))
        assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="module")
def decoding(tmp_path_factory):
    return record_each(tmp_path_factory.mktemp("decoding"), RECURRENCE)


@pytest.fixture(scope="module")
def training(tmp_path_factory):
    return record_each(tmp_path_factory.mktemp("training"), TWO_MODELS)


def test_the_command_on_a_cache_that_is_part_of_another_tensor(decoding):
    assert "The runs are equivalent" in steptape_command("compare", "reference", "fixed", cwd=decoding).stdout
    printed = steptape_command("compare", "reference", "broken", cwd=decoding, status=1).stdout
    assert "clock = self.clock[start" in printed.partition("The lines that fed them in B")[2]


def test_python_has_the_fields_of_the_json(decoding):
    answer = steptape_json("compare", "reference", "broken", cwd=decoding, status=1)
    assert dataclasses.asdict(steptape.compare(decoding / "reference", steptape.open(decoding / "broken"))) == answer
    assert answer["suspects"]["b"][0]["step"] == 1


def test_steps_of_each_run(decoding):
    report = steptape.compare(decoding / "reference", decoding / "broken", steps=0)
    assert (report.verdict, report.steps) == ("equivalent", steptape.Both([0], [0]))
    with pytest.raises(steptape.NotRecorded, match="lacks step 9"):
        steptape.compare(decoding / "reference", decoding / "broken", steps_b=9)
    with pytest.raises(steptape.InvalidArgument, match="steps_a is empty"):
        steptape.compare(decoding / "reference", decoding / "broken", steps_a=range(3, 3))


def test_a_trace_against_itself(decoding):
    assert "A and B are the same trace." in compare_traces(decoding / "fixed", decoding / "fixed").details


def test_training_with_a_model_that_turns_up_within_the_first_step(training):
    report = compare_traces(training / "reference", training / "fixed")
    assert_same(report)
    assert "32 of B's 40 rerunnable steps" in str(report)
    assert_blames(compare_traces(training / "reference", training / "broken"), "loss = ", side="a")
    assert steptape.open(training / "fixed").rerun("0-2").mismatched == 0


def test_a_run_that_was_killed_before_its_last_steps(training, tmp_path):
    (tmp_path / "killed.py").write_text(
        TWO_MODELS.replace("(40, 6, 5):", "(40, 6, 5)[:4]:") + "import os, time; time.sleep(1); os.kill(os.getpid(), 9)"
    )
    scripts.record(tmp_path, "killed.py", "fixed", flags=("-o", "killed", "--rerunnable"))
    report = steptape_json("compare", training / "reference", tmp_path / "killed", status=3)
    assert (report["reason"], "B died after step" in report["message"]) == ("ended_early", True)


def test_weights_that_have_drifted_apart_decide_nothing(training):
    report = compare_traces(training / "reference", training / "broken", [20], [20])
    assert (report.verdict, report.reason) == ("undecided", "other_weights")


RANKS = """
import os, sys, torch
import torch.distributed.nn
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
rank, model, batches = int(os.environ["RANK"]), torch.nn.Linear(4, 4), torch.randn(2, 3, 4)
if sys.argv[1] == "trains":
    model = torch.nn.parallel.DistributedDataParallel(model)
    model(batches[rank]).square().sum().backward()
else:
    model.weight.data *= 1.001 if sys.argv[1] == "broken" and rank else 1
    model(batches[rank])
torch.distributed.destroy_process_group()
"""


def test_every_rank_counts(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    for way in ("healthy", "broken", "trains"):
        done = scripts.record(
            tmp_path, *scripts.TORCHRUN, "--nproc-per-node=2", "ranks.py", way, flags=("-o", way, "--rerunnable")
        )
        assert done.returncode == 0, done.stderr
    assert "All 2 ranks are equivalent" in steptape_command("compare", "healthy", "healthy", cwd=tmp_path).stdout
    assert steptape_json("compare", "healthy", "broken", cwd=tmp_path, status=1)["suspects"]["b"][0]["rank"] == 1
    assert "it is a collective" in steptape_json("compare", "trains", "trains", cwd=tmp_path, status=3)["message"]


def test_unrelated_runs(decoding, training):
    report = steptape_json("compare", decoding / "reference", training / "reference", status=1)
    assert "Only B computes gradients, so only outputs are compared." in report["details"]


def test_assert_equivalent(tmp_path):
    torch.manual_seed(0)
    norm, x = nn.RMSNorm(8, eps=1e-6), torch.randn(5, 8)

    def by_hand(x, eps=1e-6):
        return x / (x.square().mean(1, keepdim=True) + eps).sqrt()

    state = torch.get_rng_state()
    assert steptape.testing.assert_equivalent(norm, by_hand, x, path=tmp_path).gap < 1e-14
    assert torch.equal(torch.get_rng_state(), state)
    assert steptape.open(tmp_path / "b").steps == [0]
    with pytest.raises(AssertionError, match=r"(?s)different.*1e-06.*1e-05.*x\.square\(\)"):
        steptape.testing.assert_equivalent(lambda x, eps: norm(x), by_hand, x, kwargs={"eps": 1e-5}, path=tmp_path)


def test_assert_equivalent_gives_each_function_the_same_arguments_and_draws():
    x = torch.randn(5, 8)
    before = x.clone()
    steptape.testing.assert_equivalent(lambda x: x.exp_() + torch.rand(8), lambda x: torch.rand(8) + x.exp(), x)
    assert torch.equal(x, before)


def test_assert_equivalent_fails_if_it_cannot_tell():
    with pytest.raises(AssertionError, match="undecided"):
        steptape.testing.assert_equivalent(lambda: None, lambda: None)


def test_an_exception_of_a_function_reaches_the_test():
    with pytest.raises(ZeroDivisionError):
        steptape.testing.assert_equivalent(lambda: 1 / 0, lambda: None)
