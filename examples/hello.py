"""Rank 0 broadcasts some weights, and every other rank answers with a number.

railcast launch -n 4 -- python examples/hello.py
"""

import numpy as np

import railcast

with railcast.join() as node:
    weights = node.broadcast({"w": np.ones((1024, 1024), np.float32)} if node.rank == 0 else None)
    if node.rank > 0:
        node.send(0, "loss", weights["w"].mean() / node.rank)
    else:
        for peer in range(1, node.world_size):
            print(f"rank {peer} has a loss of {node.recv(peer, 'loss'):.2f}")
