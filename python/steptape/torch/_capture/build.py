"""Compiles the probe against the PyTorch that is running, and caches it."""

import atexit
import contextlib
import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from ... import _cache
from ..._messages import say
from ...errors import Error
from .. import _compat

SOURCES = Path(__file__).parents[1] / "probe"
_TORCH = Path(torch.__file__).parent
_LONGEST_BUILD_SECONDS = 900


class ProbeUnavailable(Error):
    """The probe cannot be compiled or loaded."""


def compiler_flags() -> list[str]:
    return [
        "-std=c++20",
        "-DNDEBUG",  # As torch's wheels are built. Without it RecordFunction has another layout.
        "-DAT_PER_OPERATOR_HEADERS",
        f"-D_GLIBCXX_USE_CXX11_ABI={_compat.cxx11_abi}",
        f"-isystem{_TORCH / 'include'}",
    ]


def cache_directory() -> Path:
    return _cache.cache_directory() / "probes"


def probe_path(*, rebuild: bool = False) -> Path:
    """Returns the compiled probe. Of the processes that ask at once, one compiles it and the others wait."""
    library = cache_directory() / _file_name()
    if library.exists() and not rebuild:
        return library
    compiler = _find_compiler()
    if not _make_writable(library.parent):
        library = _private_directory() / library.name
    log, asked = library.with_suffix(".log"), time.time()
    with open(library.with_suffix(".lock"), "w") as lock:
        with contextlib.suppress(OSError):  # Some network file systems have no locks. Each process then compiles.
            fcntl.flock(lock, fcntl.LOCK_EX)
        if log.exists() and log.stat().st_mtime > asked:
            raise _failure(log)
        if rebuild or not library.exists():
            _compile(compiler, library, log)
    return library


def _file_name() -> str:
    """It names all that the result depends on, and no path, so that a cache can be copied to another machine."""
    digest = hashlib.sha256(repr([torch.version.git_version, _compat.cxx11_abi]).encode())
    for source in [Path(__file__), *sorted(SOURCES.glob("*.[ch]*"))]:
        digest.update(source.read_bytes())
    return f"torch-{torch.__version__}-{platform.machine()}-{digest.hexdigest()[:16]}.so"


def _find_compiler() -> list[str]:
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if not shutil.which(chosen[0]):
            raise ProbeUnavailable(f"there is no C++ compiler: CXX is {chosen[0]!r}, which was not found")
        return chosen
    if found := next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None):
        return [found]
    raise ProbeUnavailable(
        "there is no C++ compiler on the PATH. Install g++, or run 'python -m steptape.torch build' where there is one"
    )


def _make_writable(directory: Path) -> bool:
    with contextlib.suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    return os.access(directory, os.W_OK)


def _private_directory() -> Path:
    say(f"cannot write to {cache_directory()}, so the probe is not kept. Set STEPTAPE_CACHE to a folder for it")
    directory = tempfile.mkdtemp(prefix="steptape-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def _compile(compiler: list[str], library: Path, log: Path) -> None:
    say(f"compiling the probe for PyTorch {torch.__version__}. That is done once, and takes up to a minute")
    # As one unit, so that torch's headers are read once.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(SOURCES.glob("*.cc")))
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        built = Path(scratch, library.name)
        command = [*compiler, *compiler_flags(), "-O2", "-fPIC", "-fvisibility=hidden", "-shared", f"-I{SOURCES}"]
        command += ["-x", "c++", "-", "-o", str(built), f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-lc10"]
        try:
            subprocess.run(
                command, input=unit.encode(), capture_output=True, check=True, timeout=_LONGEST_BUILD_SECONDS
            )
            built.replace(library)
        except (OSError, subprocess.SubprocessError) as error:
            log.write_bytes(f"{shlex.join(command)}\n{error}\n".encode() + (getattr(error, "stderr", None) or b""))
            raise _failure(log) from None


def _failure(log: Path) -> ProbeUnavailable:
    first = re.search(r"error: (.{1,200})", log.read_text(errors="replace"))
    return ProbeUnavailable(f"the probe did not compile{f' ({first[1]})' if first else ''}. See {log}")
