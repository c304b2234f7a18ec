"""Runs railcast and its peers in turn, and writes a table and a chart of the medians.

A virtual machine's cores can be moved further apart or closer at any time, which changes figures
more than contestants differ. So a ratio compares only runs during which they were equally far.

`./dev compare` installs what this needs, and calls it.
"""

import argparse
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import TextIO

import matplotlib.pyplot as plt

RUN = Path(__file__).parent / "peers" / "run"
MIB = 1 << 20
FEWEST_PAIRS = 5

OURS = {"shm": "railcast-shm", "tcp": "railcast-tcp"}
PEERS = {
    "shm": ["mpi-shm", "mpi5-shm", "nixl-shm"],
    "tcp": ["mpi-tcp", "mpi-ofi", "mpi5-tcp", "mpi5-ofi", "gloo-tcp", "nixl-tcp", "mooncake-tcp"],
}
BARE = "ofi-tcp"
NEWER, NEWER_BARE = "railcast2-tcp", "ofi2-tcp"
ALLOC = {"shm": "alloc-shm", "tcp": "alloc-tcp"}
ORDER = [
    *[ALLOC["shm"], OURS["shm"], *PEERS["shm"]],
    *[NEWER_BARE, NEWER, ALLOC["tcp"], BARE, OURS["tcp"], *PEERS["tcp"]],
]
COLOURS = {"railcast": "#d9480f", "alloc": "#ffc078"}
NAMES = {
    "railcast": "railcast",
    "alloc": "railcast, from alloc",
    "mpi": "Open MPI 4",
    "mpi5": "Open MPI 5",
    "gloo": "Gloo",
    "nixl": "NIXL",
    "mooncake": "Mooncake",
    "ofi": "bare libfabric",
}


@dataclass(frozen=True)
class Workload:
    name: str
    bytes: int
    title: str
    scale: float = 1
    is_cost: bool = False


WORKLOADS = [
    Workload("latency", 8, "8 bytes one way, µs", is_cost=True),
    Workload("rate", 4096, "4 KiB messages, thousands a second", scale=1e-3),
    Workload("bandwidth", MIB, "1 MiB, GB/s"),
    Workload("bandwidth", 64 * MIB, "64 MiB, GB/s"),
    Workload("pages", 32 * MIB, "1,024 pages of 32 KiB, GB/s"),
    Workload("broadcast", 64 * MIB, "64 MiB to 3 ranks, GB/s"),
]


@dataclass(frozen=True)
class Run:
    value: float
    distances: list[float]
    """Between the cores, before and after."""

    def is_like(self, other: "Run") -> bool:
        distances = self.distances + other.distances
        return max(distances) < 2 * min(distances)


@dataclass(frozen=True)
class Figure:
    contestant: str
    runs: list[Run]
    scale: float

    @property
    def values(self) -> list[float]:
        return [run.value * self.scale for run in self.runs]

    def over(self, other: "Figure") -> "Ratio":
        """The median ratio of all pairs of like runs or, if those are too few, of all pairs."""
        pairs = list(product(self.runs, other.runs))
        like = [(a, b) for a, b in pairs if a.is_like(b)]
        is_sure = len(like) >= FEWEST_PAIRS
        median = statistics.median(a.value / b.value for a, b in (like if is_sure else pairs))
        return Ratio(median, other, is_sure)

    @property
    def name(self) -> str:
        program, transport = self.contestant.rsplit("-", 1)
        return NAMES[program] + (" on libfabric" if transport == "ofi" else "")

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    def __str__(self) -> str:
        return f"{short(self.median)} ({short(min(self.values))} to {short(max(self.values))})"


def short(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:.2f}"


@dataclass(frozen=True)
class Ratio:
    value: float
    to: Figure
    is_of_like_runs: bool

    def __str__(self) -> str:
        return f"{self.value:.2f}" + ("" if self.is_of_like_runs else "?")


class Results:
    def __init__(self, log: Path) -> None:
        self.runs: dict[tuple[str, str, int], list[Run]] = defaultdict(list)
        for line in map(json.loads, log.read_text().splitlines()):
            run = Run(line["value"], line["distances"])
            self.runs[line["contestant"], line["workload"], line["bytes"]].append(run)

    def ranked(self, contestants: list[str], workload: Workload) -> list[Figure]:
        """The figures of those that can do the workload, the best median first."""
        runs = {name: self.runs[name, workload.name, workload.bytes] for name in contestants}
        figures = [Figure(name, runs[name], workload.scale) for name in runs if runs[name]]
        return sorted(figures, key=lambda figure: figure.median, reverse=not workload.is_cost)

    def worst_ratio(self, ours: str, theirs: list[str], workload: Workload) -> Ratio | None:
        """Our ratio to whichever of them makes it worst."""
        pairs = product(self.ranked([ours], workload), self.ranked(theirs, workload))
        ratios = [a.over(b) for a, b in pairs]
        return (max if workload.is_cost else min)(ratios, key=attrgetter("value"), default=None)


def distance() -> float:
    return float(subprocess.check_output([RUN, "distance"]))


def measure(contestant: str, out: TextIO) -> bool:
    """Logs one run of each workload, and says whether all went well."""
    before = distance()
    with subprocess.Popen([RUN, contestant], stdout=subprocess.PIPE) as job:
        for line in job.stdout or []:
            if line.startswith(b"{"):
                # This disturbs only the next workload's warm-up.
                after = distance()
                labels = {"contestant": contestant, "distances": [before, after]}
                print(json.dumps(labels | json.loads(line)), file=out, flush=True)
                before = after
    return job.returncode == 0


def row(results: Results, over: str, workload: Workload) -> list[str]:
    def ratio(ours: str, theirs: list[str]) -> str:
        return str(results.worst_ratio(ours, theirs, workload) or "")

    worst = results.worst_ratio(OURS[over], PEERS[over], workload)
    if not worst:
        return [over, workload.title, "no runs"]
    cells = [over, workload.title, str(results.ranked([OURS[over]], workload)[0])]
    cells += [f"{worst.to.name}: {worst.to}", str(worst)]
    cells += [" ".join(map(str, results.ranked([ALLOC[over]], workload)))]
    cells += [ratio(ALLOC[over], PEERS[over])]
    if over == "shm":
        return [*cells, "", "", ""]
    newer = [ratio(NEWER, PEERS[over]), ratio(NEWER, [NEWER_BARE])]
    return [*cells, ratio(OURS[over], [BARE]), *newer]


def table(results: Results) -> str:
    head = ["Over", "Workload", "railcast", "Best peer", "To best"]
    head += ["From `alloc`", "To best", "To bare", "On 2.6: to best", "to bare"]
    rows = [head, ["---"] * len(head)]
    rows += [row(results, over, workload) for over in OURS for workload in WORKLOADS]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in rows)


def chart(results: Results, path: Path) -> None:
    plt.rcParams.update({"font.size": 8, "svg.fonttype": "none", "svg.hashsalt": "railcast"})
    canvas, grid = plt.subplots(len(WORKLOADS), 2, figsize=(11, 10), layout="constrained")
    for workload, pair in zip(WORKLOADS, grid, strict=True):
        for over, axes in zip(OURS, pair, strict=True):
            contestants = [
                OURS[over],
                ALLOC[over],
                *PEERS[over],
                *([BARE] if over == "tcp" else []),
            ]
            for figure in reversed(results.ranked(contestants, workload)):
                spread = [
                    [figure.median - min(figure.values)],
                    [max(figure.values) - figure.median],
                ]
                colour = COLOURS.get(figure.contestant.rsplit("-", 1)[0], "#adb5bd")
                bar = axes.barh(figure.name, figure.median, xerr=spread, color=colour)
                axes.bar_label(bar, [short(figure.median)], padding=3)
            where = "Within a host" if over == "shm" else "Over tcp"
            better = " (less is better)" if workload.is_cost else ""
            axes.set_title(f"{where}: {workload.title}{better}", loc="left", fontweight="bold")
            axes.spines[["top", "right", "bottom"]].set_visible(False)
            axes.set_xticks([])
            axes.margins(x=0.12)
    canvas.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev compare", description=__doc__)
    parser.add_argument("--runs", type=int, default=7, help="with 0, draws the last results again")
    parser.add_argument("--out", type=Path, default=Path("target/compare"), help="a directory")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    log = args.out / "results.jsonl"
    failures = []
    if args.runs > 0:
        with log.open("w") as out:
            for run, contestant in product(range(1, args.runs + 1), ORDER):
                print(f"run {run} of {args.runs}: {contestant}", file=sys.stderr)
                failures += [] if measure(contestant, out) else [contestant]
    results = Results(log)
    (args.out / "table.md").write_text(table(results))
    chart(results, args.out / "chart.svg")
    print(table(results), end="")
    print(f"The table, the chart and every measurement are in {args.out}.", file=sys.stderr)
    if failures:
        sys.exit(f"The figures lack these runs, which failed: {', '.join(failures)}")


if __name__ == "__main__":
    main()
