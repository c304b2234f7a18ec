"""Moves 256 MiB between two processes on one GPU: by railcast, and by its peers in the same run.

Usage: python benches/gpu.py [DEVICE]
"""

import os
import socket
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

import railcast

SIZE = 256 << 20
ROUNDS = 7


def contestants(
    rank: int, ours: torch.Tensor, nodes: dict[str, railcast.Node], queue: mp.Queue
) -> dict[str, Callable[[], object]]:
    """What each rank does in a round. All but the plain copies bring rank 0's bytes to rank 1."""
    spare = torch.empty_like(ours)
    pinned = torch.empty(SIZE, dtype=torch.uint8, pin_memory=ours.is_cuda)
    if rank == 0:
        queue.put(ours)
        return {
            "pinned copy": lambda: pinned.copy_(ours, non_blocking=True),
            "device copy": lambda: spare.copy_(ours),
            "PyTorch IPC": lambda: None,
            "Gloo": lambda: dist.broadcast(ours, 0),
            **{name: lambda it=node: it.send(1, "x", ours) for name, node in nodes.items()},
        }
    theirs = queue.get()
    return {
        "pinned copy": lambda: None,
        "device copy": lambda: None,
        "PyTorch IPC": lambda: ours.copy_(theirs),
        "Gloo": lambda: dist.broadcast(ours, 0),
        **{name: lambda it=node: it.recv(0, "x", ours) for name, node in nodes.items()},
    }


def run(rank: int, device: str, queue: mp.Queue) -> None:
    dist.init_process_group("gloo", rank=rank, world_size=2)
    nodes = {f"railcast over {it}": railcast.join_torch(provider=it) for it in ("shm", "tcp")}
    if device != "cpu":
        nodes["railcast by IPC"] = railcast.join_torch(provider="shm", cuda_ipc=True)
    ours = torch.ones(SIZE, dtype=torch.uint8, device=device)

    def settle() -> None:
        if ours.is_cuda:
            torch.cuda.synchronize()
        nodes["railcast over shm"].broadcast({})
        nodes["railcast over shm"].broadcast({}, root=1)

    moves = contestants(rank, ours, nodes, queue)
    rates: dict[str, list[float]] = {name: [] for name in moves}
    # The first round warms up.
    for _ in range(1 + ROUNDS):
        for name, move in moves.items():
            if rank == 1:
                ours.zero_()
            settle()
            start = time.perf_counter()
            move()
            settle()
            rates[name].append(SIZE / (time.perf_counter() - start) / 1e9)
            assert name.endswith("copy") or ours.all(), f"{name} gave wrong bytes"
    if rank == 0:
        medians = {name: statistics.median(each[1:]) for name, each in rates.items()}
        print(f"{'':18} {'GB/s':>8} {'to pinned':>10} {'to device':>10}")
        for name, rate in medians.items():
            pinned, device_copy = rate / medians["pinned copy"], rate / medians["device copy"]
            print(f"{name:18} {rate:8.1f} {pinned:10.2f} {device_copy:10.2f}")
    for node in nodes.values():
        node.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    chosen = sys.argv[1] if len(sys.argv) > 1 else "cuda"
    mp.spawn(run, (chosen, mp.get_context("spawn").Queue()), nprocs=2)
