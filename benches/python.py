"""The Python package beside torch.distributed on Gloo, and beside the Rust figure.

    python benches/python.py [RUNS]

Needs torch, and railcast installed from a release build. Both libraries take turns in the same
processes, three times or RUNS. It prints a table of medians, with the lowest and highest of the
runs. Rounds are those of `railcast bench`, and all traffic stays on loopback.
"""

import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

import railcast

LARGE = 64 << 20
COMMAND = os.path.join(sysconfig.get_path("scripts"), "railcast")
Round = Callable[[], object]


def median_round(one_round: Round) -> float:
    """In seconds, of at least five rounds and a second, after a warm-up."""

    def timed(rounds: int) -> Iterator[float]:
        for _ in range(rounds):
            start = time.perf_counter()
            one_round()
            yield time.perf_counter() - start

    dist.barrier()
    rounds = torch.tensor(max(5, round(1 / min(timed(5)))))
    dist.broadcast(rounds, 0)
    return statistics.median(timed(int(rounds)))


def distilgpt2() -> dict[str, torch.Tensor]:
    """Zeros in the shapes of that model's state dict: 77 tensors and 482 MB, the last one tied."""
    layer = [(768,)] * 6 + [(2304,), (3072,), (768, 2304), (768, 768), (768, 3072), (3072, 768)]
    tensors = [torch.zeros(shape) for shape in [(50257, 768), (1024, 768), *layer * 6, 768, 768]]
    return {str(index): tensor for index, tensor in enumerate([*tensors, tensors[0]])}


class Gloo:
    def send(self, peer: int, key: str, tensor: torch.Tensor) -> None:
        dist.send(tensor, peer)

    def recv(self, peer: int, key: str, out: torch.Tensor) -> None:
        dist.recv(out, peer)

    def broadcast(self, tensors: dict[str, torch.Tensor]) -> None:
        for tensor in tensors.values():
            dist.broadcast(tensor, 0)


def measure(carrier: Gloo | railcast.Node, tensors: dict[str, torch.Tensor]) -> float:
    """Seconds to move `tensors` from rank 0, and to get 8 bytes back from every other rank."""
    rank, ranks, ack = dist.get_rank(), dist.get_world_size(), torch.zeros(1, dtype=torch.int64)
    first = next(iter(tensors.values()))
    for tensor in tensors.values():
        tensor.fill_(rank == 0)

    def one_round() -> None:
        if ranks > 2:
            carrier.broadcast(tensors)
        elif rank == 0:
            carrier.send(1, "piece", first)
        else:
            carrier.recv(0, "piece", first)
        if rank > 0:
            carrier.send(0, "ack", ack)
        else:
            for peer in range(1, ranks):
                carrier.recv(peer, "ack", ack)

    seconds = median_round(one_round)
    assert all(tensor.min() == 1 for tensor in tensors.values()), "wrong data came"
    return seconds


def report(work: str, carrier: str, value: float) -> None:
    if dist.get_rank() == 0:
        print(json.dumps([work, carrier, value]), flush=True)


def run_rank(store: str) -> None:
    rank, ranks = int(os.environ["RAILCAST_RANK"]), int(os.environ["RAILCAST_WORLD_SIZE"])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    with railcast.join_torch(provider="tcp") as tcp, railcast.join_torch(provider="auto") as auto:
        carriers = {"Gloo": Gloo(), "tcp": tcp, "auto": auto}
        ordinary = distilgpt2() if ranks > 2 else {"": torch.zeros(LARGE, dtype=torch.uint8)}
        for name, carrier in carriers.items():
            if ranks > 2:
                report("distilgpt2 to 3 ranks, ms", name, measure(carrier, ordinary) * 1e3)
                continue
            small = {"": torch.zeros(1, dtype=torch.int64)}
            report("8 bytes one way, µs", name, measure(carrier, small) / 2 * 1e6)
            report("64 MiB, ordinary arrays, GB/s", name, LARGE / measure(carrier, ordinary) / 1e9)
            if isinstance(carrier, railcast.Node):
                pooled = {"": carrier.alloc(LARGE, torch.uint8)}
                report("64 MiB, from alloc, GB/s", name, LARGE / measure(carrier, pooled) / 1e9)
    dist.destroy_process_group()


def launch(ranks: int, *command: str) -> list:
    command = (COMMAND, "launch", "-n", str(ranks), "--", *command)
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=environment).stdout
    return [json.loads(line) for line in output.splitlines()]


def compare(runs: int) -> None:
    figures = defaultdict(list)
    for _ in range(runs):
        for provider in "tcp", "auto":
            lines = launch(2, COMMAND, "bench", "--workload", "bandwidth", "--provider", provider)
            rust = next(line["value"] for line in lines if line["bytes"] == LARGE)
            figures["64 MiB, from alloc, GB/s", f"Rust over {provider}"].append(rust)
        for ranks in 2, 4:
            with tempfile.TemporaryDirectory() as folder:
                for work, carrier, value in launch(
                    ranks, sys.executable, __file__, "--rank", folder
                ):
                    figures[work, carrier].append(value)

    def summary(values: list[float]) -> str:
        return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"

    print("| Work | Provider | railcast | Beside | Ratio |\n|---|---|---|---|---|")
    for work, provider in sorted(key for key in figures if key[1] in ("tcp", "auto")):
        peer = "Gloo" if (work, "Gloo") in figures else f"Rust over {provider}"
        ours, theirs = figures[work, provider], figures[work, peer]
        ratio = statistics.median(ours) / statistics.median(theirs)
        print(
            f"| {work} | {provider} | {summary(ours)} | {peer}: {summary(theirs)} | {ratio:.2f} |"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        run_rank(os.path.join(sys.argv[2], "store"))
    else:
        compare(int(sys.argv[1]) if sys.argv[1:] else 3)
