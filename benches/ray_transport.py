"""128 MiB from one Ray actor to another, by railcast and by Ray's object store in turn.

    python benches/ray_transport.py
    tests/cluster/shaped-hosts -1 -n 2 -r 10gbit python benches/ray_transport.py shaped

Needs Ray, torch, and railcast installed from a release build. A round lasts from calling the source
until the reader has the tensor and has summed it, so that no page is left to be mapped.
"""

import os
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np
import ray
import torch

import railcast.integrations.ray

BYTES, WARM_UP, ROUNDS = 128 << 20, 2, 11
HEAD = "10.77.0.1:6379"
os.environ.update(RAY_USAGE_STATS_ENABLED="0", OMP_NUM_THREADS="1")
railcast.integrations.ray.register()


@ray.remote(num_cpus=0)
class Actor:
    def __init__(self) -> None:
        self.tensor = torch.ones(BYTES // 8, dtype=torch.int64)

    @ray.method(tensor_transport="railcast")
    def by_railcast(self) -> torch.Tensor:
        return self.tensor

    def by_store(self) -> torch.Tensor:
        return self.tensor

    def by_store_as_numpy(self) -> Any:
        """Ray's best case, in which the reader makes no copy."""
        return self.tensor.numpy()

    def total(self, tensor: Any) -> int:
        return int(np.asarray(tensor).sum())


def compare(source: Any, reader: Any) -> None:
    def milliseconds(method: Any) -> float:
        start = time.perf_counter()
        assert ray.get(reader.total.remote(method.remote())) == BYTES // 8
        return (time.perf_counter() - start) * 1e3

    names = "by_railcast", "by_store", "by_store_as_numpy"
    rounds = [
        {name: milliseconds(getattr(source, name)) for name in names}
        for _ in range(WARM_UP + ROUNDS)
    ][WARM_UP:]
    for name in names:
        ratios = sorted(times[name] / times["by_railcast"] for times in rounds)
        print(
            f"{name}: {statistics.median(times[name] for times in rounds):.0f} ms,"
            f" {statistics.median(ratios):.2f} times as long ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


def start_shaped_cluster() -> None:
    """Its processes end with the namespaces."""
    os.environ.update(RAILCAST_TOKEN="shaped", RAY_AUTH_MODE="disabled")
    for host, role in enumerate(["--head --include-dashboard=false", f"--address={HEAD}"]):
        start = f"{sys.executable} -m ray.scripts.scripts start {role} --num-cpus=1"
        start += f" --node-ip-address=10.77.0.{host + 1} --object-store-memory={1 << 30}"
        subprocess.run(["ip", "netns", "exec", f"host{host}", *start.split()], check=True)
    subprocess.run(["ip", "netns", "exec", "host0", sys.executable, __file__, "driver"], check=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["shaped"]:
        start_shaped_cluster()
    elif sys.argv[1:] == ["driver"]:
        ray.init(HEAD, _node_ip_address="10.77.0.1")
        hosts = [{f"node:10.77.0.{host}": 0.01} for host in (1, 2)]
        compare(*(Actor.options(resources=host).remote() for host in hosts))
    else:
        ray.init(num_cpus=1, include_dashboard=False, object_store_memory=1 << 30)
        compare(Actor.remote(), Actor.remote())
