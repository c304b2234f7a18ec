"""Mooncake Transfer Engine over TCP on loopback. Usage: mooncake.py

A write completes when the receiving engine acknowledges it, so a round is one
synchronous call, and latency is half of an 8-byte write.
"""

import importlib.metadata
import sys
from multiprocessing.connection import Connection

import bench

# This file would otherwise hide the package of the same name.
sys.path.append(sys.path.pop(0))
from mooncake.engine import TransferEngine


def check(status: int) -> None:
    if status != 0:
        sys.exit(f"Mooncake returned {status}")


class Mooncake:
    ranks = 2

    def __init__(self, rank: int, pipe: Connection) -> None:
        self.rank, self.pipe, self.pool = rank, pipe, bench.allocate()
        self.base = self.pool.ctypes.data
        self.engine = TransferEngine()
        check(self.engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
        check(self.engine.register_memory(self.base, bench.POOL))
        pipe.send((f"127.0.0.1:{self.engine.get_rpc_port()}", self.base))
        self.other, self.remote_base = pipe.recv()

    def share(self, flag: bool) -> bool:
        if self.rank:
            return self.pipe.recv()
        self.pipe.send(flag)
        return flag

    def acknowledge(self) -> None:
        if self.rank:
            self.pipe.send(None)
        else:
            self.pipe.recv()

    def prepare(self, name: str, size: int, offsets: bench.Offsets) -> bench.Round:
        if self.rank:
            return lambda: None
        sources = [self.base + source for source, _ in offsets]
        targets = [self.remote_base + target for _, target in offsets]
        sizes = [size] * len(offsets)
        return lambda: check(
            self.engine.batch_transfer_sync_write(self.other, sources, targets, sizes)
        )


def main(rank: int, pipe: Connection) -> None:
    version = importlib.metadata.version("mooncake-transfer-engine-non-cuda")
    bench.run_workloads(Mooncake(rank, pipe), f"mooncake-{version}", "tcp")


if __name__ == "__main__":
    bench.run_pair(main)
