"""The package's public names, read from its sources, so that none of the frameworks is needed."""

import ast
from pathlib import Path

import steptape

PACKAGE = Path(steptape.__file__).parent


def public_modules():
    for file in sorted(PACKAGE.rglob("*.py")):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        parts = parts[:-1] if parts[-1] == "__init__" else parts
        if not any(part.startswith("_") for part in parts):
            yield ".".join(parts), file


MODULES = dict(public_modules())


def exports(file):
    for node in ast.parse(file.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":
            return ast.literal_eval(node.value)
    raise AssertionError(f"{file} has a public name, and no __all__")


def definition(file, name):
    """The file and the class or function, through the package's imports. None if it comes from outside."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name and node.col_offset == 0:
            return file, node
        if isinstance(node, ast.ImportFrom) and node.level and name in [alias.name for alias in node.names]:
            return definition(file.parents[node.level - 1] / f"{node.module.replace('.', '/')}.py", name)
    return None
