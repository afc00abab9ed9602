"""Compiled kernels on the device's path, and inside the CUDA graphs of `mode="reduce-overhead"`.

Inductor captures no graph on a CPU, so these tests capture its wrapper as it would: inside the graph's own call, after
a call that warms it up.
"""

import pytest
import torch
from torch import nn
from torch._dynamo.callback import CallbackTrigger, callback_handler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.output_code import CompiledFxGraph

import steptape
from support.models import record
from support.summaries import assert_agree

pytestmark = pytest.mark.slow

STEPS, BAD_STEP = 5, 4


class Root(nn.Module):
    def forward(self, x):
        return (x + 50).sqrt()


class Captured:
    def __init__(self, graph, monkeypatch):
        self.function, self.calls, self.graph = graph.current_callable, 0, torch.cuda.CUDAGraph()
        for module in (module for module in PyCodeCache.modules if module.key == graph.cache_key):
            for name in (name for name in vars(module) if name.startswith("cpp_fused")):
                monkeypatch.setattr(module, name, self.capturing(getattr(module, name)))

    def capturing(self, kernel):
        def launch(*arguments):
            kernel(*arguments)
            if self.calls == 2:
                self.graph.add(lambda: kernel(*arguments))

        return launch

    def __call__(self, inputs):
        self.calls += 1
        if self.calls == 1:
            return self.function(inputs)
        if self.calls == 2:
            self.inputs = [given if isinstance(given, nn.Parameter) else given.clone() for given in inputs]
            with (
                callback_handler.install_callbacks(CallbackTrigger.CUDAGRAPH_RECORDING, ""),
                torch.cuda.graph(self.graph),
            ):
                self.results = self.function(list(self.inputs))
        for static, given in zip(self.inputs, inputs, strict=True):
            if static is not given:
                static.copy_(given)
        self.graph.replay()
        return [result if result is None else result.detach() for result in self.results]


def train(path, **options):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 8), Root(), nn.Linear(8, 1))
    optimizer, compiled = torch.optim.SGD(model.parameters(), lr=0.01), torch.compile(model)
    with record(path, model, optimizer, keep=(), **options):
        for step in range(STEPS):
            if step == BAD_STEP:
                model[2].bias.data.fill_(-99)
            optimizer.zero_grad()
            compiled(torch.randn(5, 3)).square().mean().backward()
            optimizer.step()
    return steptape.open(path)


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.usefixtures("gpu")
def test_a_device_gives_the_kernels_of_the_host(tmp_path, monkeypatch, is_captured):
    host, post_compile = train(tmp_path / "host"), CompiledFxGraph.post_compile

    def capture_it(graph, *arguments, **keywords):
        post_compile(graph, *arguments, **keywords)
        graph.current_callable = Captured(graph, monkeypatch)

    if is_captured:
        monkeypatch.setattr(CompiledFxGraph, "post_compile", capture_it)
    device = train(tmp_path / "device", force_device_path=True)
    for step in range(STEPS - 1):
        names = [op.name for op in host.step(step).ops if op.scope and op.outputs == 1 and op.kind == "output"]
        assert {"3/fused-0", "3", "3/fused-0/backward/fused-0", "2/addmm-0/backward/mm-0"} <= set(names)
        for name in names:
            assert_agree(device.tensor(name, step).summary, host.tensor(name, step).summary)
    report = device.check()
    assert ([(hit.step, hit.tensor) for hit in report.hits], report.not_recorded) == ([(BAD_STEP, "3/fused-0")], [])
