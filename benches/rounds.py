"""What the benchmarks of two Python processes share: taking turns, and a table of ratios."""

import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable

import railcast

RUNS, MIN_ROUNDS, SECONDS = 5, 5, 0.4
Round = Callable[[], object]


def median_round(node: railcast.Node, one_round: Round) -> float:
    """In seconds. Rank 0 decides how many rounds there are, after one to warm up."""
    times: list[float] = []
    while node.broadcast({"more": len(times) <= MIN_ROUNDS or sum(times[1:]) < SECONDS})["more"]:
        start = time.perf_counter()
        one_round()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def take_turns(node: railcast.Node, work: str, contestants: dict[str, Round]) -> None:
    """Has rank 0 print each run's times, for `launch` to collect."""
    for _ in range(RUNS):
        times = {name: median_round(node, one_round) for name, one_round in contestants.items()}
        if node.rank == 0:
            print(json.dumps([work, times]), flush=True)


def launch(provider: str, script: str, **variables: str) -> dict[str, list[dict[str, float]]]:
    """Runs two ranks of `script` on loopback, and returns the runs of each work."""
    command = ["railcast", "launch", "-n", "2", "--provider", provider, "--", sys.executable]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    output = subprocess.check_output([*command, script, "--rank"], env=environment, text=True)
    runs = defaultdict(list)
    for work, times in (json.loads(line) for line in output.splitlines() if line.startswith("[")):
        runs[work].append(times)
    return runs


def spread(values: list[float]) -> str:
    """The median, with the lowest and highest."""
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def milliseconds(runs: list[dict[str, float]], name: str) -> str:
    return f"{statistics.median(times[name] for times in runs) * 1e3:.1f}"


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_head(*cells: str) -> None:
    print_row(*cells)
    print("|---" * len(cells) + "|")
