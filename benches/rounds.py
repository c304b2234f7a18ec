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

RUNS, MIN_TURNS, SECONDS = 5, 7, 0.8
Round = Callable[[], object]


def one_run(node: railcast.Node, contestants: dict[str, Round]) -> dict[str, float]:
    """Each one's median round, in seconds. They alternate, since a machine's speed can drift."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    end, turns = time.perf_counter() + SECONDS, 0
    while node.broadcast({"more": turns < MIN_TURNS or time.perf_counter() < end})["more"]:
        for name, one_round in contestants.items():
            node.broadcast({"start": name})
            start = time.perf_counter()
            one_round()
            times[name].append(time.perf_counter() - start)
        turns += 1
    return {name: statistics.median(rounds) for name, rounds in times.items()}


def take_turns(node: railcast.Node, work: str, contestants: dict[str, Round]) -> None:
    """Has rank 0 print each run's times, for `launch` to collect."""
    for _ in range(RUNS):
        times = one_run(node, contestants)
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
