"""`steptape debug`, from scripts and at a terminal."""

import os
import pty
import re
import select
import subprocess
import termios
import tty
from pathlib import Path

import numpy as np
import pytest
import torch

import steptape
from support.commands import BIN, steptape_command, wait_for
from support.models import Calls, line_of, record

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
NOISE = np.random.default_rng(0).standard_normal(300_000).astype(np.float32)


@pytest.fixture
def trace(path):
    """Four steps. `log` turns NaN in step 2, and `act` runs twice."""
    with steptape.Recorder(path, keep=["fc*", "act", "noise"]) as rec:
        rec.parameter("fc.weight", GRID)
        for step in range(4):
            with rec.step():
                rec.op("fc", type="MatMul", scope="net", source="net.py:3", inputs=["fc.weight"], outputs=GRID * step)
                rec.op("act", type="ReLU", source="net.py:4", inputs=["fc"], outputs=np.full(2, 10.0 + step))
                rec.op("act", type="ReLU", source="net.py:5", inputs=["act"], outputs=np.full(2, 20.0 + step))
                rec.op("log", type="Log", inputs=["fc"], outputs=np.array([1, np.nan if step == 2 else 2.0]))
                rec.op("noise", outputs=np.append(NOISE, [np.nan, np.inf]))
                rec.parameter("fc.weight", GRID + 100 * (step + 1))
    return path


def debug(trace, *commands, **options):
    return steptape_command("debug", trace, input="\n".join(commands), **options)


def positions(trace, *commands):
    output = debug(trace, *commands).stdout
    return [
        f"{step} {op}" if op else line
        for line, step, op in re.findall(
            r"^(Before step \d+|End of step \d+|Step (\d+), op \d+ of 5: (.*))", output, re.M
        )
    ]


def numbers_in(text):
    return [float(word) for word in re.findall(r"-?\d[\d.e+-]*", text)]


@pytest.mark.parametrize(
    ("commands", "expected"),
    [
        ("n; next 2; rn; reverse-next 2", ["0 fc", "0 act#1", "0 act#0", "Before step 0"]),
        (
            "n; s; step 2; n; rs; rs",
            ["0 fc", "End of step 0", "End of step 2", "3 fc", "End of step 2", "End of step 1"],
        ),
        ("goto 2 act#1; g end; g start; goto step 1", ["2 act#1", "End of step 3", "Before step 0", "End of step 1"]),
        ("watch nan on log; c; c; rc; rc", ["2 log", "End of step 3", "2 log", "Before step 0"]),
        ("break act; c 3; rc", ["1 act#0", "0 act#1"]),
        ("b Log; c; b net.py:5; c; disable 2; c; enable; rc", ["0 log", "1 act#1", "1 log", "1 act#1"]),
        ("break step 1|3; c; c; rc; delete; rc", ["End of step 1", "End of step 3", "End of step 1", "Before step 0"]),
        ("goto 2 3; ni; finish; tbreak log; run; c", ["2 act#1", "2 log", "End of step 2", "0 log", "End of step 3"]),
        ("b fc; b act; b log; delete 1-2; c", ["0 log"]),
        ("break log; step; next 100", ["0 log", "1 log"]),
    ],
)
def test_moves(trace, commands, expected):
    assert positions(trace, *commands.split("; ")) == expected


def test_a_stop_says_why(trace):
    lines = debug(trace, "watch nan on log", "break Log", "goto 2 act#1", "c", "info hits", "i b").stdout.splitlines()
    assert "Breakpoint 2, Log" in lines
    assert len([line for line in lines if line.startswith("Watchpoint 1, nan in log: 1 NaN")]) == 2
    assert [line.split()[:3] for line in lines[-2:]] == [["1", "watchpoint", "yes"], ["2", "breakpoint", "yes"]]


@pytest.mark.parametrize(
    ("place", "command", "expected"),
    [
        ("start", "print fc.weight[1]", GRID[1]),
        ("2 fc", "print fc.weight[1]", GRID[1] + 200),
        ("2", "print fc.weight[1]", GRID[1] + 300),
        ("2", "previous fc.weight[-1, 1:3]", GRID[-1, 1:3] + 200),
        ("0", "previous fc.weight[0]", GRID[0]),
        ("3 fc", "p [:, 2]", GRID[:, 2] * 3),
        ("3 act#0", "p act", [13, 13]),
        ("3", "p act", [23, 23]),
        ("3", "previous act#0", [12, 12]),
    ],
)
def test_print(trace, place, command, expected):
    output = debug(trace, f"goto {place}", command, status=0).stdout
    values = output.split(debug(trace, f"goto {place}").stdout)[1].split("\n", 1)[1]
    assert numbers_in(re.sub(r"^\s*\[[^]]*\]\s(?=.*\d)", "", values, flags=re.M)) == list(expected)


def test_display(trace):
    commands = ["display fc.weight[0, 1]", "display log", "step", "next", "undisplay", "step"]
    output = steptape_command("debug", trace, "-batch", *[word for each in commands for word in ("-ex", each)]).stdout
    first, second, third = re.split(r"^(?:End of|Step).*\n", output, flags=re.M)[1:]
    assert re.search(r"\b101\nlog in step 0: float64", first)
    assert re.search(r"\b101\n.*log has not run yet", second)
    assert third == ""


def test_a_restart_and_a_condition_that_cannot_be_evaluated_are_named(trace):
    with steptape.Recorder(trace, start_step=3) as rec:
        rec.parameter("fc.weight", GRID)
        with rec.step():
            rec.op("fc", outputs=GRID)
            rec.parameter("fc.weight", GRID)
    output = debug(trace, "goto 2 act#1", "watch max_gt(param=9) on log", "n", "goto 3 fc", "summary fc.weight").stdout
    assert "max_gt in log: cannot be evaluated, with 1 NaN" in output
    assert "attempt 1.\nStep 3" in output
    assert "fc.weight before the first step of attempt 1" in output


def test_a_histogram_is_numpys(trace):
    output = debug(trace, "step", "histogram/25 noise").stdout
    rows = np.array([numbers_in(line) for line in output.split("COUNT")[1].strip().splitlines()])
    counts, edges = np.histogram(NOISE.astype(np.float64), 25)
    np.testing.assert_array_equal(rows[:, 2], counts)
    np.testing.assert_allclose(rows[:, 0], edges[:-1], rtol=1e-3)


def test_where_inputs_and_users(trace):
    where, inputs, users = (debug(trace, "goto 1 fc", each).stdout.splitlines()[3:] for each in ("bt", "inp", "users"))
    assert [line.split() for line in where[1:4]] == [["type", "MatMul"], ["scope", "net"], ["source", "net.py:3"]]
    assert [line.split()[0] for line in inputs] == ["fc.weight"]
    assert [line.split(maxsplit=2)[::2] for line in users] == [["act#0", "has not run yet"], ["log", "has not run yet"]]


def test_from_a_nan_loss_to_its_line_in_pytorch(path):
    def forward(self, x):
        shifted = self.fc(x).abs() + x.min()
        return shifted.sqrt().mean()

    torch.manual_seed(0)
    model = Calls(forward, fc=torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with record(path, model, optimizer) as rec:
        for step in range(5):
            loss = model(torch.tensor([[1.0, 2.0], [3.0, -1e3 if step == 3 else 4.0]]))
            loss.backward()
            optimizer.step()
            rec.log("loss", loss)
    output = debug(path, "goto end", "why loss", "goto origin", "where").stdout
    assert re.search(r"^Step 3, op \d+ of \d+: \S*sqrt\S*\n  type +aten::sqrt", output, re.M)

    timeline = steptape.open(path).timeline()
    timeline.goto(4)
    stop = timeline.goto(timeline.why("loss").origin)
    assert (stop.step, line_of(stop.op)) == (3, "return shifted.sqrt().mean()")
    assert timeline.inputs()[0].tensor.summary.negative == 4


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("contnue", "continue"),
        ("re", "could be reverse-next or reverse-step or reverse-continue"),
        ("next many", "many"),
        ("goto origin", "why"),
        ("goto 1 6", "5 ops"),
        ("watch log > 3", "watch nan on log"),
        ("break log if max > 3", "watch max_gt"),
        ("display fc.wieght", "fc.weight"),
        ("goto 1 fc:7", "fc"),
        ("break step initial", "needs no breakpoint"),
        ("print fc.wieght", "fc.weight"),
        ("print fc.weight[9]", "9"),
        ("watch max_gt", "param"),
        ("delete 4", "no breakpoint or watchpoint 4"),
        ("histogram/0 fc.weight", "1 to 1000 bins"),
        ("source absent.txt", "absent.txt"),
    ],
)
def test_a_script_stops_at_a_mistake_and_names_its_line(trace, tmp_path, command, complaint):
    script = tmp_path / "commands.txt"
    script.write_text(f"# A comment\n\nnext\n{command}\nstep\n")
    done = steptape_command("debug", trace, "-x", script, "--batch", status=2)
    assert f"{script}:4: " in done.stderr
    assert complaint in done.stderr.partition(":4: ")[2]
    assert "End of step" not in done.stdout
    assert "line 2: " in debug(trace, "next", command, status=2).stderr


@pytest.mark.parametrize("command", ["goto 9", "break step 9", "tbreak step 9-"])
def test_a_script_stops_at_a_step_that_is_not_recorded(trace, tmp_path, command):
    (tmp_path / "inner").write_text(f"next\n{command}\nstep\n")
    done = debug(trace, f"source {tmp_path / 'inner'}", "step", status=3)
    assert re.search("inner:2: .*0-3", done.stderr)
    assert "End of step" not in done.stdout


def test_a_breakpoint_names_those_of_its_steps_that_are_not_recorded(trace: Path) -> None:
    assert "lacks step 9\nBreakpoint 1, step 1|9\nEnd of step 1" in debug(trace, "break step 1|9", "c", status=3).stdout


def test_a_script_that_sources_itself_is_refused(trace, tmp_path):
    (tmp_path / "loop").write_text("source loop")
    assert "nested more than 16" in steptape_command("debug", trace, "-x", "loop", cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_script_reads_alike_however_it_was_saved(trace, tmp_path, encoding):
    script = tmp_path / "commands.txt"
    script.write_text("watch nan on log  # Why not\n\n  continue\nwhere", encoding=encoding, newline="\r\n")
    expected = debug(trace, "watch nan on log", "continue", "where").stdout
    assert steptape_command("debug", trace, "-x", script, "--batch").stdout == expected
    with script.open("rb") as redirected:
        assert steptape_command("debug", trace, stdin=redirected).stdout == expected


def test_what_was_not_recorded_is_said_and_the_script_goes_on(trace):
    done = debug(
        trace,
        "goto 0",
        "print log",
        "watch tensor_range(range_start_inclusive=1.2, range_end_inclusive=1.5, range_percentage_gt=1) on log",
        "s",
        status=3,
    )
    assert "keep" in done.stderr
    assert re.search(r"^Not recorded: .*log.*\nEnd of step 1", done.stdout, re.M)


def test_nothing_that_could_not_be_looked_at_passes_for_clean(path):
    with steptape.Recorder(path) as rec:
        for step in range(4):
            with rec.step():
                rec.op("a", outputs=np.array([0.0, 3.0]))
                rec.op("silent", stream=0, task=0)
                if step == 2:
                    rec.overflow(stream=0, task=0)
    undecidable = "watch tensor_range(range_start_inclusive=1, range_end_inclusive=2, range_percentage_gt=1)"
    assert "silent overflowed" in debug(path, "goto 2 a", "watch overflow", "continue", status=3).stdout
    assert "cannot be decided on a in step 1" in debug(path, undecidable, "goto 1", "info hits", status=3).stdout
    both = debug(path, undecidable, "watch overflow", "break a", "continue 4", status=3).stdout
    assert "silent overflowed" in both
    assert "in step 0: " in both
    assert "(and 3 more)" in both


def test_moves_pass_over_a_damaged_step_in_both_directions(trace):
    file = next(trace.glob("*.steps"))
    data = bytearray(file.read_bytes())
    for offset in range(len(data) // 2, len(data), 50):
        file.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        if (steps := list(steptape.open(trace).steps)) in ([0, 2, 3], [0, 1, 3]):
            break
    output = debug(trace, "break log", "c", "c", "c", "rc", "rc", status=3).stdout
    assert [int(step) for step in re.findall(r"^Step (\d)", output, re.M)] == [*steps, steps[1], 0]
    assert output.count(f"Not recorded: steps on the way that the trace lacks: {3 - steps[1]}\n") == 2


class Terminal:
    def __init__(self, trace, home):
        self.master, slave = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "--wait", BIN / "steptape", "debug", trace],
            env={"PATH": os.defpath, "HOME": str(home), "TERM": "xterm", "LANG": "C.UTF-8"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), slave),
        )
        os.close(slave)
        self.press("", until="Before step 0")

    def press(self, keys, until):
        """Returns what appears, up to the prompt after `until`."""
        os.write(self.master, keys.encode())
        seen = ""
        while not re.search(f"{re.escape(until)}.*\\(steptape\\) ", seen, re.S):
            assert select.select([self.master], [], [], 60)[0], seen
            seen += os.read(self.master, 4096).decode()
        # The editor prints its prompt before it takes over the keys.
        wait_for(lambda: not termios.tcgetattr(self.master)[tty.LFLAG] & termios.ICANON, "the editor")
        return seen

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        os.write(self.master, b"\x04") if kind is None else self.process.kill()
        assert self.process.wait(60) == 0 or kind
        os.close(self.master)


def test_editing_completion_and_history_at_a_terminal(trace, tmp_path):
    with Terminal(trace, tmp_path) as terminal:
        terminal.press("next\n", until="op 1 of 5: fc")
        terminal.press("\n", until="op 2 of 5: act#0")
        terminal.press("summ\tfc.w\t\n", until="fc.weight before the first step")
        terminal.press("to 1\x01go\n", until="End of step 1")  # Ctrl-A
        terminal.press("jump\n", until="there is no command 'jump'")
        assert "reverse-step" in terminal.press("reverse-\t", until="reverse-next")
        terminal.press("\x03", until="")  # Ctrl-C discards the line.
        terminal.press("watch tensor_all\t(zero_percentage_ge=100)\n", until="Watchpoint 1: tensor_all_zero")
    with Terminal(trace, tmp_path) as terminal:
        terminal.press("\x1b[A\n", until="Watchpoint 1: tensor_all_zero")
        terminal.press("\x12goto\n", until="End of step 1")  # Ctrl-R
