"""NIXL's UCX backend on host memory. Usage: UCX_TLS=... nixl.py TRANSPORT-LABEL

Data moves by writes that carry a notification, from requests built outside the
timing. Acknowledgements and the 8-byte ping-pong are bare notifications.
"""

import collections
import importlib.metadata
import os
import sys
from multiprocessing.connection import Connection

import bench
import nixl_cu12 as nixl


class Nixl:
    ranks = 2

    def __init__(self, rank: int, pipe: Connection) -> None:
        self.rank, self.other, self.pool = rank, str(1 - rank), bench.allocate()
        self.inbox: collections.deque[bytes] = collections.deque()
        # Both sides poll, so a progress thread would only compete for a core.
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=["UCX"])
        self.nixl = nixl.nixl_agent(str(rank), config)
        self.base = self.pool.ctypes.data
        self.nixl.register_memory([(self.base, bench.POOL, 0, "")], "DRAM")
        pipe.send((self.nixl.get_agent_metadata(), self.base))
        metadata, self.remote_base = pipe.recv()
        self.nixl.add_remote_agent(metadata)

    def send(self, message: bytes) -> None:
        self.nixl.send_notif(self.other, message)

    def receive(self) -> bytes:
        while not self.inbox:
            self.inbox.extend(self.nixl.get_new_notifs().get(self.other, ()))
        return self.inbox.popleft()

    def share(self, flag: bool) -> bool:
        if self.rank:
            return self.receive() == b"True"
        self.send(str(flag).encode())
        return flag

    def acknowledge(self) -> None:
        if self.rank:
            self.send(bytes(8))
        else:
            self.receive()

    def request(self, size: int, offsets: bench.Offsets) -> object:
        sources = self.nixl.get_xfer_descs([(self.base + s, size, 0) for s, _ in offsets], "DRAM")
        targets = self.nixl.get_xfer_descs(
            [(self.remote_base + t, size, 0) for _, t in offsets], "DRAM"
        )
        return self.nixl.initialize_xfer("WRITE", sources, targets, self.other, b"written")

    def prepare(self, name: str, size: int, offsets: bench.Offsets) -> bench.Round:
        batches = [[piece] for piece in offsets] if name == "rate" else [offsets]
        requests = [] if self.rank else [self.request(size, batch) for batch in batches]
        word = memoryview(self.pool)[:8]

        def ping_pong() -> None:
            if self.rank:
                word[:] = self.receive()
            else:
                self.send(bytes(word))
            self.acknowledge()

        def write() -> None:
            states = [self.nixl.transfer(request) for request in requests]
            for request, state in zip(requests, states, strict=True):
                while state == "PROC":
                    state = self.nixl.check_xfer_state(request)
                if state != "DONE":
                    sys.exit(f"{name}: write failed")
            self.acknowledge()

        def await_writes() -> None:
            for _ in batches:
                self.receive()
            self.acknowledge()

        return ping_pong if name == "latency" else await_writes if self.rank else write


def main(rank: int, pipe: Connection) -> None:
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cpus[rank % len(cpus)]})  # One core per rank, as mpirun arranges.
    driver = Nixl(rank, pipe)
    bench.run_workloads(driver, f"nixl-{importlib.metadata.version('nixl-cu12')}", sys.argv[1])
    pipe.send(None)
    while not pipe.poll():
        driver.nixl.get_new_notifs()
    os._exit(0)  # The libnl bundled in the wheel can crash in its exit handler.


if __name__ == "__main__":
    bench.run_pair(main)
