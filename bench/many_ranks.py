"""The commands on synthetic traces of more and more ranks, whose files are in the page cache."""

from pathlib import Path

import numpy as np

import steptape
from costs import Cost, typical_cost_of
from steptape import Collective, Part, Placement

STEPS, LAYERS = 64, 32
COMMANDS = {
    "info": ["info"],
    "verify": ["verify"],
    "check": ["check"],
    "check of whole tensors": ["check", "--watch", "sd_gt(param=100)"],
    "diff --ranks": ["diff", "--ranks"],
    "why": ["why", "--rank", "0"],
}


def record(path: Path, world: int) -> None:
    """In the last step the last rank sends a NaN, and one of its copies differs."""
    rows, copies = Placement("S(0)", range(world)), Placement("B", range(world))
    numbers = np.random.default_rng(0).standard_normal((STEPS, LAYERS, 4), np.float32)
    nan = np.full(1, np.nan, np.float32)
    for rank in range(world):
        with steptape.Recorder(path, rank=rank, world_size=world, run_id="bench", strict=True) as rec:
            for step, layers in enumerate(numbers):
                last, odd = step == STEPS - 1, (step, rank) == (STEPS - 1, world - 1)
                with rec.step():
                    for layer, values in enumerate(layers):
                        rec.op(f"{layer}", outputs=nan if odd and layer == LAYERS - 1 else values + rank, source="")
                        rec.parameter(f"{layer}.weight", Part(values + rank, rows, [4 * world]))
                        rec.parameter(f"{layer}.bias", Part(values + odd, copies))
                    start, done = (Collective("world", rows.ranks, step, completed=end) for end in (False, True))
                    rec.op("sum", inputs=f"{LAYERS - 1}", outputs=nan if odd else layers[0], collective=start)
                    rec.op("sum.done", inputs="sum", outputs=Part(nan if last else layers[0], copies), collective=done)


def costs(path: Path, program: Path) -> dict[str, Cost]:
    return {name: typical_cost_of(program, *arguments, path) for name, arguments in COMMANDS.items()}
