"""What a type checker sees: the extension's stub, and the package from a user's program."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import steptape
from steptape import _native

PACKAGE = Path(steptape.__file__).parent

# A line that ends in a comment must give the error with that code, and no other line may give one.
PROGRAM = """
import numpy as np
import torch

import steptape
import steptape.testing
import steptape.torch

with steptape.Recorder("run", keep=["*.weight"], keep_steps=range(3), budget="2GiB") as recorder, recorder.step():
    recorder.op("fc", type="MatMul", inputs=["x", ("y", 0)], outputs=[np.ones(2)], phase="backward")
    recorder.op("fc", phase="sideways")  # arg-type
    recorder.log("weights", np.ones(2), kind="plot")  # arg-type
steptape.Recorder("run", kep="*")  # call-arg
steptape.Recorder("run", level="ops")  # call-arg
steptape.Recorder("run", if_exists="overwrite")  # arg-type

model = torch.nn.Linear(2, 1)
options: steptape.torch.TorchOptions = {"level": "ops", "rerunnable": True, "on_trigger": print}
with steptape.torch.record("run", model, torch.optim.SGD(model.parameters()), **options) as recording:
    recording.next_step()
steptape.torch.record("run", model, level="all")  # arg-type
steptape.torch.record("run", model, rerunnable=1)  # arg-type
steptape.testing.golden("golden.tape", model, every="2")  # arg-type

trace = steptape.open("run")
largest: float = trace.tensor("fc.weight", step="initial").summary.max
sources: list[str] = [hit.source for hit in trace.check(watch="nan").hits]
trace.tensor("fc.weight", step="last")  # arg-type
trace.why().origin.tensor  # union-attr
"""


def declared(body, prefix=""):
    """Each name in a stub, with its parameters if it is a function."""
    for node in body:
        if isinstance(node, ast.AnnAssign):
            yield prefix + node.target.id, None
        elif isinstance(node, ast.ClassDef):
            yield node.name, None
            yield from declared(node.body, f"{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            is_property = "property" in map(ast.unparse, node.decorator_list)
            parameters = parameters_of(node.args)
            if node.name != "__init__" or parameters:
                yield prefix + node.name, None if is_property else parameters


def bound(owner, prefix=""):
    """The same for the extension. nanobind shows `inspect` no signatures, but has them in its docstrings."""
    for name, value in vars(owner).items():
        if name.startswith("_") and name != "__init__":
            continue
        if type(value).__name__ in ("nb_func", "nb_method"):
            parameters = parameters_of(untyped(value.__doc__))
            if name != "__init__" or parameters:
                yield prefix + name, parameters
        elif name != "__init__":
            yield prefix + name, None
            if isinstance(value, type):
                yield from bound(value, f"{name}.")


def untyped(signature):
    """The types are dropped, because those of C++ do not parse."""
    text = signature.partition("(")[2].partition(") ->")[0]
    while (flatter := re.sub(r"\[[^][]*\]|<[^<>]*>", "", text)) != text:
        text = flatter
    return ast.parse(f"lambda {re.sub(r':[^,=]*', '', text)}: None").body[0].value.args


def parameters_of(arguments):
    """A positional-only parameter has no name that matters."""
    names = ["/" for each in arguments.posonlyargs if each.arg != "self"]
    names += [each.arg for each in arguments.args if each.arg != "self"]
    required = len(names) - len(arguments.defaults)
    defaults = zip(names[required:], map(ast.unparse, arguments.defaults), strict=True)
    return [*names[:required], *defaults]


def test_the_stub_has_the_extension_s_names_parameters_and_defaults():
    assert dict(declared(ast.parse((PACKAGE / "_native.pyi").read_text()).body)) == dict(bound(_native))


@pytest.mark.slow
def test_a_program_passes_strict_mypy_but_for_its_mistakes(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    # Following PyTorch's own types would take a minute.
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = silent\n[mypy-torch.*]\nfollow_imports = skip\n")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "program.py"],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(PACKAGE.parent)},
        capture_output=True,
        text=True,
    )
    found = re.findall(r"^(.*?):(\d+): error: .*\[([a-z-]+)\]$", done.stdout, re.MULTILINE)
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = [("program.py", str(number), line.partition("  # ")[2]) for number, line in lines if "  # " in line]
    assert found == expected, done.stdout + done.stderr
