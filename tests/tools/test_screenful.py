"""Without flags, the commands print what fits a screen, and say how to get the rest."""

import numpy as np
import pytest
import torch
from torch import nn

import steptape
from support.commands import steptape_command, steptape_json
from support.models import record, train_step

ROWS, COLUMNS = 50, 120


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    path = tmp_path_factory.mktemp("deep") / "steptape-trace"
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)) for _ in range(150)]
    model = nn.Sequential(*blocks)
    with record(path, model, optimizer := torch.optim.AdamW(model.parameters(), lr=0.125), keep=None):
        for _ in range(3):
            train_step(model, optimizer)
    return path


def assert_fits(text):
    lines = text.splitlines()
    assert len(lines) <= ROWS
    assert max(map(len, lines)) <= COLUMNS


@pytest.mark.parametrize("arguments", [["ls"], ["info"], ["show", "gradients"], ["show", "*.grad"]], ids=str)
def test_a_large_step(deep, arguments):
    command = [arguments[0], deep.name, *arguments[1:]]
    short, whole = (steptape_command(*command, *flags, cwd=deep.parent).stdout for flags in ([], ["--all"]))
    assert_fits(short)
    assert "--all" in short
    assert len(whole) > len(short)


def test_many_attempts(path):
    for _ in range(120):
        with steptape.Recorder(path, sync=False) as rec, rec.step():
            rec.log("loss", 1.0)
    assert_fits(steptape_command("info", path.name, cwd=path.parent).stdout)
    assert steptape_command("info", path, "--all").stdout.count("\n") > 120


def test_the_rate_is_shown_by_name(deep):
    assert "0.125" in steptape_command("show", deep, "lr").stdout


def test_a_verdict_is_short_however_much_is_wrong(path):
    with steptape.Recorder(path) as rec:
        for step in range(300):
            with rec.step():
                rec.op(f"layer{step}", outputs=np.float32([np.nan]))
    assert len(steptape_command("check", "--json", status=1, cwd=path.parent).stdout) < 10_000
    report = steptape_json("check", path, status=1)
    assert (report["verdict"], len(report["hits"]), report["hit_count"]) == ("findings", 10, 300)
    assert "layer0" in report["summary"]
    assert len(steptape_json("check", path, "--watch", "nan", status=1)["hits"]) == 300
