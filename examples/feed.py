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


def average_gradients(node: railcast.Node, model: torch.nn.Module, trainers: range) -> None:
    others = [rank for rank in trainers if rank != node.rank]
    for name, weight in model.named_parameters():
        sends = [node.isend(rank, name, weight.grad) for rank in others]
        total = sum(node.recv(rank, name) for rank in others) + weight.grad
        for send in sends:
            send.wait()
        weight.grad = total / len(trainers)


def train(node: railcast.Node, feed: railcast.feed.Feed, trainers: range) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    # Coordinated reads give every trainer the same number of steps.
    place = (trainers.index(node.rank), len(trainers))
    dataset = feed.dataset(job="train", sharding="dynamic", coordinated=place)
    for epoch in range(EPOCHS):
        hits = []
        for batch in DataLoader(dataset, batch_size=None):
            optimizer.zero_grad()
            scores = model(batch["points"])
            torch.nn.functional.cross_entropy(scores, batch["labels"]).backward()
            average_gradients(node, model, trainers)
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
        # A broadcast's root waits for every rank, so two keep the workers here until the end.
        for _ in range(2):
            node.broadcast({})


if __name__ == "__main__":
    main()
