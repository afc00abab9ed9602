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
