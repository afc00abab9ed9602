"""Holds docs/python-api.md to the package."""

import ast
import builtins
import re

import pytest

import steptape
from support.commands import ROOT
from support.package import MODULES, definition, exports

PAGE = (ROOT / "docs/python-api.md").read_text()


def public(names):
    return {name for name in names if not name.startswith("_") and name != "self"}


def names_in(file, node):
    """A function's parameters. For a class, its fields and methods with theirs, inherited ones too."""
    if isinstance(node, ast.FunctionDef):
        return public(each.arg for each in (*node.args.args, *node.args.kwonlyargs)) - {"cls"}
    names = set()
    for member in node.body:
        if isinstance(member, ast.AnnAssign):
            names |= public([member.target.id])
        elif isinstance(member, ast.FunctionDef) and member.name == "__init__":
            stored = [each for each in ast.walk(member) if isinstance(getattr(each, "ctx", None), ast.Store)]
            names |= public(each.attr for each in stored if re.fullmatch(r"self\.\w+", ast.unparse(each)))
            # The page shows a constructor only if it is for users.
            names |= names_in(file, member) if f"`{node.name}(" in PAGE else set()
        # A trainer calls the hooks of a callback.
        elif isinstance(member, ast.FunctionDef) and not member.name.startswith(("_", "on_")):
            names |= {member.name, *names_in(file, member)}
    for base in node.bases:
        if found := definition(file, ast.unparse(base)):
            names |= {found[1].name} if is_listed(found[1].name) else names_in(*found)
    return names


def is_listed(name):
    return any(name in exports(file) for file in MODULES.values())


def section(module):
    """Modules that only repeat names of `steptape` go by its section."""
    module = "steptape" if module == "steptape.errors" else module
    (text,) = [text for text in PAGE.split("\n## ") if f"`{module}`" in text.partition("\n")[0]]
    return text


def words_of(text):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))


def entry(module, name):
    """What stands under its heading, or else the rows that begin with it."""
    for text in section(module).split("\n### ")[1:]:
        if name in words_of(text.partition("\n")[0]):
            return text
    rows = [line for line in section(module).splitlines() if line.startswith("|")]
    return "\n".join(row for row in rows if re.search(rf"`{name}[`(]", row.split("|")[1]))


@pytest.mark.parametrize("module", MODULES)
def test_the_page_has_every_public_name_member_and_parameter(module):
    missing = {}
    for name in exports(MODULES[module]):
        wanted, text = {name, *names_in(*definition(MODULES[module], name))}, entry(module, name)
        if "(#every-recorder)" in text:
            text += PAGE.partition("\n### Every recorder")[2].partition("\n#")[0]
        missing[name] = wanted - words_of(text)
    assert {name: sorted(lacking) for name, lacking in missing.items() if lacking} == {}


def test_the_page_names_no_class_that_is_not_public():
    classes = {word for word in words_of(PAGE) if re.fullmatch(r"[A-Z][a-z]\w*", word)} - set(dir(builtins))
    assert [name for name in sorted(classes) if not is_listed(name)] == []


def test_the_module_of_errors_only_repeats_the_package():
    assert set(steptape.errors.__all__) <= set(steptape.__all__)


def test_every_exception_is_exported():
    classes = [name for name, value in vars(steptape.errors).items() if isinstance(value, type)]
    assert sorted(classes) == steptape.errors.__all__
