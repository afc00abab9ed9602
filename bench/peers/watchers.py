"""Each tool, set up as its own manual says for hunting a NaN. Several patch torch for good, so a process gets one."""

import contextlib
import io
import json
import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

import steptape
import steptape.torch
from workloads import Workload


@dataclass(frozen=True)
class Blame:
    """Where a tool says, or its output shows, that the first non-finite number is."""

    step: int | None  # None: before the first.
    op: str = ""
    place: str = ""  # A module, a parameter or a function.


class Watcher:
    """By itself it watches nothing."""

    captures = "Nothing"

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.workload = workload
        self.folder = folder

    def step(self) -> None:
        self.workload.step()

    def finish_turn(self) -> None:
        """Waits for work that was put off. This is timed."""

    def bytes_per_step(self, steps: int) -> float:
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file()) / steps

    def hunt(self, steps: int) -> list[Blame | None]:
        """Trains until there is something to blame. It answers once for each way to read its output."""
        return [next(filter(None, map(self.hunt_in, range(steps))), None)]

    def hunt_in(self, step: int) -> Blame | None:
        self.step()
        return None


class Dumper(Watcher):
    """It gives no verdict. Its user would look for the first Inf or NaN, or, knowing of masks, for the first NaN."""

    def hunt(self, steps: int) -> list[Blame | None]:
        dumped = []
        for step in range(steps):
            self.step()
            dumped += [(blame, list(_floats_in(numbers))) for blame, numbers in self.dump_of(step)]
        return [
            next((blame for blame, numbers in dumped if any(map(is_bad, numbers))), None)
            for is_bad in (math.isnan, lambda number: not math.isfinite(number))
        ]

    def dump_of(self, step: int) -> Iterator[tuple[Blame, object]]:
        """The places in the step just taken, in order, each with its numbers."""
        raise NotImplementedError


class SteptapeOps(Watcher):
    captures = "A summary of every op's outputs, forward and backward, and of gradients, parameters and optimizer state"
    options: ClassVar[dict[str, Any]] = {"level": "ops"}

    def __init__(self, workload: Workload, folder: Path) -> None:
        super().__init__(workload, folder)
        self._recording = steptape.torch.record(folder, workload.model, workload.optimizer, strict=True, **self.options)
        if self._recording.level != self.options["level"]:
            raise RuntimeError("that level is not available")

    def step(self) -> None:
        self._recording.log("loss", self.workload.step())

    def finish_turn(self) -> None:
        self._recording.next_step()
        self._recording.flush()

    def hunt(self, steps: int) -> list[Blame | None]:
        with self._recording:
            super().hunt(steps)
        for hit in steptape.open(self.folder).check().hits:
            return [Blame(hit.step if isinstance(hit.step, int) else None, hit.op_type, hit.tensor)]
        return [None]


class SteptapeModules(SteptapeOps):
    captures = "A summary of inputs, module outputs, gradients and parameters"
    options: ClassVar[dict[str, Any]] = {"level": "modules"}


class SteptapeRerunnable(SteptapeOps):
    captures = 'As "ops", and what it takes to recompute any tensor, with a snapshot every 50 steps'
    options: ClassVar[dict[str, Any]] = {"level": "ops", "rerunnable": True}


class DetectAnomaly(Watcher):
    captures = "Nothing. It raises at the first backward function that returns a NaN"

    def step(self) -> None:
        with torch.autograd.set_detect_anomaly(True):
            super().step()

    def hunt_in(self, step: int) -> Blame | None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                self.step()
            except RuntimeError as error:
                (function,) = re.findall(r"Function '(\w+)' returned nan", str(error))
                forward_calls = re.findall(r", in (\w+)", str(caught[-1].message))
                return Blame(step, function, forward_calls[-1])
        return None


class DebugMode(Dumper):
    captures = "The norm of every op's outputs, in memory, for one step"

    def step(self) -> None:
        from torch.utils import _debug_mode

        with _debug_mode.DebugMode() as self._log, _debug_mode.DebugMode.log_tensor_hashes():
            super().step()

    def bytes_per_step(self, steps: int) -> float:
        return len(self._log.debug_string())

    def dump_of(self, step: int) -> Iterator[tuple[Blame, object]]:
        for call in self._log.operators:
            if "empty" not in (op := str(getattr(call, "op", ""))):
                yield Blame(step, op), (call.log or {}).get("hash")


class DebugUnderflowOverflow(Watcher):
    captures = "The extremes of module inputs, outputs and weights, in memory, for 21 calls. It raises at NaN or Inf"

    def __init__(self, workload: Workload, folder: Path) -> None:
        from transformers import debug_utils

        super().__init__(workload, folder)
        debug_utils.DebugUnderflowOverflow(workload.model)  # type: ignore[no-untyped-call]

    def hunt_in(self, step: int) -> Blame | None:
        try:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                self.step()
        except ValueError:
            # The last frame: a module and its class, and then a line for each of its tensors.
            module, lines = re.findall(r"^ {18}(\S*) \w+\n((?:.{17} \S+\n)+)", printed.getvalue(), re.MULTILINE)[-1]
            first_bad = next(line for line in lines.splitlines() if re.search(r"\b(nan|inf) ", line))
            return Blame(step, place=f"{module}.{first_bad.split()[-1]}")
        return None


class _WithLoss(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model = workload.model
        self._workload = workload

    def forward(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self._workload.loss(inputs, targets)


class TorchLens(Watcher):
    captures = "The graph, and the values and gradients of every forward op, in memory, for one step"

    def __init__(self, workload: Workload, folder: Path) -> None:
        import torchlens

        super().__init__(workload, folder)
        self._lens = torchlens
        self._model = _WithLoss(workload)
        self._trace: Any = None

    def step(self) -> None:
        if self._trace is not None:
            self._trace.cleanup()
        options = self._lens.options.CaptureOptions(save_grads=True)
        self._trace = self._lens.trace(self._model, list(self.workload.batch()), capture=options)
        self.workload.optimizer.zero_grad()
        self._trace.log_backward(self._trace[self._trace.output_layers[0]].out)
        self.workload.optimizer.step()

    def bytes_per_step(self, steps: int) -> float:
        return int(self._trace.saved_activation_memory) + int(self._trace.saved_gradient_memory)

    def hunt_in(self, step: int) -> Blame | None:
        from torchlens import debug

        self.step()
        if (forward := debug.bisect_nan(self._trace)).found:
            return Blame(step, forward.label, " ".join(forward.op.modules))
        if birth := debug.bisect_nan_backward(self._trace).birth:
            return Blame(step, birth.grad_fn_class, birth.module or "")
        return None


class MindStudioProbe(Dumper):
    captures = "Max, min, mean and norm of the inputs and outputs of modules and torch calls, forward and backward"

    def __init__(self, workload: Workload, folder: Path) -> None:
        from msprobe.pytorch import PrecisionDebugger

        super().__init__(workload, folder)
        vars(torch.jit).setdefault("script", None)  # It wraps this, which PyTorch has removed. No model here calls it.
        self._debugger = PrecisionDebugger(task="statistics", dump_path=str(folder), level="mix")

    def step(self) -> None:
        self._debugger.start(self.workload.model)
        super().step()
        self._debugger.stop()
        self._debugger.step()

    def dump_of(self, step: int) -> Iterator[tuple[Blame, object]]:
        (dump,) = self.folder.glob(f"step{step}/*/dump.json")
        modules = json.loads(dump.with_name("construct.json").read_text())
        for name, call in json.loads(dump.read_text())["data"].items():
            yield Blame(step, name, f"{name} {modules.get(name)}"), call


class TorchSave(Dumper):
    captures = "The values of module outputs, gradients and parameters"

    def __init__(self, workload: Workload, folder: Path) -> None:
        super().__init__(workload, folder)
        self._tensors: dict[str, torch.Tensor] = {}
        self._names = {module: name for name, module in workload.model.named_modules()}
        for module in self._names:
            module.register_forward_hook(self._keep)

    def step(self) -> None:
        self._tensors.clear()
        super().step()
        parameters = dict(self.workload.model.named_parameters())
        self._tensors |= {f"{name}.grad": p.grad for name, p in reversed(parameters.items()) if p.grad is not None}
        self._tensors |= parameters
        torch.save(self._tensors, self.folder / "step.pt")  # Over the last one, or a benchmark would fill the disk.

    def bytes_per_step(self, steps: int) -> float:
        return super().bytes_per_step(1)

    def dump_of(self, step: int) -> Iterator[tuple[Blame, object]]:
        for name, tensor in torch.load(self.folder / "step.pt").items():
            yield Blame(step, place=name), tensor.tolist()

    def _keep(self, module: nn.Module, _: object, output: object) -> None:
        if isinstance(output, torch.Tensor):
            self._tensors[self._names[module]] = output.detach()


def _floats_in(nested: object) -> Iterator[float]:
    if isinstance(nested, float):
        yield nested
    elif isinstance(nested, dict | list | tuple):
        for item in nested.values() if isinstance(nested, dict) else nested:
            yield from _floats_in(item)


OURS: dict[str, type[Watcher]] = {'Steptape, "modules"': SteptapeModules, 'Steptape, "ops"': SteptapeOps}
PEERS: dict[str, type[Watcher]] = {
    "detect_anomaly": DetectAnomaly,
    "DebugUnderflowOverflow": DebugUnderflowOverflow,
    "DebugMode": DebugMode,
    "torch.save": TorchSave,
    "mindstudio-probe": MindStudioProbe,
    "TorchLens": TorchLens,
}
