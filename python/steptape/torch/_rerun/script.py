"""Writes one op as a script that needs only PyTorch."""

import math
import os
from pathlib import Path
from typing import Any

import torch

from ..._records import Place
from ...errors import InvalidArgument, TraceExists
from .. import _numerics
from . import ops
from .enums import choices_for
from .execution import Watcher
from .memory import Memory, write
from .recipe import Call, Check, Graph, Recipe, name_of, views_in

_DEFAULTS = _numerics.settings()


def paths_for(output: str) -> tuple[Path, Path]:
    stem = output.removesuffix(".py").removesuffix(".pt")
    paths = Path(stem + ".py"), Path(stem + ".pt")
    for path in paths:
        if os.path.lexists(path):
            raise TraceExists(f"{str(path)!r} exists. Name a new file")
    if paths[0].stem == "torch":
        raise InvalidArgument("a script called torch.py would import itself. Name it otherwise")
    return paths


class OpWriter(Watcher):
    """Takes the inputs and outputs of the op at `place` as its step is executed."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._saved: dict[str, Any] = {}
        self._lines: list[str] = []

    def begin(self, step: Recipe, memory: Memory) -> None:
        self._memory, self._storage_sizes = memory, step.storage_sizes
        name, last_call = name_of(self._place), None
        for instruction in step.instructions:
            if isinstance(instruction, Call):
                last_call = instruction
            elif isinstance(instruction, Check) and name_of(instruction.place) == name:
                if last_call and last_call.op_type == self._place.op_type:
                    self._wanted = last_call.arguments
                    return
                break
            elif isinstance(instruction, Graph) and any(name_of(each.place) == name for each in instruction.tensors):
                raise InvalidArgument(
                    f"{self._place.tensor} is part of a compiled graph. Extract the whole step instead"
                )
        raise InvalidArgument(
            f"{self._place.tensor} is no op that can be executed. A module's ops are named like MODULE/addmm-0, and "
            "steptape ls lists them. Those of the optimizer need optimizer_temporaries"
        )

    def before_call(self, call: Call, op: ops.Op, arguments: list[Any]) -> None:
        if call.arguments is not self._wanted:
            return
        copies = Memory(self._storage_sizes)  # Only the elements that the op is given, in the layout that they have.
        for view in views_in(call.arguments):
            torch.empty(0, dtype=torch.uint8, device=copies.tensor(view).device).set_(
                copies.tensor(view).untyped_storage()
            ).zero_()
        for view in views_in(call.arguments):
            write(copies.tensor(view), self._memory.tensor(view))
        texts, self._names = [], {}
        for parameter, operand, value in zip(
            op.parameters, call.arguments, op.bind(call.arguments, copies.tensor), strict=False
        ):
            text = _literal(value, str(parameter.real_type))
            if text is None:
                self._saved[parameter.name], text = value, f"saved[{parameter.name!r}]"
                items = enumerate(operand) if type(operand) is list else ()
                self._names.update({item: f"{text}[{i}]" for i, item in items} or {operand: text} if operand else {})
            if not parameter.kwarg_only:
                texts.append(text)
            elif value is not None:
                texts.append(f"{parameter.name}={text}")
        others = [
            f"{key}={value}" for key, value in _numerics.settings().items() - _DEFAULTS.items() if key != "threads"
        ]
        note = f"  # The run also had {', '.join(sorted(others))!a}." if others else ""
        self._lines = [f"torch.set_num_threads({torch.get_num_threads()}){note}"]
        if op.draws(call.arguments):
            device = next((self._memory.tensor(view).device.type for view in call.outputs()), "cpu")
            module = "torch" if device == "cpu" else f"torch.{device}"
            self._saved["generator_state"] = (torch if device == "cpu" else getattr(torch, device)).get_rng_state()
            self._lines.append(f"{module}.set_rng_state(saved['generator_state'])")
        self._lines.append(f"{'result = ' if op.result_count else ''}{op.path}({', '.join(texts)})")

    def after_call(self, call: Call, op: ops.Op) -> None:
        if call.arguments is not self._wanted:
            return
        got = {self._names[view]: view for view in call.written}
        for number, views in enumerate(call.results):
            result = "result" if op.result_count == 1 else f"result[{number}]"
            items = {f"{result}[{i}]": view for i, view in enumerate(views)} if type(views) is list else {result: views}
            got.update({text: view for text, view in items.items() if view is not None})  # type: ignore[misc]
        self._saved["expected"] = [self._memory.tensor(view).clone() for view in got.values()]
        self._lines += [
            f"outputs = [{', '.join(got)}]",
            "print(*outputs, sep='\\n')",
            "torch.testing.assert_close(outputs, saved['expected'], rtol=0, atol=0, equal_nan=True)",
        ]

    def write(self, script: Path, inputs: Path) -> list[str]:
        """Returns what the two files disclose."""
        if "expected" not in self._saved:
            raise InvalidArgument(f"{self._place.tensor} could not be executed. steptape rerun says why")
        place = self._place
        lines = [
            f"# {place.tensor!a} in step {place.step}, at {place.source!a}, with PyTorch {torch.__version__}",
            "import torch",
            "",
            "saved = torch.load(__file__.removesuffix('.py') + '.pt', weights_only=True)",
            *self._lines,
        ]
        with inputs.open("xb") as file:
            torch.save(self._saved, file)
        with script.open("x", encoding="ascii") as file:
            file.write("\n".join(lines) + "\n")
        return [
            f"the op's inputs and outputs, which may be weights or come from a batch: {inputs.stat().st_size:,} bytes",
            "its name, its arguments, and its source line's path and number, but no code",
        ]


def _literal(value: Any, type_name: str) -> str | None:
    """None for what has a tensor in it."""
    if isinstance(value, torch.Tensor):
        return None
    if isinstance(value, list):
        items = [_literal(item, "") for item in value]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if isinstance(value, complex):
        return f"complex({_literal(value.real, '')}, {_literal(value.imag, '')})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if name := choices_for(type_name).get(value):
        return f"torch.{name}"
    return ascii(str(value) if isinstance(value, torch.device) else value)
