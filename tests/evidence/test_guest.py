"""Under `steptape record` a script behaves as it does alone."""

import json
import subprocess
import sys
import warnings

import pytest
import torch

import steptape
import steptape.torch
from support.models import small_model
from support.scripts import record, write

slow = pytest.mark.slow

SERVER = """
import gc, threading
from concurrent.futures import ThreadPoolExecutor
models = [nn.Sequential(Unit(), nn.Linear(6, 12), nn.GELU()).eval() for _ in range(MODELS)]
gc.collect()
collections, barrier = [], threading.Barrier(24)
gc.callbacks.append(lambda phase, info: phase == "start" and info["generation"] == 2 and collections.append(1))
def handle(request):
    if request < 24: barrier.wait()
    with torch.inference_mode(): models[request % MODELS](torch.ones(2, 6))
with ThreadPoolExecutor(24) as pool: list(pool.map(handle, range(300)))
assert "torch._dynamo" not in sys.modules  # The first requests would wait seconds for it.
print(len(collections))
"""


@pytest.mark.parametrize("models", [1, pytest.param(2, marks=slow)])
def test_a_threaded_server_is_searched_once_for_each_model(tmp_path, models):
    done = record(tmp_path, write(tmp_path, f"MODELS = {models}" + SERVER), flags=["-o", "run", "--strict"])
    assert int(done.stdout) <= 3 * models, done.stderr
    trace = steptape.open(tmp_path / "run")
    programs = {tuple(op.name for op in trace.step(step).ops) for step in trace.steps}
    assert (len(trace.steps), len(programs)) == (300, models)


@slow
def test_the_compilers_own_ops_stay_out_if_the_compiler_is_first_imported_inside_a_step(tmp_path):
    body = """
from torch import compile
class Late(nn.Linear):
    def forward(self, x):
        assert "torch._dynamo" not in sys.modules
        return compile(lambda y: y.sin().cos(), backend="aot_eager")(super().forward(x))
with torch.no_grad(): Late(2, 2)(torch.ones(1, 2))
"""
    done = record(tmp_path, write(tmp_path, body), flags=["-o", "run", "--strict"])
    assert done.returncode == 0, done.stderr
    types = [op.op_type for op in steptape.open(tmp_path / "run").step(0).ops]
    assert types[types.index("aten::addmm") + 1 :] == ["aten::sin", "aten::cos", "Late"]


DROPPING = """
import gc, weakref
gc.disable()
for trial in range(3):
    model, optimizer = make(trial)
    if TRAINS:
        train(model, optimizer, range(2))
    else:
        del optimizer
        with torch.no_grad(): model(torch.ones(6))
    watched = [weakref.ref(part) for part in (model, model[1].weight, model[1].weight.untyped_storage())]
    if TRAINS:
        watched.append(weakref.ref(optimizer.state[model[1].weight]["exp_avg"]))
        print(model[3].bias.item(), file=sys.stderr)
        del optimizer
    del model
    if trial == 0: gc.collect()  # The first optimizer of a process is part of a cycle of PyTorch's.
    print([reference() is None for reference in watched])
"""


@pytest.mark.parametrize("level", ["ops", pytest.param("modules", marks=slow)])
@pytest.mark.parametrize("trains", [True, pytest.param(False, marks=slow)])
def test_a_dropped_model_is_freed_at_once_and_keeps_its_last_weights(tmp_path, trains, level):
    script = write(tmp_path, f"TRAINS = {trains}" + DROPPING)
    plain = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    done = record(tmp_path, script, flags=["-o", "run", "--strict", "--level", level])
    assert (done.stdout, "False" in done.stdout) == (plain.stdout, False), done.stderr
    if trains:
        trace = steptape.open(tmp_path / "run")
        assert [trace.tensor("3.bias", step).summary.max for step in (1, 3, 5)] == [*map(float, plain.stderr.split())]


@slow
def test_warnings_as_errors_do_not_fail_a_compiled_model(tmp_path):
    body = """
import warnings
compiled = torch.compile(make()[0], backend="eager")
compiled(torch.ones(6))
warnings.simplefilter("error")
compiled(torch.ones(6))
"""
    done = record(tmp_path, write(tmp_path, body))
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stderr


def test_later_recordings_do_not_compile_a_model_again(tmp_path):
    graphs = []
    model, _ = small_model()
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    counts = []
    for trial, level in enumerate(["modules", "ops"] * 6):
        with steptape.torch.record(tmp_path / str(trial), model, level=level):
            compiled(torch.ones(3))
        counts.append(len(graphs))
    assert 0 < counts[1] == counts[-1] <= 2


def test_a_script_still_gets_the_warning_that_its_own_hooks_earn(path):
    model, _ = small_model()
    compiled = torch.compile(model, backend="eager")

    def warnings_of_a_call():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compiled(torch.ones(3))
        return [str(warning.message) for warning in caught if "global hooks" in str(warning.message)]

    with steptape.torch.record(path, compiled, level="modules"):
        assert warnings_of_a_call() == []
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
            assert len(warnings_of_a_call()) == 1


@pytest.mark.parametrize("package", [None, "raise ImportError('built for another Python')"], ids=["absent", "broken"])
def test_a_child_without_steptape_runs_unrecorded(tmp_path, package):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "other"], check=True)
    (packages,) = (tmp_path / "other/lib").glob("python*/site-packages")
    (packages / "torch.py").write_text("ANSWER = 42")  # The start-up code only waits for a module of this name.
    if package:
        (packages / "steptape.py").write_text(package)
    child = [str(tmp_path / "other/bin/python"), "-c", "import torch; print(torch.ANSWER)"]
    done = record(tmp_path, sys.executable, "-c", f"import subprocess; subprocess.run({json.dumps(child)}, check=True)")
    assert (done.returncode, done.stdout, done.stderr.count("is not recorded")) == (0, "42\n", 1), done.stderr


@pytest.mark.parametrize(
    ("flags", "config", "variables", "message"),
    [
        (["-o", "/proc/none/run"], "", {}, "cannot hold a trace"),
        (["-o", "steptape.toml/run"], "", {}, "cannot hold a trace"),
        (["--budget", "100"], "", {}, "must be at least 256.0 KiB"),
        (["--rerunnable", "--level", "modules"], "", {}, "rerunnable needs level 'ops'"),
        (["--rerunnable"], "exclude = ['a']", {}, "cannot go with include or exclude"),
        ([], "budget = 7", {}, "must be at least"),
        ([], "", {"STEPTAPE_EVERY": "often"}, "STEPTAPE_EVERY"),
        (["--every", "2", "--trigger", "tensor_not_changed(rtol=0.1)"], "", {}, "every"),
        (["--on-trigger", "stop"], "", {}, "needs a rule"),
        (["-o", "old", "--if-exists", "error"], "", {}, "already holds a trace"),
    ],
)
def test_options_are_refused_before_the_command_starts(tmp_path, flags, config, variables, message):
    (tmp_path / "steptape.toml").write_text(config)
    steptape.Recorder(tmp_path / "old").close()
    done = record(tmp_path, "echo", "ran", flags=flags, **variables)
    assert (done.returncode, done.stdout, message in done.stderr) == (2, "", True), done.stderr
    assert sorted(file.name for file in tmp_path.iterdir()) == ["old", "steptape.toml"]
