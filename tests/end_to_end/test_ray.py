"""A real Ray cluster of two nodes on loopback. What runs there must print what runs here."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

import steptape
from support.commands import BIN, steptape_command, wait_for
from support.ranks import record_job

pytestmark = pytest.mark.slow

COMMANDS = [
    ["check"],
    ["check", "--watch", "nan", "--watch", "max_gt(param=2) on split"],
    ["diff", "--ranks"],
    ["verify"],
]


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    """Its folder is short, for the sockets in it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", scratch)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        yield


@pytest.fixture(scope="module")
def address(private_ray):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Which keeps it on loopback. It is read on import.
        from ray.cluster_utils import Cluster

        node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}
        cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
        try:
            cluster.add_node(**node)
            yield cluster.address
        finally:
            cluster.shutdown()


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    path = record_job(tmp_path_factory.mktemp("ray") / "run", 12, without=[9], nan_on=2, drift_on=7)
    damaged = next(path.glob("rank5-*.values"))
    damaged.write_bytes(damaged.read_bytes()[:-40] + bytes(40))
    return path


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_the_output_is_that_of_a_local_run(address, trace, command, form):
    here = steptape_command(*command, trace, *form, status=1)
    assert steptape_command(*command, trace, *form, "--ray", address, status=1).stdout == here.stdout


def test_from_python(address, trace):
    opened = steptape.open(trace)
    assert opened.diff_ranks(ray=address) == opened.diff_ranks()


def test_local_starts_a_cluster(trace):
    here = steptape_command("diff", "--ranks", trace, status=1)
    assert steptape_command("diff", "--ranks", trace, "--ray", "local", status=1).stdout == here.stdout


def readers_of(folder):
    """The Ray workers that have a file of this test's trace open."""
    found = set()
    for process in Path("/proc").iterdir():
        with contextlib.suppress(OSError):  # A process may end, or close a file, at any point of this.
            is_worker = process.name.isdigit() and b"ray::" in (process / "cmdline").read_bytes()
            if is_worker and any(file.readlink().parent == folder for file in (process / "fd").iterdir()):
                found.add(int(process.name))
    return found


def test_a_worker_that_is_killed_midway_changes_nothing(address, path):
    record_job(path, 16, steps=400, nan_on=2)
    command = ["check", path, "--watch", "sd_gt(param=1.3)", "--watch", "nan", "--json"]
    with subprocess.Popen([BIN / "steptape", *command, "--ray", address], stdout=subprocess.PIPE, text=True) as running:
        os.kill(wait_for(lambda: readers_of(path), "a worker to read the trace", seconds=60).pop(), signal.SIGKILL)
        output, _ = running.communicate(timeout=120)
    assert (running.returncode, output) == (1, steptape_command(*command, status=1).stdout)


def test_a_trace_that_no_node_has(address, tmp_path):
    assert "on no node" in steptape_command("check", tmp_path / "absent", "--ray", address, status=2).stderr


def test_an_address_at_which_nothing_listens(trace):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "cannot reach a Ray cluster" in steptape_command("check", trace, "--ray", nowhere, status=2).stderr
