"""Four ranks that fill a model under each kind of parallelism from one under each other."""

import itertools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import railcast


def plain(seed):
    """Its shards are uneven, and some are empty."""
    torch.manual_seed(seed)
    sizes = [(7, 10), (10, 5), (5, 1)]
    return torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))


def parallel(model, kind):
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    if kind == "tp":
        return parallelize_module(model, line, plan)
    if kind == "both":
        parallelize_module(model, square["inner"], plan)
    return fully_shard(model, mesh={"fsdp": line, "hsdp": square, "both": square["outer"]}[kind])


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


with railcast.join() as node:
    store = dist.TCPStore("127.0.0.1", 0, is_master=True) if node.rank == 0 else None
    port = node.broadcast({"port": store.port} if store else None)["port"]
    store = store or dist.TCPStore("127.0.0.1", port)
    dist.init_process_group("gloo", store=store, rank=node.rank, world_size=4)
    line = init_device_mesh("cpu", (4,))
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))

    kinds = itertools.product(["fsdp", "hsdp", "tp", "both"], repeat=2)
    for step, (theirs, ours) in enumerate(kinds, 1):
        trainer, replica = parallel(plain(step), theirs), parallel(plain(0).bfloat16(), ours)
        node.publish("policy", step, trainer.state_dict(), ranks=range(4))
        node.fetch("policy", step, 60, out=replica.state_dict())
        expected = parallel(plain(step).bfloat16(), ours).state_dict()
        for name, tensor in replica.state_dict().items():
            assert torch.equal(local(tensor), local(expected[name])), (theirs, ours, name)
        whole = node.fetch("policy", step, 60).arrays
        assert all(torch.equal(whole[name], it) for name, it in plain(step).state_dict().items())
        dist.barrier()
    dist.destroy_process_group()
