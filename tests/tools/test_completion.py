"""Tab in real shells, each on a terminal of its own."""

import contextlib
import os
import pty
import select
import subprocess

import numpy as np
import pytest

import steptape
from support.commands import BIN, steptape_command, wait_for
from support.provided import program

# Each would make the file "ran" if a shell took it for code.
AWKWARD_NAMES = [
    "a$(touch ran)",
    "h`touch ran`",
    "c'; touch ran; '",
    'd"; touch ran; "',
    "e(touch ran)",
    "f* {1,2} \\ ~ !! #é",
    "g:h=i",
]
SHELLS = {
    "bash": (["--noprofile", "--rcfile", "bashrc"], "bashrc", "source <(steptape completion bash); PS1='ready> '"),
    "zsh": (
        ["-d"],
        ".zshrc",
        "bindkey -e; autoload -U compinit; compinit -u -D; source <(steptape completion zsh); PS1='ready> '",
    ),
    "fish": (
        ["-C", "source fishrc"],
        "fishrc",
        "steptape completion fish | source; set fish_autosuggestion_enabled 0\n"
        "function fish_prompt; echo 'ready> '; end",
    ),
}


class Shell:
    def __init__(self, name, home):
        flags, startup_file, startup = SHELLS[name]
        (home / startup_file).write_text(startup + "\n")
        (home / ".local/share/fish/generated_completions").mkdir(parents=True)  # Or fish reads all manual pages.
        (home / "note").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\" > noting && mv noting noted\n")
        (home / "note").chmod(0o755)
        self.home = home
        self.terminal, other_end = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", "--wait", program(name, "shells"), *flags, "-i"],
            cwd=home,
            env={"PATH": f"{BIN}:{os.defpath}", "HOME": str(home), "TERM": "xterm", "LANG": "C.UTF-8"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), other_end),
        )
        os.close(other_end)
        self.screen = b""

    def wait_until(self, done):
        def look():
            while select.select([self.terminal], [], [], 0)[0]:
                self.screen += os.read(self.terminal, 4096)
            return done()

        try:
            wait_for(look, "the shell", seconds=60)
        except AssertionError:
            pytest.fail(f"the shell is stuck, and shows {self.screen!r}")

    def wait_for_prompt(self):
        # The quotes keep the echo of this line from passing for its output.
        os.write(self.terminal, b"echo 'do'ne\r")
        self.wait_until(lambda: b"ready>" in self.screen.partition(b"done")[2])

    def words_after(self, keys):
        """What a command would get, if these keys followed "steptape " and then Enter."""
        noted = self.home / "noted"
        self.screen = b""
        os.write(self.terminal, f"steptape {keys}\x01./note \r".encode())  # Ctrl-A goes to the line's start.
        self.wait_until(noted.exists)
        words = noted.read_text().split("\0")[1:-1]
        noted.unlink()
        self.wait_for_prompt()
        return words

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.terminal)


@pytest.fixture(scope="module", params=SHELLS)
def shell(request, tmp_path_factory):
    home = tmp_path_factory.mktemp(request.param)
    for rank, names in enumerate([["blocks.0/gelu-0", "x\nline", *AWKWARD_NAMES], ["stage"]]):
        with steptape.Recorder(home / "my run", rank=rank, run_id="job") as rec, rec.step():
            for name in names:
                rec.op(name, outputs=np.ones(1))
    (home / "rules.txt").touch()
    with contextlib.closing(Shell(request.param, home)) as opened:
        opened.wait_for_prompt()
        yield opened


@pytest.mark.parametrize(
    ("keys", "last_word"),
    [
        ("rer\t", "rerun"),
        ("--v\t", "--version"),
        ("check run --max\t", "--max-hits"),
        ("record --on-trigger s\t", "stop"),
        ("export run --format perf\t", "perfetto"),
        ("export run --format=safe\t", "--format=safetensors"),
        ("completion z\t", "zsh"),
        ("check run --watch tensor_all\t", "tensor_all_zero"),
        ("replay run --fault lost\t", "lost_heartbeats"),
        ("hel\t", "help"),
        ("help rer\t", "rerun"),
        ("check run --rules rul\t", "rules.txt"),
        ("check run --rules=rul\t", "--rules=rules.txt"),
        ("synth rul\t", "rules.txt"),
        ("show 'my run' bl\t", "blocks.0/gelu-0"),
        ("show --step 0 ~/my\\ run 'bl\t", "blocks.0/gelu-0"),
        ("extract 'my run' --op=bl\t", "--op=blocks.0/gelu-0"),
        ("show 'my run' g:h\t", "g:h=i"),
        ("show 'my run' --rank 1 st\t", "stage"),
        ("show 'my run' x\t", "x"),
        ("show absent bl\t", "bl"),
        ("debug run --js\t", "--js"),
        ("record -- python --stri\t", "--stri"),
    ],
)
def test_tab(shell, keys, last_word):
    assert shell.words_after(keys)[-1] == last_word


def test_tab_on_an_empty_word(shell):
    assert shell.words_after("rerun run --dtype \t")[-1] == "float64"


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_a_name_stays_text(shell, name):
    assert shell.words_after(f"show 'my run' {name[0]}\t") == ["show", "my run", name]
    assert not (shell.home / "ran").exists()


def test_the_line_is_not_evaluated(shell):
    assert shell.words_after('show "$(touch ran)" bl\t\x15steptape ls')[-1] == "ls"  # Ctrl-U discards it.
    assert not (shell.home / "ran").exists()


@pytest.mark.parametrize(("quote", "unfit"), [("'", "c"), ('"', "adfh")])
def test_inside_quotes_bash_gets_only_names_that_they_can_hold(tmp_path, quote, unfit):
    with steptape.Recorder(tmp_path / "run") as rec, rec.step():
        for name in AWKWARD_NAMES:
            rec.op(name, outputs=np.ones(1))
    answer = steptape_command("__complete", "bash", f"steptape show run {quote}", "", cwd=tmp_path).stdout
    assert answer.splitlines() == ["words", *(name for name in sorted(AWKWARD_NAMES) if name[0] not in unfit)]
