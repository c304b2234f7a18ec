"""Moves a list of whole tensors through a region, in which each is one block."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import Node, Operation, Region

# Below this, a mapping of the pool's costs more than the page faults that it saves.
_POOLED_BYTES = 1 << 20


def expose(node: Node, tensors: Sequence[torch.Tensor]) -> Region:
    """Lets peers `read` the tensors from where they lie."""
    return node.expose(_as_blocks(tensors))


def read(node: Node, handle: bytes, out: Sequence[torch.Tensor]) -> Operation[object]:
    """Starts to fill tensors that are like the exposed ones."""
    return node.iread_blocks(handle, [0], _as_blocks(out), [0])


def new(node: Node, shape: torch.Size, dtype: torch.dtype, device: str) -> torch.Tensor:
    """A tensor to read into."""
    if device == "cpu" and shape.numel() * dtype.itemsize >= _POOLED_BYTES:
        return node.alloc(shape, dtype)
    return torch.empty(shape, dtype=dtype, device=device)


def _as_blocks(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    # A region cannot be without arrays.
    return [tensor.detach().unsqueeze(0) for tensor in tensors] or [torch.empty(1, 0)]
