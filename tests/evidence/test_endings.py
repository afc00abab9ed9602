"""However a run ends, the verdict says so first, and the last step's evidence is there."""

import signal
import subprocess
import sys

import numpy as np
import pytest

import steptape
from support.commands import steptape_command, wait_for
from support.scripts import (
    TORCHRUN,
    assert_planted_nan,
    line_at,
    record,
    record_command,
    running,
    verdict,
    write,
)

slow = pytest.mark.slow
DEATHS = {
    "kill": "kill()",
    "term": "os.kill(os.getpid(), signal.SIGTERM)",
    "_exit": "os._exit(1)",
    "segv": "ctypes.string_at(0)",
    "abort": "os.abort()",
}


@pytest.mark.parametrize("where", ["after_forward", pytest.param("after_update", marks=slow)])
@pytest.mark.parametrize("death", ["kill", *(pytest.param(name, marks=slow) for name in list(DEATHS)[1:])])
def test_a_nan_just_before_a_sudden_death(tmp_path, death, where):
    script = write(tmp_path, f"train(*make(), range(9), {where}=at(5, lambda: {DEATHS[death]}))")
    assert record(tmp_path, script, NAN=5).returncode != 0
    report = verdict(tmp_path / "run")
    assert_planted_nan(report, 5)
    assert (report["ending"]["state"], len(report["hits"])) == ("died", 1)
    assert line_at(verdict(tmp_path / "run", verb="why")["origin"]).endswith("# guilty")
    assert verdict(tmp_path / "run", "--watch", "nan")["hits"][0]["tensor"] == "0/div-0"
    assert steptape_command("check", tmp_path / "run", status=1).stdout.startswith("The run died in step 5")


@slow
@pytest.mark.parametrize("flags", [["--level", "modules"], ["--every", "5"], ["--budget", "256KiB"]])
def test_the_same_with_other_options_and_in_a_recovered_copy(tmp_path, flags):
    script = write(tmp_path, "train(*make(), range(300), at(200, kill))")
    record(tmp_path, script, flags=["-o", "run", *flags], NAN=200)
    steptape_command("recover", tmp_path / "run", "-o", tmp_path / "copy")
    for folder in ("run", "copy"):
        report = verdict(tmp_path / folder)
        assert (report["status"], report["hits"][0]["step"], report["hits"][0]["scope"]) == (1, 200, "0")


@slow
def test_a_nan_in_the_backward_pass_of_the_first_step_before_a_kill(tmp_path):
    body = """
model, optimizer = make()
model[1].weight.register_hook(lambda _: kill())
(model(torch.ones(2, 6)) * 0).sqrt().sum().backward()  # guilty
"""
    record(tmp_path, write(tmp_path, body))
    first = verdict(tmp_path / "run")["hits"][0]
    assert (first["step"], first["phase"], line_at(first).endswith("# guilty")) == (0, "backward", True)


@pytest.mark.parametrize("first_time", [True, pytest.param(False, marks=slow)])
def test_a_healthy_run_that_is_killed_is_neither_clean_nor_bad(tmp_path, first_time):
    body = f"""
def harmless(step):
    x = torch.randn(8)
    torch.where(x > 0, x.log(), 0).sum() + torch.full_like(x, float("nan")).nansum()
    if step == {0 if first_time else 4}: kill()
train(*make(), range(9), harmless)
"""
    record(tmp_path, write(tmp_path, body))
    report = verdict(tmp_path / "run")
    assert (report["status"], report["hits"], report["ending"]["state"]) == (3, [], "died")
    assert (0 if first_time else 4) in [missing["step"] for missing in report["not_recorded"]]


@slow
@pytest.mark.parametrize(("nan", "status"), [(3, 1), (-1, 3)])
def test_a_run_that_hangs(tmp_path, nan, status):
    script = write(
        tmp_path, "train(*make(), range(9), after_update=at(3, lambda: (print(flush=True), time.sleep(999))))"
    )
    with running(record_command(sys.executable, script), tmp_path, NAN=nan):
        wait_for(lambda: verdict(tmp_path / "run")["ending"]["state"] == "stalled", "the stall")
        report = verdict(tmp_path / "run")
    assert report["status"] == verdict(tmp_path / "run")["status"] == status
    if nan >= 0:
        assert_planted_nan(report, nan)


@slow
def test_a_run_that_always_pauses_for_long_has_not_stalled(tmp_path):
    program = """
import steptape, time
with steptape.Recorder("run") as rec:
    for pause in (0.5, 4.5, 99):
        with rec.step(): rec.log("loss", 1.0)
        if pause == 99: time.sleep(1), print(flush=True)
        time.sleep(pause)
"""
    with running([sys.executable, "-c", program], tmp_path):
        wait_for(lambda: verdict(tmp_path / "run", verb="info")["idle_seconds"] >= 4, "a pause as long as the last")
        report = verdict(tmp_path / "run")
    assert (report["status"], report["ending"]["state"]) == (0, "running")


TABLE = """
model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 4)).eval()
with torch.no_grad():
    for request in range(9):
        model(torch.tensor([[3, 50 if request == 7 else 49]]))  # guilty
"""
CLASSES = """
model, optimizer = make()
for step in range(9):
    logits = model(torch.ones(3, 6)).expand(3, 4) * 1
    nn.functional.cross_entropy(logits, torch.tensor([-100, 0, 4 if step == 7 else 3])).backward()  # guilty
    optimizer.step()
"""
SHAPES = """
model, optimizer = make()
for step in range(9):
    optimizer.zero_grad()
    model(torch.ones(3, 5 if step == 7 else 6)).sum().backward()  # guilty
    optimizer.step()
"""


@pytest.mark.parametrize(
    ("body", "level", "op_type", "words"),
    [
        (TABLE, "ops", "aten::embedding", ["IndexError: index out of range", "reach 50", "has 50 rows"]),
        pytest.param(TABLE, "modules", "Embedding", ["reach 50", "has 50 rows"], marks=slow),
        pytest.param(CLASSES, "ops", "aten::nll_loss_forward", ["reach 4", "has 4 classes"], marks=slow),
        pytest.param(SHAPES, "ops", "aten::addmm", ["cannot be multiplied", "[3, 5]", "[12, 6]"], marks=slow),
    ],
    ids=["table", "table of a module", "classes", "shapes"],
)
def test_an_exception_is_a_finding_with_its_op_line_and_cause(tmp_path, body, level, op_type, words):
    record(tmp_path, write(tmp_path, body), flags=["-o", "run", "--level", level])
    report = verdict(tmp_path / "run")
    (hit,) = report["hits"]
    assert (report["status"], hit["condition"], hit["step"], hit["op_type"]) == (1, "exception", 7, op_type)
    assert line_at(hit).endswith("# guilty")
    assert [part for part in words if part not in hit["message"]] == []
    assert "uncaught" in steptape_command("info", tmp_path / "run").stdout.splitlines()[0]


CAUGHT = "try: train(*make(), range(9), after_update=at(4, lambda: {}['key']))  # guilty\nexcept KeyError: "
PREEMPTED = """
def stop(*_): sys.exit(STATUS)
signal.signal(signal.SIGTERM, stop)
assert signal.getsignal(signal.SIGTERM) is stop is signal.signal(signal.SIGTERM, stop)
train(*make(), range(9), after_update=at(4, lambda: signal.raise_signal(SIGNAL)))
"""
BETWEEN_STEPS = {
    "loader": ("train(*make(), range(9), after_update=at(4, lambda: open('absent')))  # guilty", "exception", 1),
    "turned into an exit": (CAUGHT + "sys.exit(1)", "exception", 1),
    "before any model": ("open('absent')  # guilty", "exception", 1),
    "handled": (CAUGHT + "pass", "finished", 0),
    "exit": ("train(*make(), range(4)); sys.exit(5)", "exited", 3),
    "raised exit": ("train(*make(), range(4)); raise SystemExit(5)", "exited", 3),
    "caught exit": ("train(*make(), range(4))\ntry: sys.exit(2)\nexcept SystemExit: pass", "finished", 0),
    "thread": (
        "import threading; threading.Thread(target=lambda: train(*make(), range(4)) or [][0]).start()  # guilty",
        "exception",
        1,
    ),
    "after a child": (
        "import multiprocessing as mp; make()[0](torch.ones(6))\n"
        "p = mp.Process(); p.start(); p.join()\n[][0]  # guilty",
        "exception",
        1,
    ),
    "pool": (
        "import multiprocessing as mp\ndef trial(seed): train(*make(seed), range(4))\n"
        "with mp.Pool(2) as pool: pool.map(trial, range(3))",
        "finished",
        0,
    ),
    "handled SIGTERM": (PREEMPTED.replace("STATUS", "0").replace("SIGNAL", "signal.SIGTERM"), "interrupted", 0),
    "SIGTERM passed on": (PREEMPTED.replace("STATUS", "143").replace("SIGNAL", "signal.SIGTERM"), "exited", 3),
    "no SIGTERM comes": (PREEMPTED.replace("SIGNAL", "signal.SIGWINCH"), "finished", 0),
    "SIGTERM as an exception": (
        "def stop(*_): raise TimeoutError\nsignal.signal(signal.SIGTERM, stop)\n"
        "try: train(*make(), range(9), after_update=at(4, lambda: signal.raise_signal(signal.SIGTERM)))\n"
        "except TimeoutError: sys.exit(143)",
        "exited",
        3,
    ),
    "SIGTERM that is ignored": (
        "signal.signal(signal.SIGTERM, lambda *_: None)\n"
        "train(*make(), range(20), after_update=at(4, lambda: signal.raise_signal(signal.SIGTERM)))",
        "finished",
        0,
    ),
    "error after a SIGTERM": (
        "signal.signal(signal.SIGTERM, lambda *_: None)\ntrain(*make(), range(4))\n"
        "signal.raise_signal(signal.SIGTERM); open('absent')  # guilty",
        "exception",
        1,
    ),
    "in a pool's worker": (
        "from concurrent.futures import ProcessPoolExecutor\ndef trial():\n"
        "    train(*make(), range(4)); [][0]  # guilty\nProcessPoolExecutor(1).submit(trial).result()",
        "exception",
        1,
    ),
    "good exit": ("train(*make(), range(4)); sys.exit()", "finished", 0),
    "ctrl-c": (
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "train(*make(), range(9), after_update=at(4, lambda: signal.raise_signal(signal.SIGINT)))",
        "interrupted",
        0,
    ),
}


@slow
@pytest.mark.parametrize("case", BETWEEN_STEPS)
def test_an_end_between_steps(tmp_path, case):
    body, state, status = BETWEEN_STEPS[case]
    record(tmp_path, write(tmp_path, body))
    report = verdict(tmp_path / "run")
    assert (report["ending"]["state"], report["status"]) == (state, status)
    assert [(hit["op_type"], line_at(hit).endswith("# guilty")) for hit in report["hits"]] == [("", True)] * (
        status == 1
    )


@slow
def test_a_handler_for_sigterm_that_is_set_before_torch_is_imported(tmp_path):
    script = tmp_path / write(tmp_path, "train(*make(), range(4)); signal.raise_signal(signal.SIGTERM)")
    script.write_text("import signal; signal.signal(signal.SIGTERM, lambda *_: None)" + script.read_text())
    record(tmp_path, script.name)
    assert verdict(tmp_path / "run")["ending"]["state"] == "interrupted"


@slow
@pytest.mark.parametrize(("code", "status"), [(4, 3), (0, 0)])
def test_the_exit_of_a_later_script_that_calls_no_model(tmp_path, code, status):
    script = write(tmp_path, "train(*make(), range(4))")
    record(tmp_path, "sh", "-c", f'"$0" {script} && "$0" -c "import torch; exit({code})"', sys.executable)
    assert verdict(tmp_path / "run")["status"] == status


@slow
@pytest.mark.parametrize("recorder", ["steptape.torch.record('run', model, optimizer)", "steptape.Recorder('run')"])
def test_the_exit_of_a_script_that_leaves_its_recorder_open(tmp_path, recorder):
    body = f"import steptape.torch\nmodel, optimizer = make()\nrec = {recorder}\ntrain(model, optimizer, range(4))\n"
    subprocess.run([sys.executable, write(tmp_path, body + "os.chdir('/'); sys.exit(1)")], cwd=tmp_path)
    assert verdict(tmp_path / "run")["ending"]["state"] == "exited"


LIGHTNING = """
import lightning
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = make()[0]
    def training_step(self, batch, index):
        if index == 3: signal.raise_signal(signal.SIGTERM)
        return self.model(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
loader = torch.utils.data.DataLoader(torch.randn(36, 6), batch_size=4)
lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False).fit(Module(), loader)
"""


@slow
def test_lightning_that_stops_for_a_sigterm_has_not_finished(tmp_path):
    record(tmp_path, write(tmp_path, LIGHTNING))
    report = verdict(tmp_path / "run")
    assert (report["status"], report["ending"]["message"]) == (0, "The run was interrupted in step 3 (SIGTERM).")
    assert [steptape.open(tmp_path / "run").step(step).interrupted for step in range(4)] == [False] * 4


RANKS = """
import torch.distributed as dist
dist.init_process_group("gloo")
model, optimizer = make()
def fail():
    if dist.get_rank() == int(os.environ["BAD"]):
        kill() if os.environ["HOW"] == "kill" else [][0]  # guilty
try:
    train(nn.parallel.DistributedDataParallel(model), optimizer, range(9), after_update=at(4, fail))
finally:
    dist.destroy_process_group()
"""


@slow
@pytest.mark.parametrize(("how", "bad", "status"), [("raise", 1, 1), ("raise", 0, 1), ("kill", 1, 3)])
def test_the_first_failure_among_ranks_comes_first(tmp_path, how, bad, status):
    launcher = [*TORCHRUN, "--nproc-per-node=2", "--monitor-interval=3"]  # The other rank lives to see its peer go.
    record(tmp_path, *launcher, write(tmp_path, RANKS), HOW=how, BAD=bad)
    report = verdict(tmp_path / "run")
    assert (report["status"], report["ending"]["message"].startswith(f"Rank {bad} ")) == (status, True), report
    assert [(hit["rank"], hit["message"][:10]) for hit in report["hits"]] == [(bad, "IndexError")] * (how == "raise")
    assert verdict(tmp_path / "run", verb="info")["ending"] == report["ending"]


def test_every_verdict_begins_with_the_ending(path):
    def fail():
        with steptape.Recorder(path) as rec, rec.step():
            rec.begin_op("lookup", type="Gather")
            np.zeros(2)[5]

    with pytest.raises(IndexError):
        fail()
    ending = "The run ended in step 0 with an uncaught IndexError: index 5 is out of bounds"
    page = path.parent / "report.html"
    texts = [steptape_command(*words, path, status=1).stdout for words in (["check"], ["why"], ["report", "-o", page])]
    trace = steptape.open(path)
    assert [text for text in (*texts, str(trace.check()), str(trace.why())) if not text.startswith(ending)] == []
    assert 0 < page.read_text().index(ending) < page.read_text().index("Found an exception")
    assert (trace.check().hits[0].tensor, trace.attempts[0].outcome) == ("lookup", "exception")


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGSTOP])
def test_a_nan_from_any_framework_survives_a_signal(tmp_path, sent):
    program = f"""
import numpy as np, os, steptape
rec = steptape.Recorder("run")
for step in range(4):
    with rec.step():
        rec.op("fc", type="Dense", outputs=np.array([np.nan if step == 3 else 1.0]), source="net.py:7")
        if step == 3: print(flush=True), os.kill(os.getpid(), {int(sent)})
"""
    with running([sys.executable, "-c", program], tmp_path):
        (hit,) = steptape.open(tmp_path / "run").check().hits
    assert (hit.step, hit.tensor, hit.source) == (3, "fc", "net.py:7")
