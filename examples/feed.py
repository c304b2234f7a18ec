"""Trains a small model from a feed. Half the ranks prepare batches, and the others train.

railcast launch -n 4 -- python examples/feed.py
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch.utils.data import DataLoader

import railcast

SPLITS, EPOCHS = 16, 3


def batches(seed: int) -> Iterator[dict[str, np.ndarray]]:
    """Stands for reading one file: points, and whether each lies within a circle."""
    random = np.random.default_rng(seed)
    for _ in range(12):
        points = random.normal(size=(128, 2)).astype(np.float32)
        yield {"points": points, "labels": (np.hypot(*points.T) < 1.2).astype(np.int64)}


def train(node: railcast.Node, feed: railcast.feed.Feed, trainers: range) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    group = node.group(trainers)
    # Coordinated reads give every trainer the same number of steps.
    place = (trainers.index(node.rank), len(trainers))
    dataset = feed.dataset(job="train", sharding="dynamic", coordinated=place)
    for epoch in range(EPOCHS):
        hits = []
        for batch in DataLoader(dataset, batch_size=None):
            optimizer.zero_grad()
            scores = model(batch["points"])
            torch.nn.functional.cross_entropy(scores, batch["labels"]).backward()
            for weight in model.parameters():
                group.all_reduce(weight.grad, "avg")
            optimizer.step()
            hits.append((scores.argmax(1) == batch["labels"]).float().mean().item())
        print(f"rank {node.rank}, epoch {epoch}: {len(hits)} batches, {np.mean(hits):.1%} right")


def main() -> None:
    with railcast.join() as node:
        half = max(node.world_size // 2, 1)
        workers, trainers = range(half), range(half, node.world_size) or range(1)
        feed = node.feed("circle", workers)
        if node.rank in workers:
            feed.serve(range(SPLITS), batches)
        if node.rank in trainers:
            train(node, feed, trainers)
        node.barrier()  # keeps the workers here until the end


if __name__ == "__main__":
    main()
