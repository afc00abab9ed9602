"""Runs on two gloo ranks whose replicas drift or share their batches, and healthy ones. Usage: FOLDER

Each run records into FOLDER/RUN-LEVEL.
"""

import contextlib
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import steptape.torch

STEPS, LEVELS = 14, ("ops", "modules")


def network(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))


def sharded():
    return fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))


def split():
    return parallelize_module(
        network(), init_device_mesh("cpu", (2,)), {"0": ColwiseParallel(), "2": RowwiseParallel()}
    )


def wrapped():
    return DistributedDataParallel(network())


def average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= 2


def average_gradients(model, optimizer, step, count=4):
    average([parameter.grad for parameter in model.parameters()][:count])


def lower_the_rate_on_one_rank(model, optimizer, step):
    optimizer.param_groups[0]["lr"] = 0.001 if step >= 6 and dist.get_rank() else 0.01


def clip_on_one_rank(model, optimizer, step):
    if step >= 6 and dist.get_rank():
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)


def average_weights_now_and_then(model, step):
    if step % 4 == 3:
        with torch.no_grad():
            average(model.parameters())


def train(path, level, make, *, own_data=True, syncs=STEPS, clears=True, before_update=None, after_update=None):
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    data = torch.Generator().manual_seed(dist.get_rank() * own_data)
    with steptape.torch.record(path, model, optimizer, level=level, strict=True):
        for step in range(STEPS):
            if clears:
                optimizer.zero_grad()
            with model.no_sync() if step >= syncs else contextlib.nullcontext():
                (model(torch.randn(16, 8, generator=data)) - 1).square().mean().backward()
            if before_update:
                before_update(model, optimizer, step)
            optimizer.step()
            if after_update:
                after_update(model, step)


DRIFT, REPEAT = "replica_drift", "repeated_batch"
# The model, what is special about the run, and the first finding with its cause, step and tensor.
RUNS = {
    "no_sync": (wrapped, {"syncs": 5}, (DRIFT, "no_all_reduce", 5, "0.weight")),
    "never_wrapped": (network, {}, (DRIFT, "no_all_reduce", 0, "0.weight")),
    "head_left_out": (
        network,
        {"before_update": lambda *given: average_gradients(*given, count=2)},
        (DRIFT, "no_all_reduce", 0, "2.weight"),
    ),
    "other_seeds": (
        lambda: network(dist.get_rank()),
        {"before_update": average_gradients},
        (DRIFT, "initial", "initial", "0.weight"),
    ),
    "other_rate": (wrapped, {"before_update": lower_the_rate_on_one_rank}, (DRIFT, "update", 6, "0.weight")),
    "other_clipping": (wrapped, {"before_update": clip_on_one_rank}, (DRIFT, "gradient_changed", 6, "0.weight")),
    "ddp_same_data": (wrapped, {"own_data": False}, (REPEAT, None, 0, "input.0")),
    "fsdp_same_data": (sharded, {"own_data": False}, (REPEAT, None, 0, "input.0")),
    "by_hand_same_data": (
        network,
        {"own_data": False, "before_update": average_gradients},
        (REPEAT, None, 0, "input.0"),
    ),
    "ddp_stale": (wrapped, {"clears": False}, ("stale_gradients", None, 1, "0.weight.grad")),
    "fsdp_stale": (sharded, {"clears": False}, ("stale_gradients", None, 1, "0.weight.grad")),
    "ddp": (wrapped, {}, None),
    "fsdp": (sharded, {}, None),
    "by_hand": (network, {"before_update": average_gradients}, None),
    "tensor_parallel": (split, {"own_data": False}, None),
    "local_sgd": (network, {"after_update": average_weights_now_and_then}, None),
    "an_ensemble": (lambda: network(dist.get_rank()), {}, None),
}

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name, (make, options, _) in RUNS.items():
        for level in LEVELS:
            train(Path(sys.argv[1]) / f"{name}-{level}", level, make, **options)
    dist.barrier()
    dist.destroy_process_group()
