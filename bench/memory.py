"""How much memory a recorder takes while its queue is full. Run it in a process of its own: it prints JSON."""

import json
import math
import re
import tempfile
from pathlib import Path

import numpy as np

import steptape

QUEUE_MIB, PARAMETER_MIB, WORKING_MIB = 64, 64, 16


def mebibytes(field: str) -> float:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return int(found[1]) / 1024 if found else math.nan


def main() -> None:
    random = np.random.default_rng(0)
    weights, activations = (random.standard_normal((16, PARAMETER_MIB << 14), np.float32) for _ in range(2))
    before = mebibytes("VmRSS")
    with (
        tempfile.TemporaryDirectory() as directory,
        steptape.Recorder(directory, keep="*", queue=QUEUE_MIB << 20, budget="2GiB", max_stall=math.inf) as rec,
    ):
        for _ in range(40):  # The copying outruns the writer.
            weights *= np.float32(1.0001)
            activations *= np.float32(1.01)
            with rec.step():
                rec.op("activations", outputs=activations)
                for index, weight in enumerate(weights):
                    rec.parameter(f"w{index}", weight)
    # The parameters are copied twice: for their change, and as the base of their differences.
    print(json.dumps({"taken": mebibytes("VmHWM") - before, "allowed": QUEUE_MIB + 2 * PARAMETER_MIB + WORKING_MIB}))


if __name__ == "__main__":
    main()
