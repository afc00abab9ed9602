"""Where steps begin and end, at both levels."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import steptape
import steptape.torch
from steptape._messages import warn_once
from support.models import Calls, module_names, record, small_model, train_step

pytestmark = pytest.mark.usefixtures("level")


def test_accumulation_evaluation_and_several_optimizers(path):
    model, _ = small_model()
    optimizers = [torch.optim.SGD(model[i].parameters(), lr=0.1) for i in (0, 2)]
    with record(path, model, optimizers, start_step=10) as rec:
        for step in range(2):
            model.train().zero_grad()
            for _ in range(3):
                model(torch.randn(5, 3)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
            with torch.no_grad():
                for _ in range(6):
                    model.eval()(torch.randn(7, 3))
            rec.log("validation", step)
    trace = steptape.open(path)
    assert trace.steps == [10, 11]
    assert module_names(trace, 11) == ["0", "1", "2", "Sequential"] * 3
    assert module_names(trace, 11, "evaluation") == ["0", "1", "2", "Sequential"] * 4
    assert [trace.tensor("0", 11, call=call).shape for call in (2, 3)] == [(5, 4), (7, 4)]
    assert trace.tensor("validation", 11).values() == 1
    assert trace.tensor("2.bias.grad", 11, call=0).values() == 5
    np.testing.assert_array_equal(trace.tensor("0.weight.grad", 11).values(), model[0].weight.grad)


def test_without_an_optimizer_each_call_is_a_step_on_any_thread(path):
    together = threading.Barrier(2)
    model = Calls(lambda m, x: (together.wait(), m.inner(x))[1], inner=nn.ReLU())

    def serve(request):
        for _ in range(3):
            model(torch.full([2], request))
            rec.log("request", request)

    with record(path, model) as rec:
        threads = [threading.Thread(target=serve, args=[request]) for request in (1.0, 2.0)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    trace = steptape.open(path)
    assert len(trace.steps) == 6
    assert all(
        trace.tensor("inner", step).summary.max == trace.tensor("request", step).values() for step in trace.steps
    )


def test_an_update_that_the_scaler_skips_is_still_a_step(path):
    model, optimizer = small_model()
    scaler, plain_update = torch.amp.GradScaler("cpu"), torch.amp.GradScaler.update
    with record(path, model, optimizer, every=2):
        for step in range(7):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(5, 3)).sum() * (torch.nan if step >= 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
    trace = steptape.open(path)
    assert trace.steps == [0, 2, 4, 6]
    marks = [(trace.step(step).skipped, trace.step(step).loss_scale) for step in trace.steps]
    assert marks == [(False, 2**16), (False, 2**16), (True, 2**15), (True, 2**13)]
    assert torch.amp.GradScaler.update is plain_update


@pytest.mark.slow
def test_a_step_that_never_ends_is_mentioned(path, capfd):
    warn_once.cache_clear()
    model, optimizer = small_model()
    with record(path, model, optimizer, keep=None):
        for _ in range(1100):
            model(torch.ones(3))
    assert capfd.readouterr().err.count("a step has not ended") == 1


def test_pausing_between_iterations_leaves_whole_steps(path):
    model, optimizer = small_model()
    with record(path, model, optimizer) as rec:
        for step in range(4):
            rec.pause() if step == 2 else rec.resume()
            train_step(model, optimizer)
    trace = steptape.open(path)
    assert trace.steps == [0, 1, 3]
    assert [missing.reason for missing in trace.check().not_recorded] == ["the trace lacks step 2"]
    assert all(trace.tensor("0.weight", step).has_values for step in trace.steps)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_is_a_phase_and_no_step(path, reentrant):
    model = Calls(lambda m, x: checkpoint(m.body, x.requires_grad_(), use_reentrant=reentrant), body=small_model()[0])
    optimizer = torch.optim.SGD(model.parameters())
    with record(path, model, optimizer):
        for _ in range(2):
            train_step(model, optimizer)
    trace = steptape.open(path)
    assert trace.steps == [0, 1]
    assert [trace.tensor("body.0", 1, call=call).place.phase for call in (0, 1)] == ["forward", "recompute"]


def test_loader_workers_that_use_the_model_write_nothing(path):
    model, optimizer = small_model()
    loader = torch.utils.data.DataLoader(
        range(3), num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: model(torch.ones(3)).item()
    )
    with record(path, model, optimizer):
        train_step(model, optimizer)
        for _ in loader:
            train_step(model, optimizer)
    trace = steptape.open(path)
    assert (trace.steps, trace.gaps, len(module_names(trace, 1))) == ([0, 1, 2, 3], [], 4)


def test_an_exception_leaves_the_step_that_it_hit(path):
    model, optimizer = small_model()

    def run():
        with record(path, model, optimizer):
            train_step(model, optimizer)
            model[2] = nn.Linear(9, 1)
            train_step(model, optimizer)

    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        run()
    trace = steptape.open(path)
    assert [trace.step(step).interrupted for step in trace.steps] == [False, True]
    assert module_names(trace, 1) == ["0", "1"]


def test_steps_go_on_after_ctrl_c_inside_a_call(path):
    def forward(module, interrupt):
        if interrupt:
            raise KeyboardInterrupt
        return torch.ones(1)

    with record(path, model := Calls(forward)):
        with pytest.raises(KeyboardInterrupt):
            model(True)
        for _ in range(3):
            model(False)
    assert steptape.open(path).steps == [0, 1, 2, 3]


def test_a_server_tags_concurrent_requests(path):
    together = threading.Barrier(4)
    model = Calls(lambda m, x: (together.wait(), m.inner(x + 1))[1], inner=nn.ReLU())

    def serve(request):
        with rec.tags(request=request), torch.inference_mode():
            for token in range(2):
                with rec.tags(token=token):
                    model(torch.full([2], request * 10.0 + token))

    with record(path, model) as rec, ThreadPoolExecutor(4) as pool:
        list(pool.map(serve, range(8)))
        rec.flush()
        trace = steptape.open(path)  # Each step closed with its block, though its thread lives on.
    seen = {tuple(trace.step(step).tags.values()): trace.tensor("inner", step).summary.max for step in trace.steps}
    assert seen == {(str(r), str(t)): r * 10 + t + 1 for r in range(8) for t in range(2)}


def test_the_steps_of_threads_that_have_ended_are_closed(path):
    with record(path, model := nn.ReLU()) as rec:
        for _ in range(5):
            (thread := threading.Thread(target=model, args=[torch.ones(1)])).start()
            thread.join()
        rec.flush()
        assert steptape.open(path).steps == [0, 1, 2, 3]


@pytest.mark.parametrize("make", [torch.optim.LBFGS, torch.optim.SGD])
def test_a_closure_is_forward_and_backward_inside_the_step(path, make):
    model, _ = small_model()
    optimizer, x, gradients = make(model.parameters(), lr=0.1), torch.randn(5, 3), []

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        gradients.append(model[0].weight.grad.clone())
        return loss

    with record(path, model, optimizer):
        optimizer.step(closure)
        gradients.clear()
        optimizer.step(closure=closure)
    trace = steptape.open(path)
    assert trace.steps == [0, 1]
    recorded = [tensor.values() for tensor in trace.tensors(1, "0.weight.grad")]
    np.testing.assert_array_equal(recorded, gradients)


def test_a_loop_on_another_thread_with_busy_neighbours(path):
    model, optimizer = small_model()
    stop = threading.Event()

    def neighbour():
        while not stop.is_set():
            torch.full([3], -1.0, requires_grad=True).sqrt().sum().backward()

    with record(path, model, optimizer), ThreadPoolExecutor(2) as pool:
        busy = pool.submit(neighbour)
        pool.submit(lambda: [train_step(model, optimizer) for _ in range(20)]).result()
        stop.set()
        busy.result()
    trace = steptape.open(path)
    assert len({tuple(op.name for op in trace.step(step).ops) for step in trace.steps}) == 1
    assert (len(trace.steps), trace.check().hits) == (20, [])


def test_a_frozen_teacher_that_is_called_first_begins_the_step(path):
    (student, optimizer), teacher = small_model(), nn.Linear(3, 1).eval()
    with record(path, {"student": student, "teacher": teacher}, optimizer):
        for step in range(3):
            with torch.no_grad():
                target = teacher(torch.full([3], float(step)))
            (student.train()(torch.ones(3)) - target).backward()
            optimizer.step()
            with torch.no_grad():
                student.eval()
                teacher(torch.full([3], -1.0))
            student.train()
    trace = steptape.open(path)
    assert [[t.summary.max for t in trace.tensors(step, "input.0")] for step in trace.steps] == [
        [k, 1, -1] for k in range(3)
    ]


def test_without_an_optimizer_a_backward_pass_on_another_thread_joins_the_step(path):
    model, _ = small_model()
    with record(path, model), ThreadPoolExecutor(1) as autograd:  # As on an accelerator.
        autograd.submit(model(torch.ones(3)).backward).result()
    np.testing.assert_array_equal(steptape.open(path).tensor("0.weight.grad", 0).values(), model[0].weight.grad)


def test_a_strict_export_works_and_is_no_step(path):
    model, optimizer = small_model()
    with record(path, model, optimizer):
        torch.export.export(model, (torch.ones(3),), strict=True)
        train_step(model, optimizer)
    assert module_names(steptape.open(path), 0) == ["0", "1", "2", "Sequential"]
