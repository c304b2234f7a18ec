"""`all_reduce` through torch.distributed on railcast and on Gloo, with Open MPI beside them.

    python benches/collectives.py
    python benches/collectives.py shaped

Needs PyTorch 2.14, Open MPI, mpi4py, and railcast installed from a release build. All take turns in
the same processes on loopback. `shaped` has railcast alone on eight hosts, whose links are limited
to 400 Mbit/s.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from rounds import print_head, print_row, spread

import railcast

ROUNDS = 21
LARGE = 64 << 20
LINK = 50e6


def run_rank(store: str, work: str, size: int) -> None:
    import torch
    import torch.distributed as dist
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    dist.init_process_group("railcast", f"file://{store}", rank=world.rank, world_size=world.size)
    gloo = dist.new_group(backend="gloo")
    tensor, calls = torch.zeros(size // 4), 1 if size == LARGE else 100
    array = tensor.numpy()

    def seconds(all_reduce: Callable[[], object], barrier: Callable[[], object]) -> float:
        tensor.fill_(1)
        barrier()
        start = time.perf_counter()
        for _ in range(calls):
            all_reduce()
        barrier()
        elapsed = time.perf_counter() - start
        # Or the first to check would take a core from those that have yet to stop their clocks.
        dist.barrier(gloo)
        assert (tensor == float(world.size**calls)).all()
        return elapsed / calls

    contestants: list[tuple[Callable[[], object], Callable[[], object]]] = [
        (lambda: dist.all_reduce(tensor), dist.barrier),
        (lambda: dist.all_reduce(tensor, group=gloo), lambda: dist.barrier(gloo)),
        (lambda: world.Allreduce(MPI.IN_PLACE, array), world.Barrier),
    ]
    rounds = [[seconds(*contestant) for contestant in contestants] for _ in range(1 + ROUNDS)][1:]
    if world.rank == 0:
        scale, unit = (1e3, "ms") if size == LARGE else (1e6, "µs")
        times = [f"{statistics.median(it) * scale:.0f} {unit}" for it in zip(*rounds, strict=True)]
        ratios = [spread([times[other] / times[0] for times in rounds]) for other in (1, 2)]
        print_row(os.environ["RAILCAST_PROVIDER"], work, *times, *ratios)
    dist.destroy_process_group()


def compare() -> None:
    print_head("Over", "Work", "railcast", "Gloo", "Open MPI", "To Gloo", "To Open MPI")
    works = (2, "8 bytes between two ranks", 8), (4, "64 MiB among four ranks", LARGE)
    for ranks, work, size in works:
        for provider, transport in ("shm", "vader"), ("tcp", "tcp"):
            variables = {
                "RAILCAST_PROVIDER": provider,
                "GLOO_SOCKET_IFNAME": "lo",
                "OMP_NUM_THREADS": "1",
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": f"self,{transport}",
                "OMPI_MCA_btl_tcp_if_include": "lo",
                "OMPI_MCA_oob_tcp_if_include": "lo",
            }
            mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
            with tempfile.TemporaryDirectory() as folder:
                rank = [sys.executable, __file__, "--rank", f"{folder}/store", work, str(size)]
                command = [*mpirun, "-n", str(ranks), *rank]
                subprocess.run(command, check=True, env=os.environ | variables)


def run_host() -> None:
    with railcast.join() as node:
        array, times, hosts = np.ones(LARGE // 4, np.float32), [], node.world_size
        for _ in range(4):
            node.barrier()
            start = time.perf_counter()
            node.all_reduce(array)
            node.barrier()
            times.append(time.perf_counter() - start)
        assert (array == hosts ** len(times)).all()
        # In a ring, each host sends all but its own share twice.
        bound = 2 * (hosts - 1) / hosts * LARGE / LINK
        if node.rank == 0:
            print(
                f"64 MiB on {hosts} hosts: {spread([bound / it for it in times[1:]])} of the bound"
            )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--rank", store, work, size]:
            run_rank(store, work, int(size))
        case ["--host"]:
            run_host()
        case ["shaped"]:
            hosts = Path(__file__).parent.parent / "tests/cluster/shaped-hosts"
            job = ["env", "RAILCAST_ADDR=10.77.0.1:7100", "RAILCAST_TOKEN=shaped", sys.executable]
            subprocess.run(
                [hosts, "-n", "8", "-r", "400mbit", *job, __file__, "--host"], check=True
            )
        case _:
            compare()
