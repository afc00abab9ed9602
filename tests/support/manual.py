"""Runs the commands and the code that a page of the manual shows, and knows which have not been run."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from support.commands import BIN, ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
ONLY_SHOWN = {"text", "json"}


class Example(NamedTuple):
    language: str
    text: str


def examples_in(page):
    """Each block of code, but each command of a shell's block."""
    for language, text in re.findall(r"^ *```(\w*)\n(.*?)^ *```$", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "sh":
            lines = map(str.strip, text.replace("\\\n", "").splitlines())
            yield from (Example("sh", line) for line in lines if line and not line.startswith("#"))
        else:
            yield Example(language, text)


def _shell_variables():
    folders = [str(BIN), str(Path(sys.executable).parent), os.environ["PATH"]]
    return os.environ | {"PATH": os.pathsep.join(folders)}


class Page:
    """Each method uses up the first example that contains `part`, and works in the current directory."""

    def __init__(self, path):
        self.path = path
        self.left = list(examples_in(path))

    def take(self, language, part=""):
        found = [example for example in self.left if example.language == language and part in example.text]
        assert found, f"{self.path.name} has no further {language} example with {part!r}"
        self.left.remove(found[0])
        return found[0].text

    def arguments(self, part):
        """What follows `steptape VERB`, for a command that a fixture must start."""
        return shlex.split(self.take("sh", part), comments=True)[2:]

    def start(self, part):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        command = ["bash", "-c", self.take("sh", part)]
        return subprocess.Popen(command, env=_shell_variables(), text=True, **pipes)

    def run(self, part, status=0, typed=""):
        """Returns what the command printed."""
        with self.start(part) as process:
            try:
                output, errors = process.communicate(typed, timeout=300)
            finally:
                process.kill()
        assert process.returncode == status, f"{process.args[-1]}\n{output}{errors}"
        return output

    def python(self, part="", **names):
        """Gives the code these names, and returns all that it has afterwards."""
        exec(compile(self.take("python", part), str(self.path), "exec"), names)
        return names

    def program(self, language):
        """Compiles a whole program against the recorder, and runs it."""
        compiler, standard = {"c": ("cc", "c99"), "cpp": ("c++", "c++20")}[language]
        source = Path(f"example.{language}")
        source.write_text(self.take(language))
        headers = [f"-I{ROOT / layer}/include" for layer in ("core", "recorder")]
        archives = [BIN.parent / layer / f"libsteptape_{layer}.a" for layer in ("recorder", "judge", "schema", "core")]
        libraries = ["-lfmt", "-lhwy", "-llz4", "-lxxhash", "-pthread"]
        subprocess.run([compiler, f"-std={standard}", "-Wall", "-Werror", *headers, "-c", source], check=True)
        subprocess.run(["c++", "example.o", *archives, *libraries, "-o", "example"], check=True)
        subprocess.run(["./example"], check=True, timeout=60)
