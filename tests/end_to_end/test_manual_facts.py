"""Holds the manual's links, limits and names to the code."""

import re

import pytest

from support.commands import ROOT
from support.manual import PAGES

# Each constant, and its row in docs/limits.md.
LIMITS = {
    "kMaxFrameBytes": "A frame's payload",
    "kMaxTensorsPerStep": "Tensors, and nodes, in a step",
    "kMaxEventsPerStep": "Events in a step",
    "kMaxNameBytes": "Bytes in a name",
    "kMaxArgumentBytes": "Bytes in an op's arguments",
    "kMaxPlacements": "Placements in an attempt",
    "kMaxStep": "Step number",
    "kValueBlockBytes": "A value block",
    "kMaxDifferences": "Differences in a row",
    "kMaxLedgerBytes": "The ledger's size",
    "kMaxLedgerEntries": "Attempts, pins and runs of files in the ledger",
    "kMaxDimensions": "Dimensions",
    "kMaxElements": "Elements",
}


def text_of(path):
    return (ROOT / path).read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings], target


def test_the_limits_of_a_trace_are_those_of_the_code():
    def stated(row):
        number, unit = re.search(rf"^\| {row} \| ([\d,^]+)( MiB)? \|", text_of("docs/limits.md"), re.MULTILINE).groups()
        base, _, power = number.replace(",", "").partition("^")
        return int(base) ** int(power or 1) << (20 if unit else 0)

    def constants(header):
        found = re.findall(r"constexpr \w+ (k\w+) = (?:\w+\{)?(\d+)}?(?: << (\d+))?;", text_of(header))
        return {name: int(number) << int(shift or 0) for name, number, shift in found}

    in_code = constants("schema/limits.h")
    assert len(in_code) == text_of("schema/limits.h").count("constexpr")
    in_code |= constants("core/strided.h") | constants("core/include/steptape/tensor_view.h")
    assert {name: stated(row) for name, row in LIMITS.items()} == in_code


def test_each_guarantee_names_tests_that_exist():
    for section in text_of("docs/guarantees.md").split("\n## ")[1:]:
        tests = re.findall(r"\[`(\w+)`\]\(\.\./(tests/[^)]+)\)", section)
        assert tests, section.splitlines()[0]
        for name, file in tests:
            assert re.search(rf"^(def {name}\(|TEST\w*\(\w+, {name}\))", text_of(file), re.MULTILINE), name


def test_the_architecture_has_one_diagram_and_names_files_that_exist():
    page = text_of("docs/architecture.md")
    assert re.findall(r"^```(\w+)", page, re.MULTILINE) == ["text"]
    paths = re.findall(r"`((?:core|schema|recorder|replayer|tools|python|tests|examples)/[\w./-]*)`", page)
    assert "core/watch/condition.h" in paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_table_of_conditions_is_that_of_the_code():
    table = re.search(r"kConditions = \{\{(.*?)}};", text_of("core/watch/condition.cc"), re.DOTALL)[1]
    conditions = re.findall(r'\{"(\w+)",\s*"([^"]*)"}', table)
    in_code = {(number, name, *parameters.split()) for number, (name, parameters) in enumerate(conditions)}
    rows = re.findall(r"^\| ([\d, ]+) \| (`.*?`) \|(.*?)\|", text_of("docs/watchpoints.md"), re.MULTILINE)
    assert in_code == {
        (int(number), name, *re.findall(r"`(\w+)`", parameters))
        for numbers, names, parameters in rows
        for number, name in zip(numbers.split(","), re.findall(r"`(\w+)`", names), strict=True)
    }
    assert len(in_code) >= 22
