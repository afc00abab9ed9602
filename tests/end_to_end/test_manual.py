"""Runs the commands and the code of each page of the manual, in the test that is named after the page."""

import contextlib
import json
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import numpy as np
import pytest
import torch
import transformers
from torch import nn

import steptape
import steptape.torch
from support import scripts
from support.commands import ROOT, steptape_command
from support.dumps import TIME, ckpt_entry, write
from support.manual import ONLY_SHOWN, PAGES, Page, examples_in
from support.viewer import Viewer

pytestmark = pytest.mark.slow

# What no test here runs: a page, a pattern for its examples, and the reason.
NOT_RUN_HERE = [
    ("README.md", r"^\./run |\b(pip|apt-get|cmake) ", "tests/install runs these"),
    ("gpu.md", r"^\./run gpu", "tests/gpu/test_gpu.py rehearses its checks"),
    ("installing.md", r"", "tests/install runs it"),
    ("command-line.md", r"steptape completion", "tests/tools/test_completion.py runs each in its shell"),
    ("mindspore.md", r"^import mindspore", "tests/interop/test_mindspore_live.py runs it"),
    ("mxnet.md", r"^import mxnet", "tests/interop/test_mxnet.py runs it"),
    ("oneflow.md", r"^import oneflow", "tests/interop/test_oneflow.py runs it"),
    ("oneflow.md", r"oneflow.distributed.launch", "that test sets the variables that the launcher would"),
    ("mxnet.md", r"^pip install", "./run interop installs the same from requirements/"),
    ("oneflow.md", r"^pip install", "./run interop installs the same from requirements/"),
    ("debugger.md", r"mindinsight|^export ", "./run test installs the server, and support/mindinsight.py starts it"),
    ("ranks.md", r"--ray auto", "it would join any cluster on this machine; test_ray.py starts its own"),
]

TRAIN = """\
import os, sys, torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
loader = torch.rand(6, 4, 2)
loader[4, 2] = -1  # Its root is NaN.

def train_step(batch):
    optimizer.zero_grad()
    loss = (model(batch) * batch.sqrt()).mean()
    loss.backward()
    optimizer.step()
    return loss

if __name__ == "__main__":
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model, loader = torch.nn.parallel.DistributedDataParallel(model), loader[:, [torch.distributed.get_rank()]]
    for batch in loader:
        train_step(batch)
    print("trained", flush=True)
    sys.stdin.read()
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
"""


def name_of_test(path):
    return "test_" + path.stem.lower().replace("-", "_")


def owed(path, examples):
    excused = [pattern for name, pattern, _ in NOT_RUN_HERE if name == path.name]
    runnable = [example.text for example in examples if example.language not in ONLY_SHOWN]
    return [text for text in runnable if not any(re.search(pattern, text) for pattern in excused)]


@pytest.fixture
def page(request, tmp_path, monkeypatch):
    """The test's page, and an empty directory with `train.py`. In the end the test must have run all of the page."""
    (path,) = (path for path in PAGES if name_of_test(path) == request.node.name)
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(TRAIN)
    opened, failures = Page(path), request.session.testsfailed
    yield opened
    if request.session.testsfailed == failures:
        assert owed(path, opened.left) == [], f"no test runs these examples of {path.name}"


def test_every_page_with_examples_has_a_test():
    untested = {path.name: owed(path, examples_in(path)) for path in PAGES if name_of_test(path) not in globals()}
    assert {name: examples for name, examples in untested.items() if examples} == {}


@pytest.mark.parametrize(("name", "pattern", "reason"), NOT_RUN_HERE)
def test_each_exception_is_needed(name, pattern, reason):
    assert any(re.search(pattern, each.text) for path in PAGES if path.name == name for each in examples_in(path))


@pytest.fixture(scope="module")
def example_trace(tmp_path_factory):
    """The run of the PyTorch example, which turns NaN in step 57."""
    path = tmp_path_factory.mktemp("example") / "trace"
    runpy.run_path(str(ROOT / "examples/torch_training.py"))["train"](str(path))
    return path


@pytest.fixture(scope="module")
def blocks_trace(tmp_path_factory):
    """A run with the names that the pages use, and all its values. Its batch has a NaN in step 4."""
    path = tmp_path_factory.mktemp("blocks") / "trace"
    torch.manual_seed(0)
    model, batches = nn.Sequential(), torch.randn(5, 8, 4) * 9
    batches[4, 0, 0] = torch.nan
    model.add_module("blocks", nn.Sequential(nn.Sequential()))
    model.blocks[0].attn, model.blocks[0].relu, model.fc = nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    with steptape.torch.record(path, model, optimizer, keep="*") as rec:
        for batch in batches:
            optimizer.zero_grad()
            (loss := model(batch).square().mean()).backward()
            optimizer.step()
            rec.log("loss", loss)
    return path


def training():
    """What `train.py` defines, before it trains."""
    return runpy.run_path("train.py")


@contextlib.contextmanager
def viewing(page, part):
    viewer = Viewer(*page.arguments(part))
    try:
        yield viewer
    finally:
        viewer.stop()


def replay_to(server, page):
    """Replays as the page does, but to the tests' own server. Returns the step that it shows after one more."""
    arguments = [server.address if each == "localhost:50051" else each for each in page.arguments("steptape replay")]
    assert server.address in arguments
    with server.replay(*arguments) as session:
        return session.run_steps()[0]


def test_readme(page, server):
    torch.manual_seed(0)
    loop = training() | {"loss_fn": nn.MSELoss(), "loader": [(torch.randn(4, 2), torch.randn(4, 1))] * 3}
    page.python(**loop)
    with viewing(page, "steptape view") as viewer:
        assert viewer.ask("run")["steps"] == 3
    outputs = [page.run(f"steptape {verb}") for verb in ("check", "why", "check", "show", "debug")]
    assert [output.removeprefix("The run finished.\n").split(maxsplit=1)[0] for output in outputs] == [
        "No",
        "There",
        "No",
        "loss:",
        "Watchpoint",
    ]
    assert replay_to(server, page) == 1


def test_pytorch(page):
    Path("steptape.toml").write_text(page.take("toml"))
    page.run("steptape record")
    assert page.run("steptape check", status=1).startswith("The run finished.\nFound NaN in step 4, in sqrt-0")
    assert [steptape.open("trace").tensor("0.bias", step).has_values for step in (0, 1)] == [True, False]
    Path("steptape.toml").unlink()

    page.python("steptape.torch.record", **training())
    trace = steptape.open("trace", attempt=1)
    assert trace.tensor("0.weight.grad", 0).has_values
    assert trace.tensor("loss", 5).summary.nan == 1

    config = transformers.GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (16, 8))]
    arguments = transformers.TrainingArguments("out", max_steps=2, save_strategy="no", report_to=[], use_cpu=True)
    trainer = transformers.Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=rows)
    page.python("SteptapeCallback", trainer=trainer)
    assert steptape.open("trace", attempt=2).steps == [0, 1]


def test_training_steps(page):
    page.run("steptape record")
    assert "Step 5" in page.run("steptape ls")
    assert page.run("show trace loss").startswith("loss:")
    assert "0.weight.grad" in page.run("show trace gradients")


def test_gpu(page):
    page.run("steptape record")
    assert "Found NaN in step 4, in sqrt-0" in page.run("steptape check", status=1)


def test_flight_recorder(page):
    with page.start("steptape record") as job:
        assert job.stdout.readline() == "trained\n"
        assert "running" in page.run("steptape info").splitlines()[0]
        assert page.run("steptape snapshot").startswith("Rank 0 pinned")
        with page.start("--follow") as follower:
            first_line = follower.stdout.readline()
            job.communicate()
            follower.communicate()
    assert (job.returncode, follower.returncode) == (0, 1)
    assert first_line.startswith("step 4: NaN in sqrt-0")
    assert page.run("steptape verify").startswith("trace is sound")
    page.run("steptape recover")
    assert [trigger.reason for trigger in steptape.open("recovered").triggers] == ["nan", "snapshot"]

    shutil.rmtree("trace")
    names = training()
    names["model"][0].bias.data.fill_(100)
    page.python(**names)
    assert [trigger.reason for trigger in steptape.open("trace").triggers][:2] == ["loss spike", "nan"]


def test_viewer(page, example_trace):
    for name in ("run", "bad"):
        Path(name).symlink_to(example_trace)
    with steptape.Recorder("good") as rec, rec.step():
        rec.log("loss", 1)
    with viewing(page, "view run") as viewer:
        assert viewer.ask("run")["steps"] == 60
    with viewing(page, "view good bad") as viewer:
        assert viewer.printed_url.endswith("#/diff")
        assert viewer.ask("diff")["equal"] is False
    page.run("steptape report", status=1)
    assert "0/div-0" in Path("run.html").read_text()


def test_findings(page, example_trace):
    Path("trace").symlink_to(example_trace)
    assert page.run("steptape check", status=1).replace(f"{ROOT}/", "").startswith(page.take("text"))


def test_silent_bugs(page):
    Path("train.py").write_text(TRAIN.replace("    optimizer.zero_grad()\n", "").replace("loader[4, 2] = -1", ""))
    page.run("steptape record")
    assert page.run("steptape check", status=1).startswith(page.take("text"))


def test_spikes(page):
    loader = "loader = torch.rand(33, 16, 2)\nloader[30, [3, 9]] *= 1000"
    program = re.sub(r"(?m)^loader = .*\n.*", loader, TRAIN).replace(
        "model(batch) * batch.sqrt()).mean", "model(batch) - 1).square().mean"
    )
    Path("train.py").write_text(program.replace("lr=0.1", "lr=0.001"))
    page.run("steptape record")
    answer = page.run("steptape why", status=1)
    assert answer.startswith(page.take("text"))
    assert re.search(r"it is in rows (3, 9|9, 3)\.", answer)


def test_jobs(page, monkeypatch):
    for name, value in {"PET_STANDALONE": "1", "PET_LOCAL_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    restarted = """
first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
os.environ["NAN"] = "18" if first else "-1"
train(*make(), range(20), after_update=at(18 if first else -1, lambda: (time.sleep(0.2), kill())))
"""
    scripts.write(Path(), restarted)
    page.run("steptape record")
    said, shown = page.run("steptape check", status=1).splitlines(), page.take("text").splitlines()
    assert said[:3] == shown


def test_compile(page, capsys):
    whole = "batch.sqrt()).mean()"
    script = TRAIN.replace(f"(model(batch) * {whole}", "loss_of(batch)")
    compiled = f"loss_of = torch.compile(lambda batch: (model(batch) * {whole})\n\ndef train_step"
    Path("train.py").write_text(script.replace("def train_step", compiled))
    page.run("steptape record")
    assert "in a kernel that fuses" in page.run("steptape check", status=1)
    assert "aten::sqrt, forward phase" in page.run("steptape why", status=1)
    assert "Step 2 reran" in page.run("steptape rerun")
    page.python("op.fused")
    assert " sqrt " in capsys.readouterr().out


def test_compare(page):
    program = "import torch\nfrom torch import nn\ntorch.manual_seed(0)\n"
    program += "model = nn.Sequential(nn.Linear(8, 8), {}, nn.Linear(8, 8))\n"
    for name, activation in (("reference", "nn.GELU()"), ("port", "nn.GELU('tanh')")):
        Path(f"{name}.py").write_text(program.format(activation) + "model(torch.randn(4, 8))\n")
        page.run(f"-o {name} ")
        page.run(f"-o kept-{name} ")
    assert "approximate='tanh'" in page.run("compare reference", status=1)
    assert "the error jumps" in page.run("compare kept-reference", status=1)
    names = {"reference": nn.SiLU(), "port": lambda x: x / (1 + torch.exp(-x)), "batch": torch.randn(4, 8)}
    page.python("assert_equivalent", **names)["test_the_port"]()


def test_reproducing(page, capsys, monkeypatch):
    page.run("steptape record")
    assert "born in step 4, in sqrt-0" in page.run("steptape why", status=1)
    assert "float64" in page.run("steptape rerun")
    assert "0.weight.grad" in page.run("steptape show")
    page.run("steptape extract")
    page.run("steptape diff")
    assert steptape.open("bug.tape").steps == [3]
    page.python("steptape.diff")
    assert capsys.readouterr().out.startswith("The run finished. nan from step 4, in sqrt-0")

    def make_seeded_model():
        names.update(training())
        return names["model"], names["optimizer"]

    def train(model, optimizer, steps):
        for batch in names["loader"][:steps]:
            names["train_step"](batch * scale)

    names, scale = {}, 1
    test = page.python("golden", make_seeded_model=make_seeded_model, train=train)["test_numerics"]
    with monkeypatch.context() as patch:
        patch.setenv("STEPTAPE_UPDATE_GOLDEN", "1")
        test()
    test()
    scale = 2
    with pytest.raises(AssertionError, match="does not match"):
        test()


def test_ranks(page, capsys, monkeypatch):
    on_loopback = {"PET_STANDALONE": "1", "PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    for name, value in (on_loopback | {"OMP_NUM_THREADS": "1"}).items():
        monkeypatch.setenv(name, value)
    page.run("torchrun")
    assert re.search(r"The NaN was born in step 4\b.*rank 2", page.run("steptape why", status=1))
    page.run("--ranks")
    assert re.search(r"ranks +0-3", page.run("steptape info"))
    alone = training()
    with steptape.torch.record("one-rank", alone["model"], alone["optimizer"], keep="parameters"):
        for batch in alone["loader"]:
            alone["train_step"](batch)
    page.run("diff one-rank")
    page.run("steptape rerun")

    shutil.rmtree("trace")
    example = page.take("python")
    exec(example, {})
    assert example.endswith("# " + capsys.readouterr().out)


def test_recording(page, capsys):
    page.python("replay_events", **page.python("rec.op("))
    assert capsys.readouterr().out == "0 weights[:Histogram] (4, 2)\n0 model.ckpt ['fc.weight']\n"
    assert steptape.open("trace").tensor("fc/MatMul", 9).values().shape == (8, 2)
    page.program("cpp")
    assert steptape.open("cpp-trace").tensor("fc.weight", 9).values().tolist() == [[1, 1]] * 4
    page.program("c")
    assert steptape.open("c-trace").tensor("fc/MatMul", 0).summary.max == 3


def test_reading(page, blocks_trace, capsys):
    Path("trace").symlink_to(blocks_trace)
    assert page.run("steptape info").startswith("trace: 5 steps")
    assert "blocks.0" in page.run("steptape ls")
    assert page.run("show trace loss").startswith("loss:")
    assert "fc.weight" in page.run("*.weight")
    assert f"{steptape.open('trace').tensor('fc.weight', 3).values()[1, 0]:.4f}"[:-1] in page.run("--slice")
    assert json.loads(page.run("steptape check", status=1))["hits"][0]["step"] == 4
    page.python()
    assert capsys.readouterr().out.startswith("(2, 4) ")


def test_watchpoints(page, blocks_trace):
    Path("trace").symlink_to(blocks_trace)
    assert "max_gt" in page.run("--watch", status=1)
    _, _, rules = page.take("text").partition("\n\n")  # They follow the grammar.
    Path("rules.txt").write_text(rules)
    assert "blocks.0.attn" in page.run("--rules", status=1)


def test_exporting(page, blocks_trace):
    Path("run").symlink_to(blocks_trace)
    for name in ("safetensors", "npy", "tensorboard", "perfetto", "parquet"):
        assert page.run(f"--format {name}").startswith("Wrote ")
    assert duckdb.sql(page.take("sql")).fetchall()[0][:3] == (4, 0, "input.0")


def test_importing(page, server):
    for step, values in enumerate(np.float32([[1, 2], [3, np.nan]])):
        write(Path(f"dump/rank_0/Net/0/{step}/Log.Log-op3.0.0.{TIME + step}.output.0.DefaultFormat.npy"), values)
        write(Path(f"dump/rank_0/Net/0/{step}/Parameter.fc.weight.0.0.{TIME}.output.0.DefaultFormat.npy"), values[:1])
        write(Path(f"lenet-{step + 1}_1875.ckpt"), ckpt_entry("fc.weight", (2,), "Float32", values.tobytes()))
    page.run("-o run")
    assert page.run("steptape check", status=1).startswith("The run finished.\nFound NaN in step 1, in Log-op3")
    assert replay_to(server, page) == 1
    page.run("-o weights")
    assert len(steptape.open("weights").steps) == 2
    page.run("-o small")
    assert [steptape.open("small").tensor(name, 0).has_values for name in ("Log-op3", "fc.weight")] == [False, True]


def test_time_travel(page, demo_trace, capsys):
    def without_numbers(text):  # They depend on the C library's exp.
        return re.sub(r"-?\d[\d.e+-]*", "0", text).split()

    Path("trace").symlink_to(demo_trace)
    session = page.take("text")
    typed = "\n".join(re.findall(r"^\(steptape\) (.*)", session, re.MULTILINE))
    assert without_numbers(steptape_command("debug", "trace", "--echo", input=typed).stdout) == without_numbers(session)
    assert page.run("steptape debug trace", typed="goto 3") == "End of step 3\n"
    assert "nan in worker0/normalize" in page.run("-e 'watch nan'")
    Path("commands.txt").write_text(typed)
    assert "The Inf was born" in page.run("-x commands.txt")
    assert f"End of step {steptape.open('trace').steps[-1]}" in page.run("echo 'goto end'")
    page.python()
    assert "worker0/normalize ['nan']\nworker0/exp" in capsys.readouterr().out


def test_debugger(page, server, example_trace):
    Path("trace").symlink_to(example_trace)
    assert replay_to(server, page) == 1


def test_testing_a_front_end(page, server, monkeypatch):
    Path("scenario.txt").write_text(page.take("text", "steps 20"))
    Path("script.txt").write_text(page.take("text", "watch nan"))
    steptape_command("synth", "scenario.txt", "-o", "trace")
    for part in ("--transcript", "script.txt --expect", "golden.txt --expect"):
        page.run(part)
    assert set(page.take("text", "WaitCMD").splitlines()) <= set(Path("golden.txt").read_text().splitlines())

    Path("test_example.py").write_text(page.take("python"))
    for name, value in {"PAGE": f"127.0.0.1:{server.port}", "DEBUGGER": server.address, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    subprocess.run([sys.executable, "-m", "pytest"], check=True, timeout=300)


def test_oneflow(page):
    """The commands need no OneFlow, only its cut of the example's weight."""
    weight, rows = np.arange(20.0).reshape(5, 4), steptape.Placement("S(0)", ranks=[0, 1], cut="balanced")
    for rank in (0, 1):
        with steptape.Recorder("trace", rank=rank, world_size=2, keep="*") as rec, rec.step(2):
            rec.parameter("weight", steptape.Part(weight[rows.slices(rank, weight.shape)], rows, weight.shape))
    assert "[5, 4]" in page.run("all 5 rows")
    assert "[2, 4]" in page.run("--rank 1")


def test_format(page):
    """tests/schema/test_format_page.py holds the rest of the page to the recorder."""
    values = np.float32([1, -2, 3])
    with steptape.Recorder("trace") as rec:
        rec.input("x", values)
    expected = steptape.open("trace").tensor("x", "initial").summary.fingerprint
    assert page.python()["fingerprint"](values.view(np.uint32).tolist()) == expected
