"""Rollouts, generation and evaluation: each is a pass of its own, checked whole and stored in part."""

import contextlib
import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn

import steptape
from support.commands import steptape_command
from support.fake_gpu import FakeGpu
from support.models import Calls, module_names, record, small_model, train_step

pytestmark = pytest.mark.usefixtures("level")


def policy():
    torch.manual_seed(0)
    root = Calls(lambda _, x: x.sqrt())
    model = Calls(lambda m, x: m.head(m.root(x.square() - (x[:, :1] == 7) * 1e6)), root=root, head=nn.Linear(3, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


@torch.no_grad()
def collect_rollout(model, calls, bad=()):
    for call in range(calls):
        model(torch.full([2, 3], 7.0 if call in bad else call / 1000))


def graphs_of(step):
    return list(dict.fromkeys(op.graph for op in step.ops if op.name == "head"))


def test_each_pass_has_its_name_and_its_step(path):
    model, optimizer = policy()

    @torch.no_grad()
    def generate():
        model(torch.ones(1, 3))

    with record(path, model, optimizer):
        for _ in range(3):
            collect_rollout(model.train(), 2)
            with torch.no_grad():
                model(torch.ones(1, 3))
            train_step(model, optimizer)
            with torch.no_grad():
                model.eval()(torch.ones(1, 3))
            generate()
    trace = steptape.open(path)
    assert trace.steps == [0, 1, 2]
    for step in map(trace.step, trace.steps):
        assert graphs_of(step) == ["rollout", "no_grad", "", "evaluation", "generation"]
    assert trace.tensor("head", 1).shape == (5, 1)


@pytest.mark.parametrize("options", [{}, {"force_device_path": True}, {"rerunnable": True, "level": "ops"}], ids=str)
def test_a_long_rollout_takes_no_more_room_than_a_short_one(tmp_path, options):
    def run(calls):
        model, optimizer = policy()
        with record(tmp_path / str(calls), model, optimizer, keep=None, **options):
            for _ in range(2):
                collect_rollout(model, calls)
                train_step(model, optimizer)
        return steptape.open(tmp_path / str(calls))

    short, long = run(10), run(300)
    assert [op.name for op in long.step(1).ops] == [op.name for op in short.step(1).ops]
    assert (short.step(1).thinned, long.step(1).thinned) == ({"rollout": 6}, {"rollout": 296})
    assert long.tensor("head.weight.grad", 1).summary == short.tensor("head.weight.grad", 1).summary
    assert "296 calls of the 'rollout' pass" in steptape_command("ls", long.path, "--step", 1).stdout
    assert "rollout" in steptape_command("check", long.path).stdout
    if "rerunnable" in options:
        assert long.rerun().mismatched == 0


@pytest.mark.parametrize("backend", ["cpu", "portable", "cuda"])
def test_the_first_bad_call_is_kept_and_named(path, level, backend):
    model, optimizer = policy()
    with (
        FakeGpu() if backend == "cuda" else contextlib.nullcontext(),
        record(path, model, optimizer, keep=None, force_device_path=backend != "cpu"),
    ):
        for step in range(3):
            collect_rollout(model, 200, bad=range(77, 200) if step == 1 else ())
            train_step(model, optimizer)
    trace = steptape.open(path)
    [hit] = trace.check().hits
    assert (hit.condition, hit.step, hit.graph, hit.scope) == ("nan", 1, "rollout", "root")
    assert level == "modules" or (hit.op_type, "x.sqrt()" in hit.source_text) == ("aten::sqrt", True)
    kept = module_names(trace, 1, "rollout").count("head")
    assert kept == (5 if backend == "cpu" else 4 + 16)
    assert trace.step(1).thinned == {"rollout": 200 - kept}
    assert trace.tensor("head.weight.grad", 1).summary.nan == 0


def test_a_mask_in_every_call_keeps_none_and_hides_no_nan(path):
    def attend(module, x):
        return module.head(x).masked_fill(torch.tensor([False, True]), -torch.inf).softmax(-1)

    model = Calls(attend, head=nn.Linear(3, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with record(path, model, optimizer, keep=None):
        for step in range(2):
            train_step(model.train(), optimizer)
            with torch.no_grad():
                for call in range(100):
                    model.eval()(torch.full([1, 3], torch.nan if (step, call) == (1, 90) else 1.0))
    trace = steptape.open(path)
    assert [trace.step(step).thinned for step in trace.steps] == [{"evaluation": 96}, {"evaluation": 95}]
    assert [(hit.step, hit.graph) for hit in trace.check().hits] == [(1, "evaluation")]


def test_a_nan_in_an_evaluation_before_training_is_seen(path):
    model, optimizer = policy()
    with record(path, model.eval(), optimizer, keep=None), torch.no_grad():
        for call in range(50):
            model(torch.full([2, 3], 7.0 if call == 40 else 1.0))
    assert [(hit.step, hit.scope) for hit in steptape.open(path).check().hits] == [(0, "root")]


def test_keeping_values_does_not_make_a_rollout_grow(path):
    model, optimizer = policy()
    with record(path, model, optimizer, keep="*"):
        collect_rollout(model, 100)
        train_step(model, optimizer)
    assert steptape.open(path).step(0).thinned == {"rollout": 96}


def test_what_is_logged_during_an_evaluation_stays(path):
    model, optimizer = policy()
    with record(path, model, optimizer, keep=None) as rec:
        train_step(model, optimizer)
        with torch.no_grad():
            for call in range(20):
                rec.log(f"score{call}", model.eval()(torch.ones(2, 3)) * 0 + call)
    trace = steptape.open(path)
    assert [trace.tensor(f"score{call}", 0).summary.max for call in range(20)] == list(range(20))


def test_passes_that_take_turns_are_bounded_too(tmp_path):
    def run(turns):
        model, optimizer = policy()
        judge = nn.Linear(1, 1)

        def generate():
            return model(torch.ones(1, 3))

        @torch.no_grad()
        def rollout():
            for _ in range(turns):
                (judge(generate() + 1) * 2).sum()

        with record(tmp_path / str(turns), {"policy": model, "judge": judge}, optimizer):
            rollout()
            train_step(model, optimizer)
        return steptape.open(tmp_path / str(turns))

    short, long = run(10), run(200)
    assert (len(long.step(0).ops), len(long.events())) == (len(short.step(0).ops), len(short.events()))
    assert long.step(0).thinned == {"generation": 196, "rollout": 196}


def test_another_threads_rollout_takes_no_op_from_training(path):
    model, optimizer = policy()

    def act():
        actor = threading.Thread(target=collect_rollout, args=(model, 6))
        actor.start()
        actor.join()

    with record(path, model, optimizer, level="ops"):
        output = model(torch.ones(2, 3))
        act()
        loss = output.exp().mean()
        act()
        loss.backward()
        optimizer.step()
    assert steptape.open(path).tensor("mean-0", 0).values() == loss.item()


def test_a_validation_without_no_grad_is_an_evaluation(path, level):
    model, optimizer = policy()
    with record(path, model, optimizer, keep=None):
        for step in range(3):
            train_step(model.train(), optimizer)
            for call in range(50):
                model.eval()(torch.full([2, 3], 7.0 if (step, call) == (1, 40) else 1.0)).square().mean().item()
    trace = steptape.open(path)
    bad_calls = 2 if level == "ops" else 1  # The ops that follow a call are kept with the next.
    assert [trace.step(step).thinned["evaluation"] for step in trace.steps] == [46, 46 - bad_calls, 46]
    assert [(hit.step, hit.graph, hit.scope) for hit in trace.check().hits] == [(1, "evaluation", "root")]


def test_training_in_eval_mode_is_still_training(path):
    model, optimizer = policy()
    with record(path, model, optimizer):
        for step in range(3):
            train_step(model.train(step == 0), optimizer)
        for _ in range(3):  # Only the first of these looks like a validation.
            sum(model(torch.ones(3, 3)).sum() for _ in range(6)).backward()
            optimizer.step()
    trace = steptape.open(path)
    assert trace.steps == list(range(6))
    assert [module_names(trace, step).count("head") for step in (1, 2, 4, 5)] == [1, 1, 6, 6]


def test_the_name_of_the_whole_loop_says_nothing_about_its_calls(path):
    model, optimizer = policy()

    def train_with_rollouts():
        for _ in range(3):
            train_step(model.train(), optimizer)
            with torch.no_grad():
                model.eval()(torch.ones(1, 3))

    with record(path, model, optimizer):
        train_with_rollouts()
    trace = steptape.open(path)
    assert [graphs_of(trace.step(step)) for step in trace.steps] == [["", "evaluation"]] * 3


@pytest.mark.parametrize("lowest_noise", [0.0, 0.01])
def test_a_sampler_that_ends_in_nan_is_found_and_a_metric_is_not(path, lowest_noise):
    model = nn.Linear(3, 3)
    with record(path, model, optimizer := torch.optim.SGD(model.parameters()), level="ops", keep=None):
        train_step(model, optimizer)
        with torch.inference_mode():
            x = torch.randn(4, 3)
            for noise in torch.linspace(0.1, lowest_noise, 30):
                x = x - noise / noise.sqrt() * model.eval()(x)
            hits = (x > 1e9).sum(0)
            hits / hits
    found = [(hit.op_type, hit.source_text[:5]) for hit in steptape.open(path).check().hits]
    assert found == ([] if lowest_noise else [("aten::div", "x = x")])


def test_the_replicas_of_data_parallel_count_as_their_model(path):
    """Without a GPU, nn.DataParallel calls its module directly. So this replicates and runs it as it would with two."""

    def replicate(module):
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replicate(child) for name, child in module._modules.items()}
        for name, parameter in module._parameters.items():
            setattr(replica, name, parameter.clone())
        return replica

    class OnTwoDevices(nn.DataParallel):
        def forward(self, x):
            halves = list(x.chunk(2))

            def work(index, replica):
                halves[index] = replica(halves[index])

            threads = [threading.Thread(target=work, args=(index, replicate(self.module))) for index in (0, 1)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return torch.cat(halves)

    model, optimizer = small_model()
    plain, batch = copy.deepcopy(model), torch.randn(5, 3)
    with record(path, model, optimizer):
        for _ in range(2):
            OnTwoDevices(model)(batch).sum().backward()
            optimizer.step()
    trace = steptape.open(path)
    assert trace.steps == [0, 1]
    outputs = sorted((trace.tensor("2", 0, call=call).values() for call in (0, 1)), key=len, reverse=True)
    np.testing.assert_allclose(np.concatenate(outputs), plain(batch).detach(), rtol=1e-6)
    assert {trace.tensor("input.0", 1, call=call).shape for call in (0, 1)} == {(3, 3), (2, 3)}
