"""Runs the Python and the commands that the manual shows."""

import re
import shlex
import sys

import torch

from support.commands import ROOT, steptape_command


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 1))
    loop = {"model": model, "optimizer": torch.optim.SGD(model.parameters()), "loss_fn": torch.nn.MSELoss()}
    exec(blocks("README.md", "python")[0], loop | {"loader": [(torch.randn(4, 2), torch.randn(4, 1))] * 3})
    commands = [shlex.split(line, comments=True) for line in blocks("README.md", "sh")[1].splitlines()]
    outputs = [steptape_command(*command[1:]).stdout for command in commands if command[1] != "replay"]
    assert [output.split(maxsplit=1)[0] for output in outputs] == ["No", "There", "No", "loss:"]


def test_recording_then_reading(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for page in ("docs/recording.md", "docs/reading.md"):
        exec(blocks(page, "python")[0], {})
    assert capsys.readouterr().out.startswith("(4, 2) ")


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


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            assert file.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
                assert anchor in [heading.lower().replace(" ", "-") for heading in headings], f"{page.name}: {anchor}"
