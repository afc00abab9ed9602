"""What programs may rely on: for each public name, facts to which a later release may only add.

Run it to write the file of this release.
"""

import ast
import re
from pathlib import Path

import steptape
from support.commands import ROOT, steptape_command
from support.package import MODULES, definition, exports

HERE = Path(__file__).parent


def of_commands():
    listed = steptape_command("--help").stdout.partition("\nCommands:\n")[2].partition("\n\n")[0]
    for command in re.findall(r"^  (\S+)", listed, re.M):
        options = steptape_command(command, "--help").stdout.partition("\nOptions:\n")[2].partition("\nExamples:")[0]
        yield f"steptape {command}", ",".join(re.findall(r"^  (-\S+)", options, re.M)).split(",")


def of_function(node):
    """Like "path!" for what is required, "0:path" for a position, and "rank=None" for a default."""
    positional = [each for each in node.args.args if each.arg not in ("self", "cls")]
    defaults = [None] * (len(positional) - len(node.args.defaults)) + node.args.defaults + node.args.kw_defaults
    parameters = list(zip(positional + node.args.kwonlyargs, defaults, strict=True))
    return [
        *(f"{each.arg}!" for each, default in parameters if default is None),
        *(f"{place}:{each.arg}" for place, each in enumerate(positional)),
        *(f"{each.arg}={ast.unparse(default)}" for each, default in parameters if default is not None),
    ]


def of_definition(name, file, node):
    if isinstance(node, ast.FunctionDef):
        yield name, of_function(node)
        return
    facts = {}
    for base in node.bases:
        if found := definition(file, ast.unparse(base)):
            facts |= of_definition(name, *found)
    fields = [each.target.id for each in node.body if isinstance(each, ast.AnnAssign)]
    facts[name] = [*facts.get(name, []), *(field for field in fields if not field.startswith("_"))]
    for member in node.body:
        if isinstance(member, ast.FunctionDef) and not member.name.startswith("_"):
            facts[f"{name}.{member.name}"] = of_function(member)
        elif isinstance(member, ast.FunctionDef) and member.name == "__init__" and is_for_users(name):
            facts[f"{name}.__init__"] = of_function(member)
    yield from facts.items()


def is_for_users(name):
    return f"`{name.rpartition('.')[2]}(" in (ROOT / "docs/python-api.md").read_text()


def of_python():
    for module, file in MODULES.items():
        for name in exports(file):
            yield from of_definition(f"{module}.{name}", *definition(file, name))


def of_c():
    header = re.sub(r"/\*.*?\*/", "", (ROOT / "recorder/include/steptape/recorder_c.h").read_text(), flags=re.S)
    for name, value in re.findall(r"^#define (STEPTAPE_\w+) (\(?[-\dI].*)", header, re.M):
        yield name, [value.strip()]
    code = " ".join(re.sub(r"^#.*", "", header, flags=re.M).split())
    for result, name, parameters in re.findall(r"STEPTAPE_API (.*?) ?(\w+)\((.*?)\);", code):
        yield name, [f"{result} ({parameters})"]
    for kind, body, name in re.findall(r"(struct|enum) \w* ?\{([^{}]*)\} ?(\w*);", code):
        members = [member.strip() for member in body.split(";" if kind == "struct" else ",") if member.strip()]
        yield name or members[0].split()[0], [f"{place}:{member}" for place, member in enumerate(members)]


def today():
    return dict([*of_commands(), *of_python(), *of_c()])


def broken(released, now):
    """Facts that are gone, and parameters that have become required. A required one may become optional."""
    optional = {fact.partition("=")[0] + "!" for fact in now if "=" in fact}
    return (set(released) - set(now) - optional) | {fact for fact in now if fact[-1] == "!" and fact not in released}


def read(file):
    return {name: facts for name, *facts in (line.split("\t") for line in file.read_text().splitlines())}


if __name__ == "__main__":
    lines = ["\t".join([name, *facts]) + "\n" for name, facts in today().items()]
    (HERE / f"{steptape.__version__}.tsv").write_text("".join(lines))
