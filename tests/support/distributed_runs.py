"""Training runs on four gloo ranks, started by torchrun. Usage: FOLDER [RUN...]

Each run records into FOLDER/RUN. Rank 0 saves what PyTorch itself says the whole tensors are into FOLDER/RUN.pt.
"""

import contextlib
import itertools
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import steptape.torch

RANKS, STEPS = 4, 5
BAD_RANK, BAD_STEP = 2, 3
FOLDER = Path()


class Root(nn.Module):
    offset = 1.0

    def forward(self, x):
        return torch.sqrt(x * x + self.offset)  # The planted NaN


def network(hidden=10, outputs=3):
    """Over four ranks, 10 rows are cut into 3, 3, 3 and 1, and 3 rows leave one rank without any."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, hidden), Root(), nn.Linear(hidden, outputs))


def batch(step):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(step))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def train(name, model, *, given=None, split_batch=True, nan=False, before_update=None, after_step=None, **options):
    rank = dist.get_rank() if dist.is_initialized() else 0
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    root = next(module for module in model.modules() if isinstance(module, Root))
    options = {"keep": ["parameters", "gradients"], "strict": True, **options}
    with steptape.torch.record(FOLDER / name, given or model, optimizer, **options) as recording:
        for step in range(STEPS):
            root.offset = -1e6 if nan and (rank, step) == (BAD_RANK, BAD_STEP) else 1.0
            optimizer.zero_grad()
            loss = model(batch(step).chunk(RANKS)[rank] if split_batch else batch(step)).square().mean()
            loss.backward()
            if before_update:
                before_update()
            optimizer.step()
            recording.log("loss", loss)
            if after_step:
                after_step(step)
    named = {name.removeprefix("module."): parameter for name, parameter in model.named_parameters()}
    wholes = {name: whole(parameter) for name, parameter in named.items()}
    wholes |= {f"{name}.grad": whole(parameter.grad) for name, parameter in named.items()}
    if rank == 0:
        torch.save(wholes, FOLDER / f"{name}.pt")


def sharded(mesh=None):
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh or init_device_mesh("cpu", (RANKS,)))
    return model


def tensor_parallel(mesh=None):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(network(hidden=8, outputs=4), mesh or init_device_mesh("cpu", (RANKS,)), plan)


def two_by_two():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))


def drift(name):
    inner = network()

    def flip_one_bit(step):
        if (dist.get_rank(), step) == (BAD_RANK, BAD_STEP):
            inner[2].weight.detach().numpy().view("u4")[1, 4] ^= 1

    train(name, DistributedDataParallel(inner), given=inner, after_step=flip_one_bit)


def hang(name, **options):
    """One rank stays in its forward pass, so the others wait for its gradients."""
    inner, calls = network(), itertools.count()

    def sleep(*_):
        if (dist.get_rank(), next(calls)) == (BAD_RANK, BAD_STEP):
            (FOLDER / "hang.new").write_text(str(os.getpid()))
            (FOLDER / "hang.new").rename(FOLDER / "hang.pid")
            time.sleep(600)

    inner[2].register_forward_pre_hook(sleep)
    train(name, DistributedDataParallel(inner), **options)


def strided(name):
    mesh = two_by_two()
    model = tensor_parallel(mesh["inner"])
    fully_shard(model, mesh=mesh["outer"])
    train(name, model, split_batch=False)


def flat(name, *, original, strategy=ShardingStrategy.FULL_SHARD, **options):
    """FSDP1 cuts each layer's weight and bias as one vector. It gives its whole tensors only on request."""
    model = FullyShardedDataParallel(
        network(),
        device_id=torch.device("cpu"),
        auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
        use_orig_params=original,
        sharding_strategy=strategy,
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    with steptape.torch.record(FOLDER / name, model, optimizer, keep=["*.weight*", "*.bias*"], strict=True, **options):
        for step in range(STEPS):
            optimizer.zero_grad()
            model(batch(step).chunk(RANKS)[dist.get_rank()]).square().mean().backward()
            optimizer.step()
    with FullyShardedDataParallel.summon_full_params(model, with_grads=original):
        wholes = {key: whole(parameter) for key, parameter in model.named_parameters()}
        wholes |= {f"{key}.grad": whole(parameter.grad) for key, parameter in model.named_parameters() if original}
    if dist.get_rank() == 0:
        torch.save(wholes, FOLDER / f"{name}.pt")


def placements(name):
    """Every pair of roles on a 2 x 2 mesh, with sizes that do not divide."""
    mesh, wholes = two_by_two(), {}
    roles = {"S0": Shard(0), "S1": Shard(1), "B": Replicate(), "P": Partial(), "max": Partial("max")}
    full = torch.randn(7, 5, generator=torch.Generator().manual_seed(0))
    with steptape.Recorder(FOLDER / name, keep="*", strict=True) as recorder, recorder.step():
        for (outer, first), (inner, second) in ((a, b) for a in roles.items() for b in roles.items()):
            if first.is_partial() and second.is_partial():
                continue
            plain = [Replicate() if role.is_partial() else role for role in (first, second)]
            local = distribute_tensor(full, mesh, plain).to_local()
            for role, coordinate in zip((first, second), mesh.get_coordinate(), strict=True):
                local = local.roll(coordinate) * (coordinate + 1) if role.is_partial() else local
            tensor = DTensor.from_local(local, mesh, [first, second], shape=full.shape, stride=full.stride())
            recorder.op(f"{outer}-{inner}", outputs=tensor)
            wholes[f"{outer}-{inner}"] = tensor.full_tensor()
    if dist.get_rank() == 0:
        torch.save(wholes, FOLDER / f"{name}.pt")


def exchanges(name):
    """Collectives that the loop calls itself. Each rank has its number in what it sends."""
    rank, model = dist.get_rank(), nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with steptape.torch.record(FOLDER / name, model, optimizer, keep="*", strict=True):
        model(torch.ones(1)).sum().backward()
        if rank < 2:
            dist.send(torch.full([2], 7.0), 1) if rank == 0 else dist.recv(torch.empty(2), 0)
        dist.broadcast(torch.full([2], float(rank) if rank == 1 else torch.nan), 1)
        dist.all_gather([torch.empty(1) for _ in range(RANKS)], torch.full([1], float(rank)))
        later = torch.full([2], float(rank))
        work = dist.all_reduce(later, async_op=True)
        dist.reduce(torch.full([2], float(rank)), 3)
        work.wait()
        optimizer.step()
        total = torch.full([2], float(rank))
        dist.all_reduce(total)
        total /= RANKS
        dist.barrier()


def accumulated(name):
    model = DistributedDataParallel(network(), gradient_as_bucket_view=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    with steptape.torch.record(FOLDER / name, model, optimizer, strict=True):
        for step in range(3):
            optimizer.zero_grad()
            for context in (model.no_sync(), contextlib.nullcontext()):
                with context:
                    model(batch(step).chunk(RANKS)[dist.get_rank()]).square().mean().backward()
            optimizer.step()


def after_a_message(name):
    """Gloo counts it in the sequence numbers of its two ranks."""
    if (rank := dist.get_rank()) < 2:
        dist.send(torch.ones(1), 1) if rank == 0 else dist.recv(torch.ones(1), 0)
    train(name, DistributedDataParallel(network()), nan=True, after_step=lambda _: dist.monitored_barrier())


def by_hand(name, **options):
    model = network()

    def reduce():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= RANKS

    train(name, model, nan=True, before_update=reduce, **options)


def compressed(name):
    model = DistributedDataParallel(network())
    model.register_comm_hook(None, fp16_compress_hook)
    train(name, model, nan=True)


def pipeline(name):
    """Each stage receives before its step begins, and does not say from whom."""
    rank, model = dist.get_rank(), network(outputs=6)
    with steptape.torch.record(FOLDER / name, model, optimizer := torch.optim.SGD(model.parameters()), strict=True):
        for step in range(STEPS):
            model[1].offset = -1e6 if (rank, step) == (BAD_RANK, BAD_STEP) else 1.0
            inputs = batch(step)
            if rank > 0:
                dist.recv(inputs)
            outputs = model(inputs)
            if rank < RANKS - 1:
                dist.send(outputs.detach(), rank + 1)
            outputs.mean().backward()
            optimizer.step()


def unsynced(name):
    """Backward passes that leave a model's gradients unreduced, and a compiled region that overwrites a result."""
    first, second = DistributedDataParallel(network()), DistributedDataParallel(network())
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.01)
    overwrite = torch.compile(lambda total, own: total.add_(own) * 2, backend="eager")
    with steptape.torch.record(FOLDER / name, {"first": first, "second": second}, optimizer, strict=True):
        for step in range(2):
            inputs = batch(step).chunk(RANKS)[dist.get_rank()].requires_grad_()
            with first.no_sync():
                first(inputs).mean().backward()
            second(inputs).mean().backward()
            outputs = first(inputs)
            (penalty,) = torch.autograd.grad(outputs.sum(), inputs, create_graph=True)
            (outputs.mean() + penalty.square().mean()).backward()
            own, total = inputs.detach().sum(), torch.ones(3)
            dist.all_reduce(total)
            overwrite(total, own)
            optimizer.step()


RUNS = {
    "ddp": lambda name: train(name, DistributedDataParallel(network()), rerunnable=True),
    "ddp-plain": lambda name: train(name, DistributedDataParallel(network()), enabled=False),
    "ddp-nan": lambda name: train(name, DistributedDataParallel(network()), nan=True),
    "ddp-nan-modules": lambda name: train(name, DistributedDataParallel(network()), nan=True, level="modules"),
    "ddp-nan-compressed": compressed,
    "ddp-unsynced": unsynced,
    "by-hand-nan": by_hand,
    "by-hand-nan-modules": lambda name: by_hand(name, level="modules"),
    "ddp-drift": drift,
    "ddp-accumulated": accumulated,
    "fsdp": lambda name: train(name, sharded(), rerunnable=True),
    "fsdp-plain": lambda name: train(name, sharded(), enabled=False),
    "fsdp-modules": lambda name: train(name, sharded(), level="modules"),
    "fsdp-device": lambda name: train(name, sharded(), level="modules", keep=[], force_device_path=True),
    "fsdp-nan": lambda name: train(name, sharded(), nan=True),
    "fsdp1": lambda name: flat(name, original=True),
    "fsdp1-flat": lambda name: flat(name, original=False),
    "fsdp1-plain": lambda name: flat(name, original=True, enabled=False),
    "fsdp1-modules": lambda name: flat(name, original=True, strategy=ShardingStrategy.SHARD_GRAD_OP, level="modules"),
    "hsdp": lambda name: train(name, sharded(two_by_two())),
    "tp": lambda name: train(name, tensor_parallel(), split_batch=False, rerunnable=True),
    "tp-plain": lambda name: train(name, tensor_parallel(), split_batch=False, enabled=False),
    "tp-device": lambda name: train(name, tensor_parallel(), split_batch=False, keep=[], force_device_path=True),
    "tp-nan": lambda name: train(name, tensor_parallel(), split_batch=False, nan=True),
    "strided": strided,
    "placements": placements,
    "exchanges": exchanges,
    "pipeline-nan": pipeline,
    "after-a-message-nan": after_a_message,
}
HANGS = {"hang": hang, "hang-unrecorded": lambda name: hang(name, every=2)}

if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    dist.init_process_group("gloo")
    for run in sys.argv[2:] or RUNS:
        (RUNS | HANGS)[run](run)
    dist.destroy_process_group()
