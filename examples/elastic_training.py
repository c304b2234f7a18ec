"""Data-parallel training in which each rank in turn is killed, and restored from a live one.

    python examples/elastic_training.py

That starts three ranks, and starts each again when it dies. At the end, every rank compares its
weights with those of a run in which nothing died.
"""

import os
import secrets
import signal
import socket
import subprocess
import sys
import time
from typing import Any

import numpy as np

import railcast

RANKS, STEPS = 3, 20
DIES_AT = {0: 5, 1: 10, 2: 15}

State = dict[str, Any]


def new_state() -> State:
    return {"step": 0, "weights": np.zeros(1000), "momentum": np.zeros(1000)}


def gradient(state: State, rank: int) -> np.ndarray:
    batch = np.random.default_rng([state["step"], rank]).random(1000)
    return state["weights"] - batch


def update(state: State, gradients: list[np.ndarray]) -> None:
    state["momentum"] = 0.9 * state["momentum"] + np.mean(gradients, axis=0)
    state["weights"] = state["weights"] - 0.1 * state["momentum"]
    state["step"] += 1


def exchange(node: railcast.Node, peer: int, state: State, ours: np.ndarray) -> np.ndarray:
    """Returns the peer's gradient. If the peer is lost, it restores its successor."""
    while True:
        try:
            node.send(peer, "gradient", ours, step=state["step"])
            return node.recv(peer, "gradient", step=state["step"])
        except railcast.PeerLostError:
            while node.next_arrival() != peer:
                pass
            if node.rank == donor(peer):
                node.send(peer, "state", state)


def donor(rank: int) -> int:
    """The lowest other rank, which waits for nobody else first."""
    return 1 if rank == 0 else 0


def train(is_restarted: bool) -> None:
    with railcast.join(elastic=True) as node:
        state = node.recv(donor(node.rank), "state") if is_restarted else new_state()
        if is_restarted:
            print(f"rank {node.rank} goes on from step {state['step']}", flush=True)
        while state["step"] < STEPS:
            if state["step"] == DIES_AT[node.rank] and not is_restarted:
                # It dies between two steps, once the others have had time to finish the first.
                time.sleep(0.3)
                os.kill(os.getpid(), signal.SIGKILL)
            ours = gradient(state, node.rank)
            gradients = [
                ours if rank == node.rank else exchange(node, rank, state, ours)
                for rank in range(RANKS)
            ]
            update(state, gradients)

    undisturbed = new_state()
    for _ in range(STEPS):
        update(undisturbed, [gradient(undisturbed, rank) for rank in range(RANKS)])
    assert np.array_equal(state["weights"], undisturbed["weights"])
    print(f"rank {node.rank} has the weights of an undisturbed run", flush=True)


def run_everything() -> int:
    with socket.create_server(("127.0.0.1", 0)) as unused:
        os.environ["RAILCAST_ADDR"] = f"127.0.0.1:{unused.getsockname()[1]}"
    os.environ.update(RAILCAST_TOKEN=secrets.token_hex(16), RAILCAST_WORLD_SIZE=str(RANKS))

    def launch(rank: int, how: str) -> subprocess.Popen[bytes]:
        environment = {**os.environ, "RAILCAST_RANK": str(rank)}
        return subprocess.Popen([sys.executable, __file__, how], env=environment)

    ranks = [launch(rank, "first") for rank in range(RANKS)]
    try:
        while (statuses := [process.poll() for process in ranks]) != [0] * RANKS:
            for rank, status in enumerate(statuses):
                if status == -signal.SIGKILL:
                    ranks[rank] = launch(rank, "again")
                elif status:
                    return status
            time.sleep(0.05)
        return 0
    finally:
        for process in ranks:
            process.kill()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        sys.exit(run_everything())
    train(is_restarted=sys.argv[1] == "again")
