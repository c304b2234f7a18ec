"""What scattered pages, strides and busy cores cost, beside the plainest way to move the bytes.

    python benches/layouts.py

Needs torch, and railcast installed from a release build. All arrays are ordinary ones. A round ends
when rank 0 knows that rank 1 has every byte.
"""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

import numpy as np
import rounds
import torch

import railcast

KIB, MIB = 1 << 10, 1 << 20


class Pages:
    """Pages in a random order at both ends, with no two adjacent."""

    def __init__(self, node: railcast.Node, count: int, size: int) -> None:
        self.node, self.len, random = node, count * size, np.random.default_rng(0)
        sources, targets = 2 * random.permutation(count), 2 * random.permutation(count) + 1
        self.rows = np.stack([sources * size, targets * size, np.full(count, size)], axis=1)
        pattern = random.integers(256, size=(2 * count, size), dtype=np.uint8)
        self.array = pattern if node.rank == 0 else np.zeros_like(pattern)
        self.region = node.expose(self.array, writable=True) if node.rank == 1 else None
        self.handle = node.broadcast({"it": self.region and self.region.handle}, root=1)["it"]
        self.scattered()
        assert node.rank == 0 or np.array_equal(self.array[targets], pattern[sources])

    def write(self, rows: np.ndarray) -> None:
        if self.node.rank == 0:
            self.node.write_pages(self.handle, rows, self.array, notify=("landed", b"1"))
        else:
            self.node.recv(0, "landed")

    def scattered(self) -> None:
        self.write(self.rows)

    def one_piece(self) -> None:
        self.write(np.array([(0, 0, self.len)]))

    def time_to_start(self, rows: np.ndarray | list[tuple[int, ...]]) -> float:
        start = time.perf_counter()
        writing = self.node.iwrite_pages(self.handle, rows, self.array)
        seconds = time.perf_counter() - start
        writing.wait()
        return seconds


def measure_pages(node: railcast.Node) -> None:
    for work, count, size in [
        ("4,096 pages of 8 KiB", 4096, 8 * KIB),
        ("100,000 pages of 512 bytes", 100_000, 512),
    ]:
        pages = Pages(node, count, size)
        rounds.take_turns(node, work, {"ours": pages.scattered, "One piece": pages.one_piece})
    if node.rank == 0:
        forms = {"an array": pages.rows, "a list": [tuple(row) for row in pages.rows.tolist()]}
        for form, rows in forms.items():
            for _ in range(rounds.RUNS):
                seconds = statistics.median(pages.time_to_start(rows) for _ in range(5))
                print(json.dumps([f"Starting those, from {form}", {"ours": seconds}]), flush=True)


def measure_transpose(node: railcast.Node, dtype: torch.dtype) -> None:
    torch.manual_seed(0)
    turned = torch.rand(4096, 32 * MIB // 4096 // dtype.itemsize).to(dtype).t()
    out = torch.zeros(turned.shape, dtype=dtype)

    def move(tensor: torch.Tensor) -> None:
        if node.rank == 0:
            node.send(1, "tensor", tensor)
        else:
            node.recv(0, "tensor", out)

    move(turned)
    assert node.rank == 0 or out.equal(turned)
    contestants = {
        "ours": lambda: move(turned),
        "`contiguous()` and a send": lambda: move(turned if node.rank else turned.contiguous()),
    }
    rounds.take_turns(node, f"A transposed 32 MiB of {str(dtype).split('.')[1]}", contestants)


@contextlib.contextmanager
def busy_cores(count: int) -> Iterator[None]:
    """Processes that compute until the block is left, or their parent has gone."""
    code = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    hogs = [subprocess.Popen([sys.executable, "-c", code]) for _ in range(count)]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def connect(node: railcast.Node) -> socket.socket:
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = node.broadcast({"port": server.getsockname()[1]})["port"]
        return socket.create_connection(("127.0.0.1", port)) if node.rank else server.accept()[0]


def measure_busy(node: railcast.Node) -> None:
    pages, stream = Pages(node, 4096, 16 * KIB), connect(node)
    piece = memoryview(pages.array.reshape(-1)[: pages.len])

    def plain_socket() -> None:
        if node.rank == 0:
            stream.sendall(piece)
            stream.recv(1)
        else:
            assert stream.recv_into(piece, len(piece), socket.MSG_WAITALL) == len(piece)
            stream.send(b"1")

    contestants = {"ours": pages.scattered, "One piece through a plain socket": plain_socket}
    with busy_cores(len(os.sched_getaffinity(0)) if node.rank == 0 else 0):
        rounds.take_turns(node, "4,096 pages of 16 KiB, with every core busy", contestants)


def run_rank() -> None:
    with railcast.join() as node:
        measure_pages(node)
        measure_transpose(node, torch.float32)
        measure_transpose(node, torch.bfloat16)
        measure_busy(node)


def compare() -> None:
    rounds.print_head("Over", "Work", "ms", "Beside", "ms", "Speed, to that")
    for provider in "tcp", "shm":
        for work, runs in rounds.launch(provider, __file__).items():
            beside = ["", "", ""]
            for other in runs[0].keys() - {"ours"}:
                ratios = [times[other] / times["ours"] for times in runs]
                beside = [other, rounds.milliseconds(runs, other), rounds.spread(ratios)]
            rounds.print_row(provider, work, rounds.milliseconds(runs, "ours"), *beside)


if __name__ == "__main__":
    run_rank() if sys.argv[1:] == ["--rank"] else compare()
