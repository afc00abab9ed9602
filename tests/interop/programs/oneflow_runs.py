"""Trains with OneFlow, alone or as one of two ranks, with and without Steptape.

Each run leaves OneFlow's own values in NAME.RANK.npz, under "STEP/TENSOR", and a recorded one its trace in NAME.
"""

import contextlib
import copy
import json
from pathlib import Path

import numpy as np
import oneflow as flow
from oneflow import nn

import steptape.oneflow

RANK = flow.env.get_rank()
S, B, P = flow.sbp.split, flow.sbp.broadcast, flow.sbp.partial_sum
facts = {}


class Run:
    def __init__(self, name, **options):
        self.name, self.options, self.values = name, {"keep": "*", "strict": True} | options, {}
        flow.manual_seed(1)

    @contextlib.contextmanager
    def recording(self, *arguments):
        if self.name.endswith("bare"):
            yield None
        else:
            with steptape.oneflow.record(self.name, *arguments, **self.options) as rec:
                yield rec
            facts[f"{self.name}.faults"] = rec.stats.faults
        np.savez(f"{self.name}.{RANK}", **self.values)

    def note(self, step, tensors):
        self.values |= {f"{step}/{name}": tensor.numpy().copy() for name, tensor in tensors}

    def train(self, rec, step, model, optimizer, x, **keywords):
        output = model(x, **keywords)
        loss = (output * output).mean()
        optimizer.zero_grad()
        loss.backward()
        self.note(step, [("input.0", x), (type(model).__name__, output), *model.inner.items()])
        self.note(step, [(f"{name}.grad", parameter.grad) for name, parameter in model.named_parameters()])
        optimizer.step()
        self.note(step, model.state_dict().items())
        for name, parameter in model.named_parameters():
            self.note(step, [(f"{name}.opt.{key}", value) for key, value in optimizer._state[parameter].items()])
        loss = loss.to_global(sbp=B) if loss.is_global else loss
        facts.setdefault(f"{self.name}.losses", []).append(float(loss.numpy()))
        if rec:
            rec.log("loss", loss)


def batch(step, *shape):
    return flow.tensor(np.random.RandomState(step).randn(*shape).astype(np.float32))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)
        self.norm = nn.BatchNorm1d(4)
        self.drop = nn.Dropout(0.25)
        self.head = nn.Linear(4, 2)

    def forward(self, x, scale):
        hidden = self.fc(x * scale)
        dropped = self.drop(self.norm(hidden))
        self.inner = {"fc": hidden.detach(), "drop": dropped.detach()}
        return self.head(hidden + dropped)


def train_local(name, rate=0.01, poison=None, **options):
    run = Run(name, **options)
    model = Net()
    optimizer = flow.optim.Adam(model.parameters(), lr=rate)
    step_before = optimizer.step
    run.note("initial", model.state_dict().items())
    with run.recording(model, optimizer) as rec:
        for step in range(4):
            run.train(
                rec, step, model, optimizer, batch(step, 6, 4), scale=flow.tensor(np.nan if step == poison else 2.0)
            )
            if step == 1:
                with flow.no_grad():
                    model.eval()(batch(9, 1, 4), scale=1)
                    copy.deepcopy(model)(batch(9, 1, 4), scale=1)
                model.train()
    facts[f"{name}.restored"] = optimizer.step is step_before


def infer(name):
    run, model = Run(name), nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Identity()).eval()
    with run.recording(model) as rec, flow.no_grad():
        run.note(0, [("Sequential", model(batch(0, 2, 4)))])
        with contextlib.suppress(Exception):
            model(batch(1, 2, 5))
        run.note(2, [("Sequential", model(batch(2, 2, 4)))])
        narrow = batch(3, 5).to(flow.bfloat16)
        rec.log("narrow", narrow)
        facts["narrow"] = narrow.numpy().tolist()


def validate_with_gradients(name):
    """Each call's graph holds its input of 8 MB, which is freed with it."""
    run, model = Run(name, keep=[]), nn.Linear(2000, 1).eval()
    resident = []
    with run.recording(model, flow.optim.SGD(model.parameters(), lr=0.1)):
        for _ in range(40):
            model(flow.ones(1000, 2000)).numpy()
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * 4096)
    facts["batches_held"] = (resident[-1] - resident[9]) / 8e6


class Parallel(nn.Module):
    """Columns of the first layer and rows of the second are split, unevenly, so the output is a partial sum."""

    def __init__(self, placement):
        super().__init__()
        self.up = nn.Linear(4, 5).to_global(placement, B).to_global(sbp=S(0))
        self.act = nn.Tanh()
        self.down = nn.Linear(5, 3, bias=False).to_global(placement, B).to_global(sbp=S(1))
        self.gain = nn.Parameter(flow.ones(3).to_global(placement, B))

    def forward(self, x):
        up = self.up(x)
        down = self.down(self.act(up))
        self.inner = {"up": up, "down": down}
        return down.to_global(sbp=B) * self.gain


def train_global(name, sbp=B, **options):
    run, placement = Run(name, **options), flow.placement("cpu", [0, 1])
    model = Parallel(placement)
    optimizer = flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    run.note("initial", model.state_dict().items())
    with run.recording(model, optimizer) as rec:
        for step in range(3):
            run.train(rec, step, model, optimizer, batch(step, 7, 4).to_global(placement, B).to_global(sbp=sbp))
    facts[f"{name}.sbp"] = {key: str(tensor.sbp[0]) for key, tensor in model.inner.items()}


def pass_through(name):
    """A mesh of two axes, and a stage that only rank 1 has."""
    run, mesh, last = Run(name), flow.placement("cpu", [[0], [1]]), flow.placement("cpu", [1])
    models = {"mesh": nn.Identity(), "stage": nn.Linear(3, 2).to_global(last, B)}
    with run.recording(models) as rec:
        x = batch(0, 3, 5).to_global(mesh, [B, B]).to_global(sbp=[S(1), B])
        run.note(0, [("mesh", models["mesh"](x))])
        output = models["stage"](batch(1, 2, 3).to_global(last, B))
        rec.log("total", output.sum())
        run.note(1, [("stage", output), ("stage.weight", models["stage"].weight)])


def error_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def alone():
    train_local("local")
    train_local("local-bare")
    train_local("local-again")
    train_local("local-faster", rate=0.1)
    train_local("local-nan", poison=2)
    infer("inference")
    validate_with_gradients("validation")
    recording = steptape.oneflow._OneFlowRecording
    recording._names_held_by = lambda *_: 1 / 0
    train_local("local-faulty", strict=False)
    facts["strict"] = error_of(train_local, "local-strict")


def as_one_of_two():
    train_global("global")
    train_global("global-bare")
    train_global("rows", sbp=S(0))
    train_global("one-sided", enabled=RANK == 0)  # This would hang if recording took both ranks.
    pass_through("placements")


before = nn.Module.__call__, flow.autograd.backward
alone() if flow.env.get_world_size() == 1 else as_one_of_two()
facts["restored"] = (nn.Module.__call__, flow.autograd.backward) == before
Path(f"facts.{RANK}.json").write_text(json.dumps(facts))
