"""Training steps in bfloat16, with a float32 loss and fused AdamW: equal bits, and what each tool costs."""

import contextlib
import functools
import statistics

import torch
from torch.utils import _debug_mode

import steptape
from gpu.models import Gpt2, Llama
from printing import row

ROUNDS = 3


class Training:
    def __init__(self, machine, make, batch):
        torch.manual_seed(0)
        with machine.device:
            self.model = make().bfloat16()
            self.text = torch.randint(self.model.tokens.num_embeddings, (batch[0], batch[1] + 1))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)

    def run(self, steps, around=contextlib.nullcontext):
        for _ in range(steps):
            with around():
                self.optimizer.zero_grad()
                logits = self.model(self.text[:, :-1]).float().flatten(0, 1)
                torch.nn.functional.cross_entropy(logits, self.text[:, 1:].flatten()).backward()
                self.optimizer.step()


def gpt2(machine):
    tiny = functools.partial(Gpt2, layers=1, width=32, heads=2, vocabulary=64, length=8), (2, 8)
    measure(machine, "GPT-2 small", *(tiny if machine.fake else (Gpt2, (16 // share_of_an_h100(), 1024))))


def llama(machine):
    tiny = functools.partial(Llama, layers=1, width=256, vocabulary=64), (1, 8)
    measure(machine, "Llama", *(tiny if machine.fake else (Llama, (4 // share_of_an_h100(), 2048))), target=1.30)


def share_of_an_h100():
    return 1 if torch.cuda.get_device_properties().total_memory > 60e9 else 4


def measure(machine, name, make, batch, target=None):
    check_bits(machine, make, batch)
    training, steps = Training(machine, make, batch), 1 if machine.fake else 5
    training.run(2)

    @contextlib.contextmanager
    def debug_mode():
        with _debug_mode.DebugMode(), _debug_mode.DebugMode.log_tensor_hashes():
            yield

    def recorded(level):
        with machine.record(training.model, training.optimizer, level=level) as recording:
            training.run(2)
            return machine.seconds_for(lambda: (training.run(steps), recording.next_step(), recording.flush())) / steps

    def under(around, steps):
        return machine.seconds_for(lambda: training.run(steps, around)) / steps

    tools = {
        'level "modules"': lambda: recorded("modules"),
        'level "ops"': lambda: recorded("ops"),
        "detect_anomaly": lambda: under(lambda: torch.autograd.set_detect_anomaly(True), 2),
        "DebugMode": lambda: under(debug_mode, 1),
    }
    parameters = sum(parameter.numel() for parameter in training.model.parameters())
    print(f"{parameters:,} parameters, on batches of {batch[0]} x {batch[1]}")
    for tool, seconds in tools.items():
        pairs = [(under(contextlib.nullcontext, steps), seconds()) for _ in range(ROUNDS)]
        ratios = [watched / plain for plain, watched in pairs]
        detail = f"from {min(ratios):.3f} to {max(ratios):.3f}; plain {pairs[0][0] * 1e3:.1f} ms"
        row(
            f"{name}: {tool}",
            statistics.median(ratios),
            "x",
            detail,
            at_most=target if "ops" in tool and not machine.fake else None,
        )


def check_bits(machine, make, batch):
    torch.use_deterministic_algorithms(True)
    plain = Training(machine, make, batch)
    plain.run(2)
    weights = [parameter.detach() for parameter in plain.model.parameters()]
    del plain
    for level in (None, "modules", "ops"):
        training = Training(machine, make, batch)
        with (
            machine.record(training.model, training.optimizer, level=level)
            if level
            else contextlib.nullcontext() as recording
        ):
            training.run(2)
        assert all(map(torch.equal, weights, training.model.parameters())), (
            f"level {level!r} changes the run" if level else "two plain runs differ"
        )
        if recording:
            trace = steptape.open(recording.path)
            assert not trace.check().hits, trace.check()
            assert machine.fake or trace.step(1).device_bytes > 0, "the step has no reading of device memory"
            assert all(trace.tensor(name, 1).change for name, _ in training.model.named_parameters())
    torch.use_deterministic_algorithms(False)
    print("Both levels leave every bit of the weights as it is")
