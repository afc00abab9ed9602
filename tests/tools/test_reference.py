"""docs/command-line.md against --help."""

import re

import pytest

from support.commands import ROOT, steptape_command

PAGE = (ROOT / "docs/command-line.md").read_text()
SECTIONS = dict(re.findall(r"^#+ (.+)\n((?:(?!#).*\n)*)", PAGE, re.M))
COMMANDS = re.findall(r"^### (.+)", PAGE, re.M)


def rows_of(section):
    """Each flag as the table spells it, like "-o, --output FILE", with its meaning."""
    rows = re.findall(r"^\| (`-.+?) \| (.+) \|$", section, re.M)
    return {flag: meaning for flags, meaning in rows for flag in re.findall(r"`(.+?)`", flags)}


def flags_in_help(text):
    """The same, from a command's help."""
    options = text.partition("\nOptions:\n")[2].partition("\nExamples:")[0]
    flags = re.findall(r"^  (-\S+(?: \S+)?)\s{2,}(.+)", re.sub(r"\n {4,}", "  ", options), re.M)
    assert len(flags) == len(re.findall(r"^  -", options, re.M))
    return {
        flag.replace(",", ", ") + ("..." if "may be repeated" in meaning else ""): meaning
        for flag, meaning in flags
        if flag != "-h,--help"
    }


def test_it_has_every_command():
    listed = steptape_command("--help").stdout.partition("\nCommands:\n")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"^  (\S+)", listed, re.M)) == sorted(COMMANDS)
    assert sorted(re.findall(r"\[`(\w+)`\]\(#\1\)", PAGE)) == sorted(COMMANDS)


@pytest.mark.parametrize("command", COMMANDS)
def test_it_has_what_a_command_takes(command):
    text = steptape_command(command, "--help").stdout
    (synopsis,) = re.findall(rf"^`steptape {command} (.+)`$", SECTIONS[command], re.M)
    shared = {flag.split(", ")[-1].split()[0]: flag for flag in rows_of(SECTIONS["Shared flags"])}
    documented = rows_of(SECTIONS[command]) | {shared[name]: "" for name in re.findall(r"--[a-z-]+", synopsis)}
    flags = flags_in_help(text)
    assert sorted(documented) == sorted(flags)

    (usage,) = re.findall(r"^Usage: .*\[OPTIONS\](.*)", text, re.M)
    assert [word for word in synopsis.split() if word.isupper() and word != "[FLAGS]"] == usage.split()

    for flag, meaning in rows_of(SECTIONS[command]).items():
        notes = flags[flag].rpartition("(")[2].rstrip(")").split("; ")
        assert meaning.startswith("Required.") == ("required" in notes), flag
        for note in notes:
            if note.startswith("one of: "):
                assert all(f"`{word}`" in meaning for word in note.removeprefix("one of: ").split(", ")), flag
