"""Healthy runs of 2 ranks. Both start from the same seed, so they build the same model and data set."""

import contextlib
import os
import tempfile

import torch
import torch.distributed as dist

# The first optimizer would import this module, whose default arguments then keep the process group alive. Gloo's
# threads would outlive destroy_process_group(), and one that frees a tensor while Python exits aborts the rank.
import torch.distributed.nn
import torch.nn.functional as F
from loops import adamw, chosen, cross_entropy, fit, log, sgd, start, update, validate
from networks import GPT, cnn, mlp
from samples import batches, passages, pictures, table
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS = 2


def _shard(data, size=16, epochs=3):
    examples = TensorDataset(*data)
    sampler = DistributedSampler(examples)
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        yield from DataLoader(examples, size, sampler=sampler)


@torch.no_grad()
def _average(tensors):
    for tensor in tensors:
        dist.all_reduce(tensor)
        tensor /= RANKS


def ddp(rank):
    """DDP reads shards that are shuffled anew in each epoch, and each rank has its own dropout."""
    model, data = DistributedDataParallel(mlp(dropout=0.1)), table(800)
    torch.manual_seed(1 + rank)
    fit(model, adamw(model), _shard(data))


def ddp_no_sync(rank):
    """DDP adds up 3 batches under no_sync, and batch norm's statistics differ between the ranks."""
    model = DistributedDataParallel(cnn())
    optimizer = sgd(model)
    for number, (x, y) in enumerate(_shard(pictures(1280)), 1):
        with model.no_sync() if number % 3 else contextlib.nullcontext():
            loss = cross_entropy(model(x), y)
            (loss / 3).backward()
        log(loss)
        if number % 3 == 0:
            optimizer.step()
            optimizer.zero_grad()
    if rank == 0:
        validate(model.module, [pictures(128)])


def fsdp2(rank):
    """FSDP2 gives each rank a different half of every parameter of a GPT."""
    from torch.distributed.fsdp import fully_shard

    model, mesh = GPT(), dist.init_device_mesh("cpu", (RANKS,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(1 + rank)
    fit(model, adamw(model), passages(40))


def tensor_parallel(_rank):
    """DTensor splits two layers between the ranks, which both get the same batch."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(mlp(), dist.init_device_mesh("cpu", (RANKS,)), plan)
    fit(model, adamw(model), batches(table(1600)))


class _EnterRegion(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return x.view_as(x)

    @staticmethod
    def backward(_context, gradient):
        return _summed(gradient)


class _LeaveRegion(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        return _summed(x)

    @staticmethod
    def backward(_context, gradient):
        return gradient


def _summed(tensor):
    total = tensor.clone()
    dist.all_reduce(total)
    return total


class _SplitNetwork(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.stem, self.head = nn.Linear(16, 32), nn.Linear(32, 4)
        with torch.random.fork_rng():
            torch.manual_seed(1 + rank)
            self.up, self.down = nn.Linear(32, 64), nn.Linear(64, 32, bias=False)

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + _LeaveRegion.apply(self.down(F.gelu(self.up(_EnterRegion.apply(x))))))


def tensor_parallel_by_hand(rank):
    """As in Megatron, the ranks get the same batch and hold different shards under the same names."""
    model = _SplitNetwork(rank)
    fit(model, adamw(model), batches(table()))


def local_sgd(_rank):
    """The ranks train apart, and average their weights every 4 steps."""
    model = mlp()
    optimizer = sgd(model, lr=0.02)
    for number, (x, y) in enumerate(_shard(table(896)), 1):
        update(optimizer, cross_entropy(model(x), y))
        if number % 4 == 0:
            _average(model.parameters())


def all_reduce_by_hand(rank):
    """The first rank's weights are broadcast, and the script averages the gradients itself."""
    data = pictures(640)
    torch.manual_seed(1 + rank)
    model = cnn()
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    optimizer = sgd(model)
    for x, y in _shard(data):
        optimizer.zero_grad()
        loss = cross_entropy(model(x), y)
        loss.backward()
        _average(parameter.grad for parameter in model.parameters())
        optimizer.step()
        log(loss)


def _received(peer):
    tensor = torch.empty(16, 32)
    dist.recv(tensor, peer)
    return tensor


def pipeline(rank):
    """Two stages with the same names pass 2 micro-batches by send and recv, and only the second has a loss."""
    data, stage = table(), mlp(32, 4) if rank else mlp(16, 32)
    optimizer = adamw(stage)
    for x, y in batches(data, shuffle=False):
        optimizer.zero_grad()
        if rank == 0:
            outputs = [stage(part) for part in x.chunk(2)]
            for output in outputs:
                dist.send(output.detach(), 1)
            for output in outputs:
                output.backward(_received(1))
        else:
            inputs = [_received(0).requires_grad_() for _ in range(2)]
            for features, labels in zip(inputs, y.chunk(2), strict=True):
                loss = cross_entropy(stage(features), labels)
                (loss / 2).backward()
                dist.send(features.grad, 0)
                log(loss)
        optimizer.step()


def _work(rank, run, folder):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    start(run, rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_work, (chosen(globals()), folder), RANKS)
