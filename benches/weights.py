"""Weight sync: `fetch` in place, beside `broadcast`, Gloo and Connex.

    python benches/weights.py [RUNS]
    python benches/weights.py shaped

Needs torch, and railcast installed from a release build. The weights are 270 MB of ordinary bf16
tensors, in the shapes of SmolLM2-135M. Connex takes part if `connex-ai[rs]` can be imported. All
take turns in the same processes on loopback, five times or RUNS. `shaped` has two publishers'
shards fetched by four hosts, whose links are limited to 400 Mbit/s.
"""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

import railcast

ROUNDS = 7
LINK = 50e6
Weights = dict[str, torch.Tensor]
Round = Callable[[], object]


def smollm2(seed: int) -> Weights:
    attention = [(576, 576), (192, 576), (192, 576), (576, 576)]
    layer = [*attention, (1536, 576), (1536, 576), (576, 1536), (576,), (576,)]
    torch.manual_seed(seed)
    shapes = [(49152, 576), *layer * 30, (576,)]
    bits = (torch.randint(1 << 14, shape, dtype=torch.int16) for shape in shapes)
    return {str(index): tensor.view(torch.bfloat16) for index, tensor in enumerate(bits)}


def rows(weights: Weights, index: int, count: int) -> dict[str, railcast.Shard]:
    """As FSDP cuts them."""
    shards = {}
    for name, whole in weights.items():
        offset = [index * len(whole) // count, *[0] * (whole.ndim - 1)]
        shards[name] = railcast.Shard(whole.chunk(count)[index], offset, whole.shape)
    return shards


def resident(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) << 10


def report(work: str, value: float) -> None:
    os.write(1, f"{json.dumps([work, value])}\n".encode())


class Contest:
    """Rank 0 has the weights, and every other rank fills its own."""

    def __init__(self, node: railcast.Node) -> None:
        self.node, self.is_trainer, self.number = node, node.rank == 0, 0
        self.truth, self.weights = smollm2(0), smollm2(node.rank)

    def time(self, work: str, one_round: Round, prepare: Round = lambda: None) -> None:
        """A round ends when the last rank has the weights. The first two warm up."""
        times = []
        for _ in range(2 + ROUNDS):
            if not self.is_trainer:
                torch._foreach_zero_(list(self.weights.values()))
            self.number += 1
            prepare()
            dist.barrier()
            start = time.perf_counter()
            one_round()
            dist.barrier()
            times.append(time.perf_counter() - start)
        assert all(map(torch.equal, self.weights.values(), self.truth.values())), "wrong data came"
        if self.is_trainer:
            report(work, statistics.median(times[2:]) * 1e3)

    def ours(self) -> None:
        node, weights = self.node, self.weights

        def publish() -> None:
            if self.is_trainer:
                node.publish("policy", self.number, weights)

        def fetch() -> None:
            if not self.is_trainer:
                self.version = node.fetch("policy", self.number, out=weights)

        Path("/proc/self/clear_refs").write_text("5")
        before = resident("VmRSS")
        self.time("fetch", fetch, publish)
        if not self.is_trainer:
            report("memory", (resident("VmHWM") - before) / 2**20)
        self.time("publish and fetch", lambda: (publish(), fetch()))
        self.time("broadcast", lambda: node.broadcast(weights))

    def gloo(self) -> None:
        """Ranks 0 and 1 stand for a trainer that must gather its halves first."""
        pair, rank = dist.new_group([0, 1]), dist.get_rank()

        def broadcast() -> None:
            for tensor in self.weights.values():
                dist.broadcast(tensor, 0)

        def gather_and_broadcast() -> None:
            for name, tensor in self.weights.items():
                if rank < 2:
                    halves = list(tensor.chunk(2)) if rank == 0 else None
                    dist.gather(self.truth[name].chunk(2)[rank], halves, 0, pair)
                dist.broadcast(tensor, 0)

        self.time("Gloo's broadcast", broadcast)
        self.time("Gloo's gather and broadcast", gather_and_broadcast)

    def connex(self) -> None:
        from connex import rl

        rank = dist.get_rank()
        server = rl.RegistryServer(host="127.0.0.1") if self.is_trainer else None
        url = self.node.broadcast({"url": f"http://127.0.0.1:{server.port}"} if server else None)
        registry = rl.RegistryClient(url["url"])
        transport = rl.ConnexRsTransport(("bench", 0, 0, rank), "127.0.0.1", 0, "127.0.0.1")
        if self.is_trainer:
            publisher = rl.WeightPublisher(registry, transport)
            self.time("Connex", lambda: None, lambda: publisher.publish(self.weights.items()))
        else:
            subscriber = rl.WeightSubscriber(registry, transport, str(rank))

            def load(tensors: list[tuple[str, torch.Tensor]]) -> None:
                for name, tensor in tensors:
                    self.weights[name].copy_(tensor)

            self.time("Connex", lambda: subscriber.sync(load))


def run_rank(store: str, provider: str) -> None:
    rank, ranks = int(os.environ["RAILCAST_RANK"]), int(os.environ["RAILCAST_WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    with railcast.join(provider=provider) as node:
        contest = Contest(node)
        contest.ours()
        if provider == "tcp":
            contest.gloo()
            if importlib.util.find_spec("connex"):
                contest.connex()
    dist.destroy_process_group()


def compare(runs: int) -> None:
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "UCX_TLS": "tcp",
        "UCX_NET_DEVICES": "lo",
    }
    print("| Over | Readers | Beside | ms | `fetch` over that |\n|---|---|---|---|---|")
    for provider, readers in ("shm", 1), ("shm", 3), ("tcp", 1), ("tcp", 3):
        figures, memory = defaultdict(list), []
        for _ in range(runs):
            with tempfile.TemporaryDirectory() as folder:
                command = ["railcast", "launch", "-n", str(readers + 1), "--", sys.executable]
                command += [__file__, "--rank", f"{folder}/store", provider]
                output = subprocess.run(
                    command, check=True, stdout=subprocess.PIPE, env=environment
                )
            lines = [line for line in output.stdout.splitlines() if line.startswith(b'["')]
            for work, value in map(json.loads, lines):
                (memory if work == "memory" else figures[work]).append(value)
        for work, times in figures.items():
            ratios = [ours / theirs for ours, theirs in zip(figures["fetch"], times, strict=True)]
            ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {provider} | {readers} | {work} | {statistics.median(times):.0f} | {ratio} |")
        print(f"| {provider} | {readers} | A fetcher grew by {max(memory):.0f} MiB at most | | |")


def run_host() -> None:
    """Hosts 0 and 1 publish. In version 2, every fiftieth element has changed, at random."""
    with railcast.join() as node:
        is_trainer, version = node.rank < 2, None
        weights, truth = smollm2(node.rank // 2), smollm2(0)
        size = sum(tensor.nbytes for tensor in truth.values())
        for number in 1, 2:
            if is_trainer:
                node.publish("policy", number, rows(truth, node.rank, 2), ranks=[0, 1], delta=True)
            for root in range(node.world_size):
                node.broadcast({}, root)
            start, before = time.perf_counter(), received(node)
            if not is_trainer:
                version = node.fetch("policy", number, out=weights, base=version)
                seconds, share = time.perf_counter() - start, (received(node) - before) / size
                assert all(map(torch.equal, weights.values(), truth.values())), "wrong data came"
                print(
                    f"host {node.rank}, version {number}: {share:.1%} of the bytes in"
                    f" {seconds:.2f} s, as if at {size / seconds / LINK:.1%} of the link rate"
                )
            for root in range(node.world_size):
                node.broadcast({}, root)
            torch.manual_seed(number)
            for tensor in truth.values():
                tensor.view(torch.int16).add_(torch.rand(tensor.shape) < 0.02)


def received(node: railcast.Node) -> int:
    return sum(peer["bytes_received"] for peer in node.stats()["peers"])


if __name__ == "__main__":
    torch.set_num_threads(1)
    match sys.argv[1:]:
        case ["--rank", store, provider]:
            run_rank(store, provider)
        case ["--host"]:
            run_host()
        case ["shaped"]:
            hosts = Path(__file__).parent.parent / "tests/cluster/shaped-hosts"
            job = ["env", "RAILCAST_ADDR=10.77.0.1:7100", "RAILCAST_TOKEN=shaped", sys.executable]
            limits = ["-n", "6", "-r", "400mbit", "-t", "300"]
            subprocess.run([hosts, *limits, *job, __file__, "--host"], check=True)
        case arguments:
            compare(int(arguments[0]) if arguments else 5)
