"""`cmake --install`, and separate projects that use what it installed."""

import os
import re
import subprocess
from pathlib import Path

import pytest

import steptape
from support.commands import BIN, ROOT

pytestmark = pytest.mark.slow

PROJECTS = Path(__file__).parent


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BIN.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "moved")


def with_cmake(project, prefix, build):
    run("cmake", "-S", PROJECTS / project, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", build)


def with_pkg_config(project, prefix, build):
    (folder,) = prefix.rglob("pkgconfig")
    compiler, libraries = {
        "c_project": (["cc", "-std=c99", "-pedantic-errors"], ["steptape-recorder"]),
        "cpp_project": (["c++", "-std=c++20"], ["steptape-recorder", "steptape-replayer"]),
    }[project]
    flags = run("pkg-config", "--cflags", "--libs", *libraries, env=os.environ | {"PKG_CONFIG_LIBDIR": folder}).split()
    (source,) = (PROJECTS / project).glob("main.*")
    run(*compiler, source, *flags, f"-Wl,-rpath,{folder.parent}", "-o", build / "program")


@pytest.mark.parametrize("build", [with_cmake, with_pkg_config])
def test_a_plain_c_project_records(prefix, tmp_path, path, build):
    build("c_project", prefix, tmp_path)
    run(tmp_path / "program", path)
    summary = steptape.open(path).tensor("divide", step=0).summary
    assert (summary.nan, summary.mean) == (1, 2)


@pytest.mark.parametrize("build", [with_cmake, with_pkg_config])
def test_a_cpp_project_records_and_replays(prefix, tmp_path, path, build):
    build("cpp_project", prefix, tmp_path)
    assert run(tmp_path / "program", path) == "0 loss\n1 loss\n2 loss\n"
    assert steptape.open(path).tensor("weight", step=2).summary.max == 2


def test_the_recorder_exports_its_c_api_and_needs_no_grpc(prefix):
    (library,) = prefix.rglob("libsteptape-recorder.so")
    declared = set(
        re.findall(r"^STEPTAPE_API .*?(\w+)\(", (prefix / "include/steptape/recorder_c.h").read_text(), re.M)
    )
    assert "steptape_open" in declared
    symbols = dict(re.findall(r"(\w+)@@(\S+)", run("nm", "--dynamic", "--defined-only", library)))
    assert {name for name, version in symbols.items() if version == "STEPTAPE_C"} == declared
    assert set(symbols.values()) == {"STEPTAPE_C", f"STEPTAPE_CXX_{steptape.__version__}"}
    assert not re.search("grpc|protobuf", run("ldd", library))


def test_the_command_finds_its_files_and_all_agree_on_the_version(prefix):
    (version,) = re.findall(r"project\(steptape VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())
    assert run(prefix / "bin/steptape", "--version") == f"steptape {version}\n"
    assert steptape.__version__ == version
    startup = run(prefix / "bin/steptape", "record", "--", "printenv", "PYTHONPATH").split(":")[0].strip()
    assert Path(startup, "sitecustomize.py").is_relative_to(prefix)


@pytest.mark.parametrize(
    ("folders", "flags", "command", "data"),
    [
        ("LIBDIR=/abs/lib BINDIR=libexec/st DATADIR=data", "-I/opt/st/include -L/abs/lib", "libexec/st", "../../data"),
        ("LIBDIR=/abs/lib INCLUDEDIR=/abs/inc DATADIR=/abs/data", "-I/abs/inc -L/abs/lib", "bin", "/abs/data"),
    ],
)
def test_the_folders_are_those_of_gnu_install_dirs(
    tmp_path: Path, folders: str, flags: str, command: str, data: str
) -> None:
    """It only configures, because a second build takes too long."""
    options = [f"-DCMAKE_INSTALL_{each}" for each in ("PREFIX=/opt/st", *folders.split())]
    run("cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *options)
    given = run("pkg-config", "--cflags", "--libs", tmp_path / "packaging/steptape-recorder.pc")
    assert given.split() == [*flags.split(), "-lsteptape-recorder"]
    script = (tmp_path / "packaging/cmake_install.cmake").read_text().replace("${CMAKE_INSTALL_PREFIX}", "/opt/st")
    assert f'DESTINATION "/opt/st/{command}" TYPE EXECUTABLE' in script
    assert f'DESTINATION "{os.path.normpath(Path("/opt/st", command, data))}/steptape/startup"' in script
    assert f'STEPTAPE_DATA_FROM_BIN=\\"{data}\\"' in (tmp_path / "build.ninja").read_text()
