"""Workloads and timing shared by the Python drivers; bench.h is the same for C.

A round moves a workload's pieces from rank 0 and ends when rank 0 holds an
acknowledgement from every other rank. Results are the median round.
"""

import json
import mmap
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

KIB, MIB = 1 << 10, 1 << 20
POOL = 64 * MIB
WARM_ROUNDS, MIN_SAMPLES, MAX_SAMPLES = 2, 5, 200_000
WARM_SECONDS, SECONDS = 0.2, 1.0

# Name, piece size, and each piece's (source, target) slot.
# Pages are shuffled differently on each side, and no two are adjacent.
WORKLOADS = [
    ("latency", 8, [(0, 0)]),
    ("bandwidth", MIB, [(0, 0)]),
    ("bandwidth", 64 * MIB, [(0, 0)]),
    ("rate", 4 * KIB, [(i, i) for i in range(64)]),
    ("pages", 32 * KIB, [(i * 389 % 1024 * 2, i * 613 % 1024 * 2 + 1) for i in range(1024)]),
    ("broadcast", 64 * MIB, [(0, 0)]),
]


Round = Callable[[], None]
Offsets = list[tuple[int, int]]


class Driver(Protocol):
    rank: int
    ranks: int
    pool: NDArray[np.uint8]

    def share(self, flag: bool) -> bool:
        """Returns rank 0's flag everywhere."""

    def acknowledge(self) -> None:
        """Holds rank 0 until all have called it."""

    def prepare(self, name: str, size: int, offsets: Offsets) -> Round:
        """Returns a function that runs one round."""


def allocate() -> NDArray[np.uint8]:
    """Plain pages, as in the C drivers; numpy's allocator would ask for huge ones."""
    return np.frombuffer(mmap.mmap(-1, POOL, flags=mmap.MAP_PRIVATE), np.uint8)


def median_round(driver: Driver, one_round: Round, min_rounds: int, seconds: float) -> float:
    """Runs rounds in batches that rank 0 sizes, until both minimums are met."""
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while True:
        batch = len(samples) // 4 + 1
        enough = len(samples) >= min_rounds and time.perf_counter() > end
        if driver.share(enough or len(samples) + batch > MAX_SAMPLES):
            return statistics.median_high(samples)
        for _ in range(batch):
            start = time.perf_counter()
            one_round()
            samples.append(time.perf_counter() - start)


def run_workloads(driver: Driver, peer: str, transport: str) -> None:
    """Two ranks run the point-to-point workloads; more run the broadcast."""
    pattern = np.arange(1, POOL // 8 + 1, dtype=np.uint64)
    pattern *= np.uint64(0x9E3779B97F4A7C15)
    pattern = pattern.view(np.uint8)
    for name, size, slots in WORKLOADS:
        if (name == "broadcast") != (driver.ranks > 2):
            continue
        offsets = [(source * size, target * size) for source, target in slots]
        driver.pool[:] = 0 if driver.rank else pattern
        one_round = driver.prepare(name, size, offsets)
        driver.acknowledge()
        median_round(driver, one_round, WARM_ROUNDS, WARM_SECONDS)
        seconds = median_round(driver, one_round, MIN_SAMPLES, SECONDS)
        if driver.rank != 0 and not all(
            np.array_equal(driver.pool[t : t + size], pattern[s : s + size]) for s, t in offsets
        ):
            sys.exit(f"{name}: rank {driver.rank} received wrong data")
        driver.acknowledge()
        if driver.rank != 0:
            continue

        count = size if name == "rate" else size * len(slots)
        value, unit = {
            "latency": (seconds / 2 * 1e6, "us"),
            "rate": (len(slots) / seconds, "messages/s"),
        }.get(name, (count / seconds / 1e9, "GB/s"))
        line = {"peer": peer, "transport": transport, "workload": name, "bytes": count}
        line |= {"ranks": driver.ranks, "value": round(value, 4), "unit": unit}
        print(json.dumps(line), flush=True)


def run_pair(main: Callable[[int, Connection], None]) -> None:
    """Runs main(rank, pipe) in two processes."""
    context = multiprocessing.get_context("spawn")
    here, there = context.Pipe()
    child = context.Process(target=main, args=(1, there), daemon=True)
    child.start()
    there.close()
    main(0, here)
    child.join()
    sys.exit(child.exitcode != 0)
