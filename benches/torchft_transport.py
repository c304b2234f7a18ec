"""Restores a model and its optimizer in another process, by railcast and by torchft's HTTP
transport in turn.

    python benches/torchft_transport.py

Needs torchft, and railcast installed from a release build. A round lasts from `send_checkpoint`
until `recv_checkpoint` has returned.
"""

import multiprocessing
import statistics
import time
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any

import torch
from torchft.checkpointing import HTTPTransport

from railcast.integrations.torchft import Transport

ROUNDS, TIMEOUT = 7, timedelta(seconds=60)


def new_state(value: float) -> dict[str, Any]:
    """403 MB in 288 tensors."""
    shapes = [(1024, 1024), (1024,), (1024,)] * 32
    parts = "weights", "first moments", "second moments"
    return {part: [torch.full(shape, value) for shape in shapes] for part in parts}


def contestants(state: dict[str, Any]) -> dict[str, Any]:
    transports = {"HTTP": HTTPTransport(TIMEOUT, num_chunks=0)}
    for provider in "tcp", "shm":
        transports[provider] = Transport(provider=provider)
        transports[f"{provider}, in place"] = Transport(lambda: state, provider=provider)
    return transports


def serve(pipe: Connection) -> None:
    state = new_state(1.0)
    transports = contestants(state)
    for name, step in iter(pipe.recv, None):
        transports[name].send_checkpoint([1], step, state, TIMEOUT)
        pipe.send(transports[name].metadata())
        pipe.recv()
        transports[name].disallow_checkpoint()


def main() -> None:
    pipe, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=[theirs], daemon=True).start()
    transports = contestants(new_state(0.0))
    times: dict[str, list[float]] = {name: [] for name in transports}
    for step in range(1 + ROUNDS):
        for name, transport in transports.items():
            start = time.perf_counter()
            pipe.send((name, step))
            got = transport.recv_checkpoint(0, pipe.recv(), step, TIMEOUT)
            if step > 0:
                times[name].append(time.perf_counter() - start)
            pipe.send("done")
            assert all(tensor.all() for tensors in got.values() for tensor in tensors)
            del got
    pipe.send(None)
    for name, seconds in times.items():
        ratios = sorted(http / ours for http, ours in zip(times["HTTP"], seconds, strict=True))
        print(
            f"{name}: {statistics.median(seconds) * 1e3:.0f} ms,"
            f" {statistics.median(ratios):.2f} times as fast ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        )


if __name__ == "__main__":
    main()
