"""Runs the Python and the commands that the manual shows."""

import os
import re
import shlex
import subprocess
import sys

import torch

from support.commands import ROOT, steptape_command
from support.viewer import Viewer


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    loop = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "loss_fn": torch.nn.MSELoss()}
    exec(blocks("README.md", "python")[0], loop | {"loader": [(torch.randn(4, 2), torch.randn(4, 1))] * 3})
    commands = [shlex.split(line, comments=True) for line in blocks("README.md", "sh")[1].splitlines()]
    viewer = Viewer(*commands[0][2:])
    assert viewer.ask("run")["steps"] == 3
    viewer.stop()
    outputs = [steptape_command(*command[1:], input="").stdout for command in commands[1:] if command[1] != "replay"]
    assert [output.split(maxsplit=1)[0] for output in outputs] == ["No", "There", "No", "loss:", "Watchpoint"]


def test_recording_then_reading(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("".join(blocks("docs/recording.md", "python")), {})
    assert capsys.readouterr().out == "0 weights[:Histogram] (4, 2)\n0 model.ckpt ['fc.weight']\n"
    exec(blocks("docs/reading.md", "python")[0], {})
    assert capsys.readouterr().out.startswith("(4, 2) ")

    (tmp_path / "run").symlink_to("trace")
    for line in blocks("docs/exporting.md", "sh")[0].splitlines():
        assert steptape_command(*shlex.split(line, comments=True)[1:]).stdout.startswith("Wrote ")


def test_placements(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks("docs/ranks.md", "python")
    exec(example, {})
    assert example.endswith("# " + capsys.readouterr().out)


def test_reproducing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "model = torch.nn.Sequential(torch.nn.Linear(2, 1))\n"
        "optimizer = torch.optim.Adam(model.parameters())\n"
        "for _ in range(5):\n"
        "    model(torch.randn(4, 2)).sum().backward()\n"
        "    optimizer.step()\n"
    )
    for line in blocks("docs/reproducing.md", "sh")[0].splitlines():
        steptape_command(*[sys.executable if word == "python" else word for word in shlex.split(line)[1:]])
    exec(blocks("docs/reproducing.md", "python")[0], {})
    assert capsys.readouterr().out.startswith("There is no finding in 5 steps")


def test_stepping_through_a_run(demo_trace, tmp_path, monkeypatch, capsys):
    def without_numbers(text):  # They depend on the C library's exp.
        return re.sub(r"-?\d[\d.e+-]*", "0", text).split()

    session = blocks("docs/time-travel.md", "text")[0]
    typed = "\n".join(re.findall(r"^\(steptape\) (.*)", session, re.MULTILINE))
    assert without_numbers(steptape_command("debug", demo_trace, "--echo", input=typed).stdout) == without_numbers(
        session
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace").symlink_to(demo_trace)
    exec(blocks("docs/time-travel.md", "python")[0], {})
    assert "worker0/normalize ['nan']\nworker0/exp" in capsys.readouterr().out


def test_a_scenario_a_script_and_their_transcript(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenario, script, excerpt = blocks("docs/testing-a-front-end.md", "text")
    (tmp_path / "scenario.txt").write_text(scenario)
    (tmp_path / "script.txt").write_text(script)
    steptape_command("synth", "scenario.txt", "-o", "trace")
    for line in blocks("docs/testing-a-front-end.md", "sh")[0].splitlines():
        steptape_command(*shlex.split(line, comments=True)[1:])
    assert set(excerpt.splitlines()) <= set((tmp_path / "golden.txt").read_text().splitlines())


def test_the_worked_test_of_a_front_end(server, tmp_path):
    (tmp_path / "test_example.py").write_text(blocks("docs/testing-a-front-end.md", "python")[0])
    variables = {"PAGE": f"127.0.0.1:{server.port}", "DEBUGGER": server.address, "no_proxy": "*"}
    subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, env=os.environ | variables, check=True, timeout=300)


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], f"{page.name}: {anchor}"
