"""Holds docs/c-api.md to the public headers."""

import re

import pytest

from support.commands import ROOT

HEADERS = sorted(ROOT.glob("*/include/steptape/*.h"))
ON_THE_PAGE = set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", (ROOT / "docs/c-api.md").read_text()))))


def public_code(header):
    code = re.sub(r"//.*|/\*(?s:.*?)\*/", "", header.read_text())
    return re.sub(r"(?ms)^( *) private:.*?^\1};", "", code)


def names_in(header):
    code = public_code(header)
    if header.name == "recorder_c.h":
        return set(re.findall(r"\bsteptape_\w+|\bSTEPTAPE_\w+_INIT", code))
    functions = re.findall(r"(?m)^ *(?!return )(?:[\w:<>*&\[\]]+ )+(\w+)\(", code)
    return {
        *functions,
        *re.findall(r"\b(?:class|struct|enum|using) (?:class |STEPTAPE_API )?(\w+) *[{=:] ?(?!:)", code),
    }


def test_the_headers_are_understood():
    found = set().union(*map(names_in, HEADERS))
    assert {"steptape_open", "BeginStep", "End", "ReplayEvents", "ViewOf", "l2", "DType", "Recorder", "Tags"} <= found
    assert not {"RecordTensor", "Finish", "Recording"} & found


@pytest.mark.parametrize("header", HEADERS, ids=lambda header: header.name)
def test_every_public_function_and_type_is_on_the_page(header):
    assert names_in(header) - ON_THE_PAGE == set()


def test_the_page_names_nothing_of_the_c_api_that_is_gone():
    declared = set(re.findall(r"\w+", public_code(ROOT / "recorder/include/steptape/recorder_c.h")))
    assert {name for name in ON_THE_PAGE if name.lower().startswith("steptape_")} - declared == set()
