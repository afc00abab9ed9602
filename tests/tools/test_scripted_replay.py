"""`steptape replay` with a script in place of a server."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.commands import BIN, steptape_command, steptape_json

ADD, RELU, WEIGHT = "net.layer1/add", "net.layer1/relu", "net.layer1.weight"
SESSION = [
    "watch nan",
    "watch tensor_not_changed(rtol=1e-9) on parameters",
    "continue",
    f"values {ADD}",
    f"statistics {ADD}",
    "back 2",
    f"previous {WEIGHT}",
    "unwatch 1",
    f"node {RELU}",
    f"shape {RELU}",
    "recheck",
    "continue",
]


@pytest.fixture(scope="module")
def trace(steptape_synth):
    return steptape_synth(f"steps 8\nnan on {ADD} at 3|6\nfreeze on {WEIGHT} at 5")


@pytest.fixture(scope="module")
def play(trace, tmp_path_factory):
    def played(commands, *options, status=0):
        folder = tmp_path_factory.mktemp("play")
        (folder / "script").write_text("\n".join(commands))
        files = ["--script", folder / "script", "--transcript", folder / "transcript"]
        result = steptape_json("replay", trace.path, *files, *options, status=status)
        return (folder / "transcript").read_text().splitlines(), result

    return played


def sent(call, lines):
    return [line for line in lines if line.startswith(f"> {call} ")]


def position(line):
    step, node = (re.search(pattern, line) for pattern in (r"cur_step: (\d+)", r'cur_node: "(.+?)"'))
    return int(step[1]) if step else 0, node[1] if node and "Default" in node[1] else ""


def test_a_transcript_says_what_happened(play, trace):
    lines, result = play(SESSION)
    assert (result["ended_by"], result["last_step"], result["hits_sent"]) == ("debugger", 5, 2)
    hits = [re.search(r'node_name: "(.+?)"', line)[1] for line in sent("SendWatchpointHits", lines)]
    assert hits == ["Default/net/layer1/add", WEIGHT]
    shown = [
        np.array(re.search(r"numbers: \[(.*), \.\.\.]", line)[1].split(","), float)
        for line in sent("SendTensors", lines)
    ]
    expected = [trace.tensor(ADD, 3), trace.tensor(WEIGHT, 0)]
    np.testing.assert_allclose(shown, [tensor.values().ravel()[:8] for tensor in expected], rtol=1e-5)
    assert "* back 2" in lines


@pytest.mark.slow
def test_100_replays_give_the_same_bytes_on_one_core_and_on_two(trace, tmp_path):
    script, cores = tmp_path / "script", sorted(os.sched_getaffinity(0))
    script.write_text("\n".join(SESSION))
    transcripts = set()
    for run in range(100):
        pinned = ["taskset", "--cpu-list", ",".join(map(str, cores[: 1 + run % 2]))]
        options = ["--script", script, "--transcript", tmp_path / str(run), "--fault", "missing_tensor(chance=0.5)"]
        subprocess.run([*pinned, BIN / "steptape", "replay", trace.path, *options], check=True, capture_output=True)
        transcripts.add((tmp_path / str(run)).read_bytes())
    assert len(transcripts) == 1


MOVES = st.one_of(
    st.sampled_from(["step", "node", "back", "back 3", "goto start", "recheck"]),
    st.builds("goto {} {}".format, st.integers(0, 6), st.sampled_from(["", ADD, RELU, "net/input"])),
)


@given(st.lists(MOVES, max_size=6), st.integers(0, 7), st.sampled_from(["", ADD, "net/loss"]))
@pytest.mark.slow
def test_any_walk_shows_what_running_straight_there_shows(play, walk, step, op):
    views = [f"{view} {name}" for view in ("values", "previous", "statistics") for name in (ADD, WEIGHT)]
    looks = ["watch nan", "watch tensor_not_changed(rtol=1e-9) on parameters", "recheck", *views]
    straight = ["step"] * step + [f"node {op}" if op else "step"]

    def seen(moves):
        lines, _ = play([*moves, *looks])
        lines = lines[next(i for i, line in enumerate(lines) if "set_cmd" in line) :]
        return [position(line) if line.startswith("> WaitCMD") else line for line in lines]

    forwards = [move for move in walk if move in ("step", "node")]
    walk = walk if len(forwards) < 2 else [*[move for move in walk if move not in forwards], "goto 0", *forwards]
    assert seen([*walk, f"goto {step} {op}"]) == seen(straight)


def test_expect_fails_at_the_first_difference(play, trace, steptape_synth, tmp_path):
    lines, _ = play(SESSION)
    golden = tmp_path / "golden.txt"
    golden.write_text("\n\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    assert "matches" in steptape_command("replay", trace.path, "--script", golden, "--expect", golden).stdout

    golden.write_text("\n".join(lines))
    reseeded = steptape_synth(f"steps 8\nnan on {ADD} at 3|6\nfreeze on {WEIGHT} at 5", seed=1)
    output = steptape_command("replay", reseeded.path, "--script", golden, "--expect", golden, status=1).stdout
    assert f"{golden}:{lines.index(sent('SendTensors', lines)[0]) + 1}," in output
    assert re.search(r"expected: .*xxh3.*\n +actual: .*xxh3", output)

    for expected, complaint in [(lines[:-1], "expected: (the end)"), ([*lines, "* quit"], "actual:   (the end)")]:
        golden.write_text("\n".join(expected))
        assert complaint in play(SESSION, "--expect", golden, status=1)[1]["difference"]


def test_a_transcript_overwrites_no_input_and_nothing_in_vain(trace, tmp_path):
    script, part_of_trace = tmp_path / "script", next(Path(trace.path).glob("*.steps"))
    script.write_text("step")
    before = part_of_trace.read_bytes()
    for output in (script, part_of_trace):
        steptape_command("replay", trace.path, "--script", script, "--transcript", output, status=2)
    steptape_command("replay", trace.path, "--connect", "127.0.0.1:1", "--timeout", 0, "--transcript", script, status=2)
    assert (script.read_text(), part_of_trace.read_bytes()) == ("step", before)


def test_a_script_keeps_its_watchpoints_through_any_number_of_jumps(play):
    lines, result = play(["watch inf", "watch nan", "unwatch 1", *["goto 1", "goto 0"] * 9, "continue"])
    assert len(sent("SendMetadata", lines)) > 2
    assert (result["last_step"], result["hits_sent"]) == (3, 1)
    assert play(lines)[0] == lines


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("walk", "no command 'walk'"),
        ("values net.layer1/ad", ADD),
        ("unwatch 1", "earlier watch"),
        (f"node {WEIGHT}", "never runs"),
        ("goto 8", "0-7"),
        ("< WaitCmd ok", "WaitCMD"),
        ("< WaitCMD run_cmd { speed: 2 }", "speed"),
    ],
)
def test_a_mistake_in_a_script_is_reported_with_its_line(trace, tmp_path, line, complaint):
    script = tmp_path / "script"
    script.write_text(f"step\n\n{line}")
    message = steptape_command("replay", trace.path, "--script", script, status=3 if line == "goto 8" else 2).stderr
    assert complaint in message.partition(f"{script}:3: ")[2]


def test_a_script_can_lose_the_connection(play):
    lines, _ = play(["step 2", "< WaitCMD lost", "step"])
    assert len([line for line in sent("SendMetadata", lines) if "ms_version" in line]) == 2
    assert [position(line)[0] for line in sent("WaitCMD", lines)] == [0, 1, 2, 2, 3]


def test_chances_depend_on_the_seed_and_the_place_alone(play):
    def missing(seed, steps):
        looks = [line for step in steps for line in (f"goto {step}", f"values {ADD}")]
        lines, _ = play(looks, "--fault", f"missing_tensor(chance=0.5) on {ADD}", "--seed", seed)
        return {step for step, line in zip(steps, sent("SendTensors", lines), strict=True) if "xxh3" not in line}

    outcomes = [missing(seed, range(8)) for seed in range(12)]
    assert outcomes[3] == missing(3, [7, 2, 4, 0, 1, 6, 5, 3])
    assert len({frozenset(each) for each in outcomes}) > 6
    assert 30 < sum(map(len, outcomes)) < 66


@pytest.mark.parametrize(
    ("fault", "last", "goodbye"),
    [("end at 2", 1, True), (f"end on {ADD} at 2", 2, True), ("disconnect at 4", 3, False)],
)
def test_an_early_ending(play, fault, last, goodbye):
    lines, result = play(["continue"], "--fault", fault)
    assert (result["ended_by"], result["last_step"]) == ("fault", last)
    assert any("training_done: true" in line for line in lines) == goodbye


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("slow(seconds=-1)", "seconds"), ("end at 9", "0-7"), (f"end on {WEIGHT}", "no op"), ("pace on x", "on")],
)
def test_a_fault_that_cannot_be_is_refused(trace, fault, complaint):
    status = 3 if fault == "end at 9" else 2
    message = steptape_command("replay", trace.path, "--fault", fault, "--connect", "127.0.0.1:1", status=status).stderr
    assert complaint in message.partition(f"'{fault}': ")[2]
