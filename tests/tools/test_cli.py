import json
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import steptape
from support.commands import BIN, steptape_command, steptape_json, wait_for

GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
READING_VERBS = [["info"], ["ls"], ["show", "fc"], ["check"], ["replay", "--connect", "127.0.0.1:1"]]


@pytest.fixture
def trace(path):
    with steptape.Recorder(path, keep="*", keep_steps="0|2") as rec:
        rec.parameter("fc.weight", GRID)
        for step in range(4):
            with rec.step():
                rec.op(
                    "fc",
                    type="MatMul",
                    scope="net",
                    source="net.py:3",
                    inputs=["fc.weight"],
                    stream=0,
                    task=3,
                    outputs=[GRID * step, np.array([2**63 - 1]), np.array([1 - 2j])],
                )
                rec.op("norm", outputs=np.array([1, np.inf if step == 3 else 0]))
                rec.parameter("fc.weight", GRID + step + 1)
            rec.log("loss", 1 / (step + 1))
    return path


def test_info(trace):
    info = steptape_json("info", trace)
    assert (info["steps"], info["finished"], info["logged"], info["tensors"]) == (4, True, {"loss": 0.25}, 6)
    assert info["bytes"] == sum(file.stat().st_size for file in trace.iterdir())
    assert steptape_command("info", trace).stdout.startswith(f"{trace}: 4 steps (0-3), finished\n")


def test_ls(trace):
    listing = steptape_json("ls", trace)
    assert [tensor["tensor"] for tensor in listing["tensors"]] == ["fc:0", "fc:1", "fc:2", "norm", "loss", "fc.weight"]
    assert [listing["ops"][0][key] for key in ("stream", "task", "inputs")] == [0, 3, ["fc.weight"]]
    assert "1 +Inf" in steptape_command("ls", trace, "n*").stdout
    assert len(steptape_json("ls", trace, "parameters", "--step", "initial")["tensors"]) == 1
    assert "Try --step 0" in steptape_command("ls", trace, "norm", "--step", "initial", status=3).stderr


def test_show_over_time(trace):
    history = steptape_json("show", trace, "fc.weight")["steps"]
    assert [(row["step"], row["summary"]["min"]) for row in history] == [("initial", 0), (0, 1), (1, 2), (2, 3), (3, 4)]
    assert history[2]["change"] == {"abs_mean": 1, "abs_max": 1, "estimated": False}
    assert steptape_command("show", trace, "loss", "--steps", "1|3").stdout.split()[-4:] == ["1", "0.5", "3", "0.25"]
    assert "lacks steps 4-9" in steptape_command("show", trace, "loss", "--steps", "2-9", status=3).stderr


def test_show_lists_every_call(path):
    with steptape.Recorder(path) as rec:
        for losses in ([1], [2, np.nan]):
            with rec.step():
                for loss in losses:
                    rec.log("loss", loss)
    rows = [line.split() for line in steptape_command("show", path, "loss").stdout.splitlines()[1:]]
    assert rows == [["STEP", "CALL", "VALUE"], ["0", "1"], ["1", "0", "2"], ["1", "1", "nan"]]


@pytest.mark.parametrize("text", ["..., 1", "", "1", "-1, 1:", ":, ::2, -3:-1", "0, 2, 3", "[:, 5:9]"])
def test_slices_are_numpys(trace, text):
    expected = eval(f"grid[{text.strip('[]') or ':'}]", {"grid": GRID * 2})
    assert steptape_json("show", trace, "fc", "--step", 2, "--slice", text)["values"] == expected.tolist()


def test_show_values(trace):
    assert steptape_json("show", trace, "fc:1", "--step", 0)["values"] == [2**63 - 1]
    assert steptape_command("show", trace, "fc:2", "--step", 0).stdout.endswith("  1-2j\n")
    assert "[1, 2]  40  42  44  46" in steptape_command("show", trace, "fc", "--step", 2).stdout
    assert "Values are not recorded" in steptape_command("show", trace, "fc", "--step", 1).stdout
    assert "keep_steps" in steptape_command("show", trace, "fc", "--step", 1, "--values", status=3).stderr


def test_step_and_steps_are_one_flag(trace):
    assert steptape_json("check", trace, "--step", 2) == steptape_json("check", trace, "--steps", 2)


def test_check_has_three_answers(trace):
    report = steptape_json("check", trace, "--watch", "max_gt(param=50) on fc:0", status=1)
    assert report["hits"] == [
        {
            "step": 3,
            "attempt": 0,
            "rank": 0,
            "tensor": "fc:0",
            "call": 0,
            "op_type": "MatMul",
            "scope": "net",
            "phase": "forward",
            "source": "net.py:3",
            **dict.fromkeys(["source_text", "user_source", "user_source_text", "graph"], ""),
            "rule": "max_gt(param=50) on fc:0",
            "condition": "max_gt",
            "error_code": 0,
            "params": [{"name": "param", "value": 50, "hit": True, "actual_value": 69}],
            "message": "",
            "cause": None,
        }
    ]
    assert steptape_command("check", trace, "--steps", "0-2").stdout.startswith(
        "The run finished.\nNo findings in 3 steps."
    )
    assert steptape_command("check", trace, status=1).stdout.startswith(
        "The run finished.\nFound Inf in step 3, in norm."
    )
    assert steptape_command("check", trace, "--watch", "inf", status=1).stdout.startswith(
        "The run finished.\nFound 1 hit. The first is in step 3, in norm: 1 +Inf"
    )

    undecided = "tensor_range(range_end_inclusive=5, range_percentage_lt=1) on fc:0"
    (missing,) = steptape_json("check", trace, "--watch", undecided, status=3)["not_recorded"]
    assert (missing["tensor"], missing["step"], missing["steps"]) == ("fc:0", 1, 2)
    assert "lacks steps 4-5" in steptape_command("check", trace, "--watch", "nan", "--steps", "0-5", status=3).stdout


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_rules_file_reads_the_same_however_it_was_saved(trace, tmp_path, encoding):
    (tmp_path / "rules").write_bytes("# Checks\r\ninf\r\n\r\nmin_gt(param=3) on *.weight \r\n".encode(encoding))
    report = steptape_json("check", trace, "--rules", tmp_path / "rules", status=1)
    assert report["rules"] == [{"rule": "inf", "hits": 1}, {"rule": "min_gt(param=3) on *.weight", "hits": 1}]


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 2)])
def test_a_rules_file_that_is_not_utf8_is_named(trace, tmp_path, encoding, line):
    (tmp_path / "rules").write_text("inf\nnan on größe\n", encoding=encoding)
    said = steptape_command("check", trace, "--rules", tmp_path / "rules", status=2).stderr
    assert f"{tmp_path}/rules: it is not UTF-8 text, from line {line} on. Save it as UTF-8" in said


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("show fc.wieght", 2, "Did you mean fc.weight"),
        ("show fc:7 --step 0", 2, "the op has 3 outputs"),
        ("show fc --call 1", 2, "it has 1 call"),
        ("show fc --step 9", 3, "Its steps are: 0-3"),
        ("show fc --step x", 2, "not a step number"),
        ("show fc --step 0 --slice 2", 2, "outside a dimension of 2"),
        ("show fc --step 0 --slice 1:2:3:4", 2, "bad slice"),
        ("ls nrom", 2, "Did you mean norm"),
        ("check --watch nna", 2, "Did you mean nan"),
        ("check --watch 'nan on nrom'", 2, "Did you mean norm"),
        ("check --steps 3-1", 2, "ends before it starts"),
        ("check --rules missing.txt", 2, "missing.txt"),
        ("check --frobnicate", 2, "steptape check --help"),
        ("check --steps 1 --steps 2", 2, "--steps: it is given more than once"),
        ("check --follow --ray local", 2, "excludes"),
        ("show fc --values", 2, "--values needs --step"),
        ("show fc --slice 0 --steps 1", 2, "excludes"),
        ("extract -o out", 2, "has steps 0-3"),
        ("show loss --steps 3-4", 3, "lacks step 4\n"),
        ("snapshot --timeout nan", 2, "must be a number of seconds"),
        ("export --format onnx -o out", 2, "perfetto or mindspore-dump"),
        ("info --rank -1", 2, "must be a whole number"),
        ("info --rank 010", 2, "has no rank 10"),
        ("info --rank 1", 2, "has no rank 1"),
        ("info --attempt 1", 2, "has no attempt 1"),
        ("replay --connect 127.0.0.1:0", 2, "not a port"),
        ("replay --connect 127.0.0.1:1 --start-step 9", 3, "Its steps are: 0-3"),
        ("replay --connect 127.0.0.1:1 --backend CPU", 2, "GPU or Ascend"),
    ],
)
def test_a_mistake_is_named(trace, arguments, status, message):
    verb, *rest = shlex.split(arguments)
    assert message in steptape_command(verb, trace, *rest, status=status).stderr


@pytest.mark.parametrize(
    "arguments",
    [
        "record -o - -- true",
        "import run -o -",
        "synth scenario -o -",
        "report run -o -",
        "extract run --step 0 -o -",
        "export run --format csv -o -",
        "recover run -o -",
        "replay run --script script --transcript -",
    ],
)
def test_a_dash_is_no_output(trace, arguments):
    assert "standard output" in steptape_command(*arguments.split(), status=2, cwd=trace.parent).stderr
    assert list(trace.parent.iterdir()) == [trace]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_no_partial_output(tmp_path, number):
    (tmp_path / "scenario").write_text("steps 1000000\ngraph net nodes=100\n")
    command = ["env", "--default-signal", BIN / "steptape", "synth", "scenario", "-o", "run"]
    with subprocess.Popen(command, cwd=tmp_path) as process:
        try:
            wait_for(lambda: list(tmp_path.glob("run.*.part/*.steps")), "the first file", seconds=30)
            process.send_signal(number)
            assert process.wait(60) == -number
        finally:
            process.kill()
    assert [file.name for file in tmp_path.iterdir()] == ["scenario"]


def test_a_name_is_looked_for_on_other_ranks(path):
    for rank in range(3):
        with steptape.Recorder(path, rank=rank, run_id="job") as rec, rec.step():
            rec.op(f"stage{rank}", outputs=GRID)
    assert steptape_json("show", path, "stage2", "--step", 0)["rank"] == 2
    assert steptape_json("ls", path, "*e1")["rank"] == 1
    assert "this is rank 1 of 3" in steptape_command("show", path, "stage1").stderr
    assert "Did you mean stage0" in steptape_command("show", path, "stage1", "--rank", 0, status=2).stderr
    assert "Did you mean stage0" in steptape_command("show", path, "stage3", status=2).stderr


@pytest.mark.parametrize("verb", READING_VERBS, ids=lambda verb: verb[0])
def test_what_is_no_trace_is_named(verb, trace, tmp_path):
    def message(path):
        return steptape_command(verb[0], path, *verb[1:], status=2).stderr

    steps_file = next(trace.glob("*.steps"))
    assert "does not exist" in message(tmp_path / "missing")
    (tmp_path / "empty").mkdir()
    assert "holds no file like" in message(tmp_path / "empty")
    assert "Give the directory" in message(steps_file)
    steps_file.write_bytes(b"")
    assert "empty" in message(trace)
    steps_file.write_bytes(b"Not a trace at all. " * 50)
    assert "does not start as a Steptape file" in message(trace)


def test_a_cut_trace_reads_and_a_damaged_one_is_never_clean(trace, tmp_path):
    steps_file = next(trace.glob("*.steps"))
    whole = steps_file.read_bytes()
    steps_file.write_bytes(whole[: len(whole) * 6 // 10])
    info = steptape_json("info", trace)
    assert 0 < info["steps"] < 4
    assert "cut off" in steptape_command("check", trace, "--watch", "nan", status=3).stdout

    steps_file.write_bytes(whole[: len(whole) // 2] + b"x" * 16 + whole[len(whole) // 2 + 16 :])
    assert steptape_json("info", trace)["gaps"][0]["file"] == str(steps_file)
    assert steps_file.name in steptape_command("check", trace, "--watch", "nan", status=3).stdout


def test_names_stay_text(tmp_path):
    name, path = "a'b $(x)\x1b[2J\n<i>", tmp_path / "my run"
    with steptape.Recorder(path) as rec, rec.step():
        rec.op(name, outputs=np.array([np.nan]))
    assert steptape_json("check", path, status=1)["hits"][0]["tensor"] == name
    for verb, status in (("ls", 0), ("check", 1)):
        output = steptape_command(verb, path, status=status).stdout
        assert "\x1b" not in output
    suggested = [shlex.split(line.partition(": ")[2])[:3] for line in output.splitlines()[-2:]]
    assert suggested == [["steptape", "show", str(path)], ["steptape", "why", str(path)]]


def test_output_is_the_same_wherever_the_trace_lies(demo_trace, tmp_path):
    shutil.copytree(demo_trace, tmp_path / "copy")
    reports = [json.dumps(steptape_json("check", path, status=1)) for path in (demo_trace, tmp_path / "copy")]
    assert reports[0] == reports[1]


@pytest.mark.parametrize("verb", [*(verb[0] for verb in READING_VERBS), "snapshot", "verify", "recover"])
def test_help_has_examples(verb):
    assert f"\n  steptape {verb} run" in steptape_command(verb, "--help").stdout


def test_version():
    assert steptape_command("--version").stdout == f"steptape {steptape.__version__}\n"


def test_the_only_step_needs_no_naming(trace: Path, tmp_path: Path) -> None:
    file = tmp_path / "one.tape"
    steptape_command("extract", trace, "--step", 2, "-o", file)
    assert steptape_json("show", file, "fc", "--values")["values"] == (GRID * 2).tolist()
    assert steptape_json("show", file, "fc.weight", "--slice", "0, 0")["values"] == [3, 4, 5, 6]
    assert steptape_json("extract", file, "-o", tmp_path / "again.tape")["steps"] == [2]


@pytest.mark.parametrize("folder", ["/venv/lib/python3.11/site-packages/", "/usr/lib/python3/dist-packages/"])
def test_people_get_a_source_line_from_its_package_on(tmp_path: Path, folder: str) -> None:
    short = "nets/gpt.py:12"
    for name, value in (("a", np.nan), ("b", 1)):
        with steptape.Recorder(tmp_path / name) as rec, rec.step():
            rec.op(f"div-{name}", type="Div", source=folder + short, outputs=np.array([value]))
            rec.op("sum", type="Sum", inputs=f"div-{name}", source=folder + short, outputs=np.array([value]))
    for line in ("check a", "check a --watch nan", "check a --follow", "why a sum", "diff a b", "show a sum"):
        status = 0 if line.startswith("show") else 1
        output = steptape_command(*line.split(), status=status, cwd=tmp_path).stdout
        assert (f" {short}" in output, folder in output) == (True, False), output
    assert steptape_json("why", tmp_path / "a", status=1)["origin"]["source"] == folder + short
    moved, where = steptape_command("debug", tmp_path / "a", input=f"b {short}\nc\nwhere").stdout.split("  type")
    assert (f"at {short}" in moved, folder + short in where) == (True, True)


def test_help_is_a_word_too() -> None:
    assert steptape_command("help").stdout == steptape_command("--help").stdout
    for verb in ("check", "record"):
        assert f"Usage: steptape {verb} " in steptape_command("help", verb).stdout


@pytest.mark.parametrize("line", ["chekc run", "help chekc", "chekc --help"])
def test_a_mistyped_command_gets_the_nearest(line: str) -> None:
    assert "'chekc' is not a command. Did you mean check" in steptape_command(*line.split(), status=2).stderr
