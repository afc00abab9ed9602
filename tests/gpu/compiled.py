"""CUDA graphs and torch.compile. Recording must change no bit, and must see every step."""

import contextlib

import torch
from torch import nn

import steptape

STEPS = 8


def make(machine):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.LayerNorm(256), nn.GELU(), nn.Linear(256, 1)).to(machine.device)
    batches = torch.randn(STEPS, 32, 64, device=machine.device)
    return model, torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), batches


def check(machine, train):
    """`train` yields the model's output in each step. Returns the trace of level "ops"."""
    weights = []
    for level in (None, "modules", "ops"):
        model, optimizer, batches = make(machine)
        with machine.record(model, optimizer, level=level) if level else contextlib.nullcontext() as recording:
            outputs = [output.detach().cpu().clone() for output in train(model, optimizer, batches)]
        weights.append(list(model.parameters()))
        assert all(map(torch.equal, weights[0], weights[-1])), f"level {level!r} changes the run"
        if recording:
            trace = steptape.open(recording.path)
            assert (trace.steps, trace.check().hits, trace.check().not_recorded) == (list(range(STEPS)), [], [])
            machine.assert_summarised([trace.tensor("Sequential", step) for step in trace.steps], outputs)
            last = [trace.tensor(name, STEPS - 1) for name, _ in model.named_parameters()]
            machine.assert_summarised(last, weights[-1])
    return trace


def one_step(model, optimizer, batch):
    output = model(batch)
    output.square().mean().backward()
    optimizer.step()
    return output.detach()


def captured_graph(machine):
    def train(model, optimizer, batches):
        side, graph, batch = torch.cuda.Stream(), torch.cuda.CUDAGraph(), batches[0].clone()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for warm_up in batches[:3]:
                optimizer.zero_grad()
                yield one_step(model, optimizer, warm_up)
        torch.cuda.current_stream().wait_stream(side)
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            output = one_step(model, optimizer, batch)
        for real in batches[3:]:
            batch.copy_(real)
            graph.replay()
            yield output

    assert "aten::gelu_backward" in {op.op_type for op in check(machine, train).step(STEPS - 1).ops}


def inductor(machine, mode=None):
    def train(model, optimizer, batches):
        torch.compiler.reset()
        compiled = torch.compile(model, mode=mode)
        for batch in batches:
            optimizer.zero_grad()
            yield one_step(compiled, optimizer, batch)

    trace = check(machine, train)
    kernels = [op for op in trace.step(STEPS - 1).ops if op.op_type == "inductor::fused"]
    print(f"{len(kernels)} fused kernels in a step, such as {kernels[0].arguments}")
    assert {"1", "2"} <= {op.scope for op in kernels if op.phase == "forward"}
    assert any(op.phase == "backward" and op.scope == "1" for op in kernels)
    assert machine.fake or all(op.arguments.startswith("kernel=triton_") for op in kernels)
    if mode is None:
        a_nan_inside_a_kernel(machine)


class Root(nn.Module):
    def forward(self, x):
        return (x + 50).sqrt().log()


def a_nan_inside_a_kernel(machine):
    model, optimizer, batches = make(machine)
    model.insert(1, Root())
    compiled = torch.compile(model)
    with machine.record(model, optimizer, level="ops", rerunnable=True) as recording:
        for batch in (batches[0], batches[1] * 1e4):
            optimizer.zero_grad()
            one_step(compiled, optimizer, batch)
    trace = steptape.open(recording.path)
    origin, report = trace.why(recompute=True).origin, trace.rerun(0)
    assert (trace.check().hits[0].scope, origin.op_type, origin.scope) == ("1", "aten::sqrt", "1")
    assert (report.mismatched, report.unverified) == (0, 0), report
    print(f"Its rerun has {report.verified} outputs bit for bit, and {report.close} close to float64")


def reduce_overhead(machine):
    inductor(machine, "reduce-overhead")
