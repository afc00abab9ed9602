"""Installs what only some tests need, when the first of them asks for it."""

import functools
import shutil
import subprocess

from support.commands import ROOT


@functools.cache
def provide(name):
    """Returns what `./run provide` prints, which for a Python environment is its path."""
    return subprocess.run([ROOT / "run", "provide", name], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def program(name, provided_by):
    if not shutil.which(name):
        provide(provided_by)
    return shutil.which(name) or name


def chromium():
    return program("chromium", "browser")
