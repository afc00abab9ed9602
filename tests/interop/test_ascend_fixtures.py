"""There is no real Ascend dump to test with, so Huawei's mindstudio-probe reads what the tests build in its place."""

import pickle

import numpy as np
import pytest

from support.dumps import DTYPES, FORMATS, classic_overflow, newer_overflow, on_device
from support.frameworks import PROGRAMS, run_in

LAYOUTS = [
    ("NC1HWC0", "NCHW", (2, 19, 2, 3)),
    ("NDC1HWC0", "NCDHW", (2, 17, 3, 2, 2)),
    ("FRACTAL_Z", "NCHW", (18, 19, 2, 3)),
    ("FRACTAL_NZ", "ND", (2, 18, 35)),
]


def numbered(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


@pytest.fixture(scope="module")
def answer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ascend")
    job = {
        "arrays": [(on_device(numbered(shape), layout), layout, host, shape) for layout, host, shape in LAYOUTS],
        "classic": classic_overflow(dha=(3, 10), core=(4, 11)).tobytes(),
        "newer": newer_overflow(5, 12).tobytes(),
    }
    (folder / "job.pickle").write_bytes(pickle.dumps(job))
    run_in("readers", PROGRAMS / "ascend_reader.py", cwd=folder)
    return pickle.loads((folder / "answer.pickle").read_bytes())


def test_layouts(answer):
    for (layout, _, shape), array in zip(LAYOUTS, answer["arrays"], strict=True):
        unpadded = array[:, : shape[1]] if layout == "NC1HWC0" else array  # That converter leaves the padding on.
        np.testing.assert_array_equal(unpadded, numbered(shape), layout)


def test_overflow_records(answer):
    flagged = {unit: (each["stream_id"], each["task_id"]) for unit, each in answer["classic"].items() if each["status"]}
    assert flagged == {"DHA Atomic Add": (3, 10), "AI Core": (4, 11)}
    assert (answer["newer"]["stream_id"], answer["newer"]["task_id"]) == (5, 12)


def test_numbers_of_layouts_and_dtypes(answer):
    numbers, other_names = answer["numbers"], {"float32": "FLOAT", "bfloat16": "BF16"}
    assert {name: numbers[f"FORMAT_{name}"] for name in FORMATS} == FORMATS
    assert {name: numbers[f"DT_{other_names.get(name, name.upper())}"] for name in DTYPES} == DTYPES
