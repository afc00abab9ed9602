"""Traces of many ranks, which one process records one after another."""

import numpy as np

import steptape
from steptape import Collective, Part, Placement

BAD_STEP = 3


def weight(step, shape=(10, 3)):
    return np.random.default_rng(step + 1).standard_normal(shape).astype(np.float32)


def part_of(whole, placement, rank):
    return Part(whole[placement.slices(rank, whole.shape)], placement, whole.shape)


def record_rank(path, rank, world, *, steps=5, nan_on=None, drift_on=None, **options):
    """`split` is cut by rows, `copy` is on every rank, and `grad` is summed over them."""
    options = {"keep": "*", "run_id": "job", "strict": True, **options}
    rows, copies = Placement("S(0)", range(world)), Placement("B", range(world))
    with steptape.Recorder(path, rank=rank, world_size=world, **options) as rec:
        for step in range(steps):
            with rec.step():
                own, total = np.float32([rank]), np.float32([sum(range(world))])
                if nan_on is not None and step == BAD_STEP:
                    total[0], own[0] = np.nan, np.nan if rank == nan_on else rank
                rec.input("batch", np.float32([rank]))
                rec.op("grad", type="log", inputs="batch", outputs=own, source="t.py:1")
                start, done = (Collective("world", range(world), step, completed=end) for end in (False, True))
                rec.op("sum", type="all_reduce", inputs="grad", outputs=own, collective=start, source="t.py:2")
                rec.op("sum.done", inputs="sum", outputs=Part(total, copies), collective=done, source="t.py:2")
                copy = weight(step)
                if rank == drift_on and step >= BAD_STEP:
                    copy.view("u4")[4, 1] ^= 1
                rec.parameter("copy", Part(copy, copies))
                rec.parameter("split", part_of(weight(step), rows, rank))


def record_job(path, world=4, *, without=(), **options):
    for rank in sorted(set(range(world)) - set(without)):
        record_rank(path, rank, world, **options)
    return path
