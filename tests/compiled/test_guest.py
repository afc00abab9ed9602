"""What else may happen around a compiled graph leaves the run and the recording whole."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import steptape
from support.models import Calls, line_of, record, small_model, train_step

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


def test_an_interrupt_inside_a_graph(path):
    interrupts = [KeyboardInterrupt]

    @torch.library.custom_op("compiled_test::interrupted", mutates_args=())
    def interrupted(x: torch.Tensor) -> torch.Tensor:
        if interrupts:
            raise interrupts.pop()
        return x.clone()

    interrupted.register_fake(torch.empty_like)
    model, optimizer = small_model()
    with record(path, model, optimizer, rerunnable=True):
        train_step(model, optimizer)
        with pytest.raises(KeyboardInterrupt):
            torch.compile(lambda x: interrupted(x.sin()))(torch.ones(3))
        for _ in range(2):
            train_step(model, optimizer)
    trace = steptape.open(path)
    assert trace.rerun(2).verified == trace.rerun(0).verified > 0


def test_an_index_out_of_range_is_placed_in_its_kernel(path):
    model = Calls(lambda m, ids: m.fc(m.table(ids)), table=nn.Embedding(4, 8), fc=nn.Linear(8, 1))
    with pytest.raises(RuntimeError, match="out of bounds"), record(path, model):
        torch.compile(model)(torch.tensor([1, 7]))
    (hit,) = steptape.open(path).check().hits
    assert (hit.condition, hit.tensor, hit.op_type) == ("exception", "table/fused-0", "inductor::fused")
    assert "m.table(ids)" in line_of(hit)


def test_one_thread_trains_while_another_compiles(path):
    (model, optimizer), tracing, trained = small_model(), threading.Event(), threading.Event()

    def backend(graph, _):
        tracing.set()
        trained.wait(60)
        return graph.forward

    compiler = threading.Thread(target=torch.compile(lambda x: x + 1, backend=backend), args=[torch.ones(1)])
    with record(path, model, optimizer):
        train_step(model, optimizer)
        compiler.start()
        assert tracing.wait(60)
        train_step(model, optimizer)
        trained.set()
        compiler.join()
    before, during = ([op.name for op in steptape.open(path).step(step).ops] for step in (0, 1))
    assert during == before


def test_a_backends_own_object_is_only_called(path):
    class Runner:
        def __init__(self, graph, _):
            self.run = graph.forward

        def __call__(self, *inputs):
            return self.run(*inputs)

        def __eq__(self, other):
            raise AssertionError

        __hash__ = object.__hash__

    model, optimizer = small_model()
    with record(path, model, optimizer):
        train_step(torch.compile(model, backend=lambda graph, inputs: Runner(graph, inputs)), optimizer)
    assert "aten::addmm" in {op.op_type for op in steptape.open(path).step(0).ops}


def test_dynamos_globals_are_its_own_and_a_dropped_model_is_freed(path):
    scope = {"nn": nn}
    exec("def run(model, x):\n    return model(x).sum()", scope)
    model, optimizer = small_model()
    run, freed = torch.compile(scope["run"]), weakref.ref(model[0].weight)
    run(model, torch.ones(5, 3))
    before = dict(scope)
    with record(path, model, optimizer):
        run(model, torch.ones(5, 3)).backward()
        optimizer.step()
        assert scope == before
    del model, optimizer
    gc.collect()
    assert freed() is None
    assert "0/addmm-0" in {op.name for op in steptape.open(path).step(0).ops}
