"""`steptape record` on scripts that know nothing of it."""

import os
import signal
import subprocess
import sys

import pytest

import steptape
from steptape._cache import cache_directory
from support.commands import BIN, steptape_command, wait_for

pytestmark = pytest.mark.slow

HEAD = """
import os, sys, torch
from torch import nn
torch.manual_seed(0)
def make(): return nn.Sequential(nn.Linear(2, 4), nn.ReLU(), nn.Linear(4, 2))
def train(model, optimizer, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := nn.MSELoss()(model(torch.randn(5, 2)), torch.ones(5, 2))).backward()
        optimizer.step()
    return loss.item()
"""


def run(tmp_path, body, *flags, launcher=(), status=0):
    (tmp_path / "train.py").write_text(HEAD + body)
    return steptape_command(
        "record", *flags, "--", sys.executable, *launcher, "train.py", "--lr", status=status, cwd=tmp_path
    )


def losses(folder):
    return [(event.step, event.value) for event in steptape.open(folder / "run").events() if event.name == "loss"]


def test_options_arguments_output_and_exit_status_pass_through(tmp_path):
    body = "os.chdir('/')\nm = make()\nprint(train(m, torch.optim.Adam(m.parameters()), 5), sys.argv[1:])\nsys.exit(7)"
    (tmp_path / "steptape.toml").write_text("every = 2")
    done = run(tmp_path, body, "--keep", "gradients", "--keep", "0/*", "--start-step", "10", status=7)
    plain = subprocess.run([sys.executable, "train.py", "--lr"], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == plain.stdout
    trace = steptape.open(tmp_path / "steptape-trace")
    assert (trace.steps, trace.attempts[0].finished) == ([10, 12, 14], True)
    kept = [trace.tensor(name, 12).has_values for name in ("0/addmm-0", "2.bias.grad", "2.bias.opt.exp_avg")]
    assert kept == [True, True, False]


@pytest.mark.parametrize("level", ["modules", "ops"])
def test_what_the_script_differentiates_is_its_loss(tmp_path, level):
    body = """
from torch.utils.checkpoint import checkpoint
model, scalers = make(), [torch.amp.GradScaler("cpu", scale, growth_interval=1) for scale in (8.0, 512.0)]
optimizers = [torch.optim.SGD(model[i].parameters(), lr=0.1) for i in (0, 2)]
for _ in range(3):
    for scaler in scalers:
        loss = checkpoint(lambda x: model(x).square().mean(), torch.randn(5, 2, requires_grad=True), use_reentrant=True)
        scaler.scale(loss).backward()
        print(loss.item())
    (scaler.scale(model(torch.ones(2)).sum()) * 0).backward()
    for scaler, optimizer in zip(scalers, optimizers):
        scaler.step(optimizer); scaler.update()
"""
    printed = run(tmp_path, body, "-o", "run", "--strict", "--level", level).stdout.split()
    assert losses(tmp_path) == [(i, float(printed[2 * i]) + float(printed[2 * i + 1])) for i in range(3)]
    batches = [event.value for event in steptape.open(tmp_path / "run").events() if event.name == "batch_loss"]
    assert batches == [*map(float, printed)]


def test_each_form_of_a_training_pass_has_its_loss_and_an_analysis_has_none(tmp_path):
    body = """
class Marked(torch.Tensor): pass
def fail(loss):
    loss.register_hook(lambda _: 1 / 0)
    try: loss.backward()
    except ZeroDivisionError: pass
def scripted(loss: torch.Tensor): torch.autograd.backward([loss])
if hasattr(torch.jit, "script"): torch.jit.script(scripted)
model = make()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for form in [scripted, lambda l: l.backward(torch.ones(())), lambda l: l.as_subclass(Marked).backward(), fail] * 3:
    optimizer.zero_grad()
    form(loss := (model(torch.ones(5, 2)) - 5).square().mean())
    print(loss.item())
    torch.autograd.grad(model(torch.ones(2)).sum(), model[0].bias)
    optimizer.step()
(model.eval()(x := torch.ones(2, requires_grad=True)).sum().abs() * 1e3).backward(inputs=[x])
"""
    printed = run(tmp_path, body, "-o", "run", "--strict").stdout.split()
    assert losses(tmp_path) == list(enumerate(map(float, printed)))
    assert steptape.open(tmp_path / "run").check().hits == []


def test_a_copied_scaler_is_known_and_no_hook_of_the_script_runs_twice(tmp_path):
    body = """
import copy
model, scaler, stored = make(), copy.deepcopy(torch.amp.GradScaler("cpu", 8.0)), {}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def pack(tensor): stored[key := object()] = tensor; return key
scaler.scale(loss := model(torch.ones(2)).sum()).backward()
print(loss.item())
with torch.autograd.graph.saved_tensors_hooks(pack, stored.pop):
    scaler.scale(model(torch.ones(2)).sum()).backward()
scaler.step(optimizer); scaler.update()
"""
    printed = run(tmp_path, body, "-o", "run", "--strict").stdout
    assert losses(tmp_path) == [(0, float(printed))]


def test_a_model_that_takes_gradients_can_be_exported(tmp_path):
    body = """
class Force(nn.Module):
    def forward(self, x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(x.square().sum(), x)[0]
train(model := make(), torch.optim.SGD(model.parameters(), lr=0.1))
print(torch.export.export(Force(), (torch.ones(2),), strict=False).graph)
"""
    printed = run(tmp_path, body, "-o", "run", "--strict").stdout
    assert printed == subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    assert [step for step, _ in losses(tmp_path)] == [0, 1, 2]


def test_a_compiled_step_keeps_its_graphs_and_has_a_loss(tmp_path):
    body = """
model, graphs = make(), []
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
@torch.compile(backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
def step(x):
    (loss := model(x).square().mean()).backward()
    return loss * 2
@torch.compile(backend=lambda graph, _: graphs.append(len(graph.graph.nodes)) or graph)
def scaled(x): return scaler.scale(x.sin()).cos()
for _ in range(3):
    print(step(torch.randn(5, 2)).item() / 2); optimizer.step()
scaler = torch.amp.GradScaler("cpu")
print(graphs, scaled(torch.ones(())), scaled(torch.ones(())), graphs)
"""
    printed = run(tmp_path, body, "-o", "run", "--strict").stdout
    assert printed == subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    trace = steptape.open(tmp_path / "run")
    assert [trace.tensor("loss", step).summary.max for step in trace.steps] == [*map(float, printed.split()[:3])]


def test_a_pattern_reaches_the_recorder_unchanged(tmp_path):
    names = ["a,b", "a", "b", ' "c\\', "d,e", "f;g"]
    body = f"""
from collections import OrderedDict
m = nn.Sequential(OrderedDict((name, nn.Linear(2, 2)) for name in {names}))
train(m, torch.optim.SGD(m.parameters()), 1)
"""
    patterns = ["--keep", "a,b", "--keep", names[3], "--exclude", "d,e*", "--trigger", "max_lt(param=99) on f;g"]
    run(tmp_path, body, "-o", "run", "--level", "modules", *patterns)
    trace = steptape.open(tmp_path / "run")
    tensors = trace.tensors(0, "outputs")
    assert [trigger.tensor for trigger in trace.triggers] == ["f;g"]
    assert [tensor.name for tensor in tensors if tensor.has_values] == ["a,b", names[3], "f;g"]
    assert not [tensor for tensor in tensors if tensor.name.startswith("d,e") and tensor.has_summary]


def test_several_models_and_optimizers_made_after_a_trial_call(tmp_path):
    body = """
import copy
class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = make(), make()
generator, critic = copy.deepcopy(Pair()), make()
critic(torch.ones(2))
first, second = (torch.optim.SGD(m.parameters(), lr=0.1) for m in (generator, critic))
for _ in range(3):
    fake = generator.decoder(generator.encoder(torch.randn(5, 2)))
    critic(fake.detach()).sum().backward(); second.step()
    critic(fake).sum().backward(); first.step()
"""
    run(tmp_path, body, "-o", "run", "--strict")
    trace = steptape.open(tmp_path / "run")
    assert trace.steps == [0, 1, 2]
    assert {"generator.encoder.0.weight.grad", "generator.decoder.2/addmm-0", "critic.0.weight.grad", "optimizer1"} <= {
        op.name for op in trace.step(0).ops
    }


def test_folds_are_let_go_and_a_critic_may_step_several_times(tmp_path):
    body = """
import gc, weakref
made = []
for fold in range(3):
    model, critic = make(), make()
    first, second = (torch.optim.Adam(m.parameters()) for m in (model, critic))
    made += map(weakref.ref, (model, first))
    for _ in range(2):
        train(critic, second, 3)
        train(model, first, 1)
gc.collect()
print([reference() is not None for reference in made])
"""
    assert run(tmp_path, body, "-o", "run", "--strict").stdout == f"{[False] * 4 + [True] * 2}\n"
    trace = steptape.open(tmp_path / "run")
    assert trace.steps == list(range(6))
    assert {t.name for t in trace.tensors(0, "parameters")} == {t.name for t in trace.tensors(5, "parameters")}


def test_a_model_compiled_in_place_and_spawned_loader_workers(tmp_path):
    body = """
def collate(rows): return make()(torch.ones(5, 2)).detach()
if __name__ == "__main__":
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss_of = torch.compile(lambda x: model(x).square().mean(), backend="aot_eager")
    for x in torch.utils.data.DataLoader(range(3), collate_fn=collate, num_workers=1, multiprocessing_context="spawn"):
        loss_of(x).backward(); optimizer.step()
"""
    run(tmp_path, body, "-o", "run", "--strict")
    trace = steptape.open(tmp_path / "run")
    assert (trace.steps, len(trace.attempts), trace.tensor("mean-0", 0).shape) == ([0, 1, 2], 1, ())


def test_under_torchrun(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    body = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(make())
torch.manual_seed(torch.distributed.get_rank())
train(model, torch.optim.SGD(model.parameters(), lr=0.1))
torch.distributed.destroy_process_group()
"""
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", "2", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    assert "nothing was recorded" not in run(tmp_path, body, "-o", "run", "--strict", launcher=launcher).stderr
    trace = steptape.open(tmp_path / "run")
    assert (trace.ranks, trace.steps, trace.check().hits) == ([0, 1], [0, 1, 2], [])
    equal = [
        len({trace.tensor(name, 2, rank=rank).summary for rank in (0, 1)}) == 1 for name in ("0/addmm-0", "0.weight")
    ]
    assert equal == [False, True]


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT])
def test_signals_reach_the_script(tmp_path, sent):
    body = """
import time
train(m := make(), torch.optim.SGD(m.parameters()))
print(flush=True)
while True: time.sleep(0.01)  # Python misses a signal that comes just before a call that blocks for good.
"""
    (tmp_path / "train.py").write_text(HEAD + body)
    command = [BIN / "steptape", "record", "-o", "run", "--", sys.executable, "train.py"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as process:
        process.stdout.readline()
        try:
            wait_for(lambda: steptape.open(tmp_path / "run").steps[:2] == [0, 1], "the steps that have ended")
        finally:
            process.send_signal(sent)
        assert process.wait(60) == -sent
    assert steptape.open(tmp_path / "run").steps[:2] == [0, 1]


def test_it_says_when_there_was_nothing_to_record_and_keeps_the_users_sitecustomize(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('mine')")
    monkeypatch.setenv("PYTHONPATH", os.fspath(tmp_path))
    done = run(tmp_path, "")
    assert (done.stdout, "nothing was recorded" in done.stderr) == ("mine\n", True)


def test_a_script_that_records_itself_is_left_to_it(tmp_path):
    run(tmp_path, "import steptape.torch\nwith steptape.torch.record('own', m := make()):\n    m(torch.ones(2))")
    assert (steptape.open(tmp_path / "own").steps, (tmp_path / "steptape-trace").exists()) == ([0], False)


@pytest.mark.parametrize("dashes", [["--"], []])
def test_the_command_gets_its_words_as_they_are(dashes):
    words = ["[1,2]", "[]", "{}", "", "%%", "--strict", "--", "info", "-h"]
    assert steptape_command("record", *dashes, "printf", "%s\n", *words).stdout.splitlines() == words


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--every", "0", "--", "true"], "--every: it is '0'"),
        (["--keep-steps", "5-", "--level", "op", "--", "true"], "--level: it is 'op', and must be ops or modules"),
        (["--config", "absent.toml", "--", "true"], "cannot read 'absent.toml'"),
        (["--", "python3", "-uI", "train.py"], "skips the start-up code"),
        (["--", "train.py"], "Put python before it"),
        ([], "COMMAND is required"),
    ],
)
def test_mistakes_are_refused_before_the_script_runs(words, message):
    assert message in steptape_command("record", *words, status=2).stderr


@pytest.mark.parametrize("given", ["steptape.toml", "STEPTAPE_OUTPUT", "--output=~/traces/run", "--config=~/my.toml"])
def test_a_tilde_is_the_home_directory(tmp_path, monkeypatch, given):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("STEPTAPE_CACHE", str(cache_directory()))  # A new HOME would compile the probe again.
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("STEPTAPE_LEVEL", "modules")
    (tmp_path / given if given == "steptape.toml" else home / "my.toml").write_text('output = "~/traces/run"')
    if given == "STEPTAPE_OUTPUT":
        monkeypatch.setenv(given, "~/traces/run")
    run(tmp_path, "m = make()\ntrain(m, torch.optim.SGD(m.parameters()))", *([given] if given[0] == "-" else []))
    assert steptape.open(home / "traces/run").steps == [0, 1, 2]
    assert not (tmp_path / "~").exists()
