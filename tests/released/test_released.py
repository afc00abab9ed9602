"""A program that was written against a release keeps working."""

import ast

import pytest

import steptape
from released import surface

RELEASES = sorted(surface.HERE.glob("*.tsv"))


def test_this_release_has_its_file():
    assert steptape.__version__ in [file.stem for file in RELEASES]


@pytest.mark.parametrize("file", RELEASES, ids=lambda file: file.stem)
def test_all_that_was_released_is_still_there(file):
    released, today = surface.read(file), surface.today()
    assert sorted(released.keys() - today.keys()) == []
    assert {name: lost for name, facts in released.items() if (lost := surface.broken(facts, today[name]))} == {}


@pytest.mark.parametrize(
    ("signature", "breaks"),
    [
        ("a, b=1, c=2, *, d=3, e=4", False),
        ("a=0, b=1, *, d=3", False),
        ("a, c=2, b=1, *, d=3", True),
        ("a, b=2, *, d=3", True),
        ("a, b=1, *, d=3, e", True),
        ("a, b=1", True),
    ],
)
def test_a_signature_may_only_take_more(signature, breaks):
    old, new = (surface.of_function(ast.parse(f"def f({text}): ...").body[0]) for text in ("a, b=1, *, d=3", signature))
    assert bool(surface.broken(old, new)) == breaks
