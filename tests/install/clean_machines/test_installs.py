"""Each way to install, on a bare Debian that has only the packages which the manual lists for it."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import steptape
from support.chroot import Chroot
from support.commands import ROOT
from support.mindinsight import Server, Session

RECORD = """
import numpy as np, steptape
with steptape.Recorder("trace", keep="*") as rec:
    for step in range(3):
        with rec.step():
            rec.op("Default/Div-op1", type="Div", outputs=np.array([1.0, np.nan if step == 2 else 0]))
"""
TRAIN = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters())
for step in range(3):
    model(torch.full([2], torch.nan if step == 2 else 1.0)).backward()
    optimizer.step()
"""
TORCH = Path(torch.__file__).parents[1]
# They change nothing that is built. With them, what this checkout has compiled is not compiled again.
WITH_CCACHE = {
    "CC": "cc",
    "CXX": "c++",
    "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
    "CCACHE_DIR": "/mnt/ccache",
    "CCACHE_BASEDIR": "/home/user",
    "TMPDIR": "/home/user",  # Where pip builds.
}


def commands_with(word, page):
    (block,) = (b for b in re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL) if word in b)
    return block.replace("\\\n", "").splitlines()


def packages_in(command):
    return command.removeprefix("sudo apt-get install").split()


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """In place of a package index."""
    folder = tmp_path_factory.mktemp("wheels")
    names = ["numpy", "ml_dtypes", "scikit-build-core", "nanobind"]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", "--dest", folder, *names], check=True)
    return folder


@pytest.fixture
def home(tmp_path):
    """It has a clone of the last commit."""
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "home/clone"], check=True)
    (tmp_path / "home/record.py").write_text(RECORD)
    (tmp_path / "home/train.py").write_text(TRAIN)
    return tmp_path / "home"


def assert_records_and_replays(machine, tmp_path):
    assert machine.run("steptape --version").stdout == f"steptape {steptape.__version__}\n"
    (hit,) = json.loads(machine.run("python record.py; steptape check trace --json", status=1).stdout)["hits"]
    assert (hit["step"], hit["tensor"]) == (2, "Default/Div-op1")

    server = Server(tmp_path / "mindinsight")
    try:
        replay = machine.command(f"exec steptape replay trace --connect {server.address}")
        with subprocess.Popen(replay, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as client:
            try:
                assert "connected" in client.stderr.readline()
                session = Session(server, client)
                session.settle()
                session.watch("tensor_overflow")
                assert session.run_steps(3) == (3, "Default/Div-op1")
            finally:
                client.kill()
    finally:
        server.kill()

    (machine.home / "fetch.py").write_text(
        "import subprocess, urllib.request\n"
        "viewer = subprocess.Popen('steptape view trace --no-browser'.split(), stdout=subprocess.PIPE, text=True)\n"
        "print(urllib.request.urlopen(viewer.stdout.readline().strip()).read().decode())\n"
        "viewer.kill()\n"
    )
    assert "<script" in machine.run("python fetch.py").stdout


def assert_reruns(machine):
    script = "steptape record -o again --rerunnable -- python train.py; steptape rerun again --step 1 --json"
    rerun = json.loads(machine.run(script, PYTHONPATH="/mnt/torch").stdout)
    assert (rerun["verified"] > 0, rerun["mismatched"], rerun["unsupported"]) == (True, 0, 0)


def test_the_wheel_needs_no_development_packages(home, wheels, tmp_path):
    (wheel,) = ROOT.glob(f"dist/steptape-{steptape.__version__}-cp311-*.whl")
    machine = Chroot(["python3-venv", "libstdc++6"], home, {"wheels": wheels, "torch": TORCH})
    assert not [*machine.root.glob("usr/bin/*cc"), *machine.root.glob("usr/include/*.h")]
    shutil.rmtree(home / "clone")
    shutil.copy(wheel, home)
    machine.run("python3 -m venv venv; pip install --no-index --find-links /mnt/wheels steptape-*.whl")
    assert_records_and_replays(machine, tmp_path)

    said = machine.run("steptape record -o run -- python train.py", PYTHONPATH="/mnt/torch").stderr
    assert "no C++ compiler" in said
    assert steptape.open(home / "run").check().hits[0].step == 2

    elsewhere = os.environ | {"STEPTAPE_CACHE": str(home / ".cache/steptape")}
    subprocess.run([sys.executable, "-m", "steptape.torch", "build"], env=elsewhere, check=True)
    assert_reruns(machine)
    licenses = {file.name for file in home.glob("venv/lib/*/site-packages/steptape-*/licenses/*")}
    assert {"LICENSE", "libssl3.txt", "Apache-2.0", "viewer.txt"} <= licenses


def test_pip_builds_from_a_git_url(home, wheels, tmp_path):
    packages, install = commands_with("apt-get", "README.md")
    npm_cache = subprocess.check_output(["npm", "config", "get", "cache"], text=True).strip()
    shared = {"wheels": wheels, "torch": TORCH, "npm": npm_cache, "ccache": os.environ["CCACHE_DIR"]}
    machine = Chroot([*packages_in(packages), "ccache"], home, shared)
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/mnt/wheels", "npm_config_cache": "/mnt/npm"}
    as_cached = {"SKBUILD_BUILD_DIR": "build", "CMAKE_ARGS": f"-DSTEPTAPE_WERROR={os.environ.get('CI', 'OFF')}"}
    machine.run(f"python3 -m venv venv; cd clone; {install}", **offline, **as_cached, **WITH_CCACHE)
    shutil.rmtree(home / "clone")
    assert_records_and_replays(machine, tmp_path)
    assert_reruns(machine)


def test_the_recorder_builds_alone(home):
    packages, *commands = commands_with("REPLAYER=OFF", "docs/installing.md")
    machine = Chroot([*packages_in(packages), "ccache"], home, {"ccache": os.environ["CCACHE_DIR"]})
    assert not [*machine.root.rglob("libgrpc*"), *machine.root.rglob("libprotobuf*")]
    commands[0] += f" -DSTEPTAPE_WERROR={os.environ.get('CI', 'OFF')}"
    machine.run("; ".join(["cd clone", *commands]), **WITH_CCACHE)
    machine.run(
        "cmake -S clone/tests/install/c_project -B mine -G Ninja -DCMAKE_PREFIX_PATH=$HOME/.local;"
        "cmake --build mine; mine/program trace"
    )
    assert steptape.open(home / "trace").tensor("divide", step=0).summary.nan == 1
