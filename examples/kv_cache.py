"""A decode rank reads a request's KV cache from a prefill rank, in one call for all layers.

    railcast launch -n 2 -- python examples/kv_cache.py

It does so twice: with all the heads, and with half of them, as one of twice as many
tensor-parallel ranks would.
"""

import random
import time

import numpy as np
import torch

import railcast

PREFILL, DECODE = 0, 1
LAYERS, BLOCKS, HEADS, BLOCK_TOKENS, HEAD_SIZE = 24, 256, 8, 16, 128
REQUEST_TOKENS = 2000
SHARES = {"equal heads": range(HEADS), "halved heads": range(HEADS // 2, HEADS)}


def new_cache(heads: int) -> list[torch.Tensor]:
    """Keys and values for each layer. The first axis counts blocks."""
    shape = (BLOCKS, heads, BLOCK_TOKENS, HEAD_SIZE)
    return [torch.zeros(shape, dtype=torch.bfloat16) for _ in range(2 * LAYERS)]


def free_blocks(rank: int) -> list[int]:
    """As scattered as those of a server that has run for a while."""
    return random.Random(rank).sample(range(BLOCKS), REQUEST_TOKENS // BLOCK_TOKENS)


def attend(array: int) -> torch.Tensor:
    """Stands for the model: what it computes for the request, in one array of the cache."""
    shape = (REQUEST_TOKENS // BLOCK_TOKENS, HEADS, BLOCK_TOKENS, HEAD_SIZE)
    return torch.rand(shape, generator=torch.Generator().manual_seed(array)).bfloat16()


def is_whole(cache: list[torch.Tensor], blocks: list[int], heads: range) -> bool:
    """Whether those blocks have those heads of the request."""
    return all(array[blocks].equal(attend(n)[:, heads]) for n, array in enumerate(cache))


def prefill(node: railcast.Node) -> None:
    cache, blocks = new_cache(HEADS), free_blocks(PREFILL)
    with node.expose(cache) as region:
        for number, array in enumerate(cache):
            array[blocks] = attend(number)
        for _ in SHARES:
            node.send(DECODE, "request", {"cache": region.handle, "blocks": blocks})
            # The blocks are read with no call of ours. This says that they can be used again.
            node.recv(DECODE, "done")


def decode(node: railcast.Node) -> None:
    for name, heads in SHARES.items():
        cache, blocks = new_cache(len(heads)), free_blocks(DECODE)
        request = node.recv(PREFILL, "request")
        start = time.perf_counter()
        node.read_blocks(
            request["cache"],
            remote=request["blocks"],
            out=cache,
            local=blocks,
            part=np.s_[heads.start : heads.stop],
            notify=("done", b"request 1"),
        )
        seconds = time.perf_counter() - start
        assert is_whole(cache, blocks, heads)
        megabytes = sum(array[0].nbytes for array in cache) * len(blocks) / 1e6
        print(f"{name}: {REQUEST_TOKENS} tokens, {megabytes:.0f} MB, in {seconds * 1e3:.0f} ms")


if __name__ == "__main__":
    with railcast.join() as node:
        if node.rank == PREFILL:
            prefill(node)
        elif node.rank == DECODE:
            decode(node)
