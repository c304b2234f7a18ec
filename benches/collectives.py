"""`all_reduce` through torch.distributed, on railcast and on Gloo in turn, in the same processes.

    torchrun --standalone --nproc-per-node 4 benches/collectives.py 67108864
    RAILCAST_PROVIDER=tcp torchrun --standalone --nproc-per-node 2 benches/collectives.py 8

Needs PyTorch 2.14, and railcast installed from a release build. The argument is the tensor's size
in bytes.
"""

import statistics
import sys
import time

import torch
import torch.distributed as dist

ROUNDS = 9

dist.init_process_group("railcast")
groups = {"railcast": dist.group.WORLD, "Gloo": dist.new_group(backend="gloo")}
size = int(sys.argv[1])
tensor, calls = torch.zeros(size // 4), 1 if size > 1 << 20 else 300


def seconds(group: dist.ProcessGroup) -> float:
    tensor.fill_(1)
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    dist.barrier(group)
    elapsed = time.perf_counter() - start
    assert (tensor == torch.tensor(dist.get_world_size() * 1.0) ** calls).all()
    return elapsed / calls


rounds = [[seconds(group) for group in groups.values()] for _ in range(1 + ROUNDS)][1:]
if dist.get_rank() == 0:
    ours, gloos = (statistics.median(times) * 1e6 for times in zip(*rounds, strict=True))
    ratios = sorted(gloo / railcast for railcast, gloo in rounds)
    print(
        f"railcast {ours:.0f} µs, Gloo {gloos:.0f} µs:"
        f" {statistics.median(ratios):.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )
dist.destroy_process_group()
