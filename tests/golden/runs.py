"""The runs whose traces are kept here, one folder for each format version. Those folders never change after a release.

`python tests/golden/runs.py VERSION` records them anew.
"""

import contextlib
import os
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import steptape

HERE = Path(__file__).parent
DTYPES = [
    *(
        "bool",
        "int8",
        "int16",
        "int32",
        "int64",
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "float16",
        "float32",
        "float64",
    ),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, "complex64", "complex128"),
]
BAD_STEP, RING_STEPS = 3, 200


def noise(count):
    return (np.arange(count, dtype=np.int64) ** 2 * 7919 % 10007 / 10007 - 0.5).astype(np.float32)


def weight(step):
    return noise(300).reshape(15, 20) + np.float32(step / 2**22)


def activation(step):
    values = noise(200) * np.float32(step + 1)
    values[7] = np.nan if step == BAD_STEP else 0
    return values


def sample(dtype):
    return (np.arange(6) % 3).astype(dtype).reshape(2, 3)


def record_step(rec, tags=None):
    with rec.step(tags=tags) as step:
        rec.op("fc/mm-0", type="mm", inputs=["w"], outputs=activation(step.number), stream=1, task=2, source="t.py:1")
        rec.gradient("w", -weight(step.number)[0])
        rec.parameter("w", weight(step.number))
    rec.log("loss", step.number / 2)


def record_mixed(path):
    """An attempt that is killed in step 6, and one that repeats step 5 and finishes."""
    if os.fork() == 0:
        rec = steptape.Recorder(path, keep=["w", "dtype.*"], keep_steps="0-1|5", trigger="nan", run_id="golden")
        rec.parameter("w", weight(-1))
        for dtype in DTYPES:
            rec.state(f"dtype.{np.dtype(dtype).name}", sample(dtype))
        for _ in range(6):
            record_step(rec)
        rec.overflow(stream=1, task=2, step=4)
        rec.flush()
        rec.step()
        rec.begin_op("fc/mm-0", type="mm", source="t.py:1")
        os.kill(os.getpid(), signal.SIGKILL)
    os.wait()
    with steptape.Recorder(path, start_step=5, keep="w", run_id="golden") as rec:
        for _ in range(2):
            record_step(rec, {"request": "é"})


def record_endings(path):
    """An attempt that is killed inside the step with the NaN, and one that resumes it and raises an exception."""
    if os.fork() == 0:
        rec = steptape.Recorder(path, run_id="golden")
        for _ in range(BAD_STEP):
            record_step(rec)
        with rec.step():
            rec.op("fc/mm-0", type="mm", inputs=["w"], outputs=activation(BAD_STEP), source="t.py:1")
            rec.log("loss", np.nan)
            time.sleep(1)
            os.kill(os.getpid(), signal.SIGKILL)
    os.wait()
    with contextlib.suppress(KeyError), steptape.Recorder(path, start_step=1, run_id="golden") as rec:
        record_step(rec)
        exec(compile("{}['labels']", "t.py", "exec"))


def record_ring(path):
    with steptape.Recorder(path, budget="256KiB", segment=1, max_stall=float("inf"), start_step=BAD_STEP + 1) as rec:
        for _ in range(RING_STEPS):
            with rec.step() as step:
                rec.log("loss", step.number / 2)


def record_ranks(path):
    rows = steptape.Placement("S(0)", devices="0:0-1")
    for rank in range(2):
        with steptape.Recorder(path, rank=rank, world_size=2, run_id="golden", keep="*") as rec, rec.step():
            operand = steptape.Part(np.float32([rank + 1]), "sbp=P ranks=0-1")
            rec.op("sum", outputs=operand, collective=steptape.Collective("world", [0, 1], 7), source="t.py:1")
            rec.parameter("w", steptape.Part(np.array_split(weight(0), 2)[rank], rows, weight(0).shape))


# Its numbers are small and whole, so every processor gives the same bits. The name keeps paths out of the trace.
EXACT_TRAINING = compile(
    """
for step in range(3):
    loss = (model(torch.arange(6.0).view(2, 3) + step) * torch.randint(4, (2, 4))).t()[1:].sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
""",
    "t.py",
    "exec",
)


def train_exactly(recording):
    """`recording` gets the model and the optimizer, and gives a context. Returns the last weight."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(3, 4, bias=False)
    model.weight.data = torch.arange(12.0).view(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    with recording(model, optimizer):
        exec(EXACT_TRAINING, {"torch": torch, "model": model, "optimizer": optimizer})
    return model.weight.detach().numpy()


def record_rerunnable(path):
    import steptape.torch

    with tempfile.TemporaryDirectory() as scratch:
        train_exactly(lambda *trained: steptape.torch.record(scratch, *trained, rerunnable=True))
        steptape.open(scratch).extract("1-2", path)


if __name__ == "__main__":
    folder = HERE / sys.argv[1]
    folder.mkdir()
    record_mixed(folder / "mixed")
    record_endings(folder / "endings")
    record_ring(folder / "ring")
    record_ranks(folder / "ranks")
    record_rerunnable(folder / "rerunnable.tape")
    shutil.copy(HERE / "../../schema/trace.fbs", folder)
    for lock in folder.glob("*/*.lock"):
        lock.unlink()
