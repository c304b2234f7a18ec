"""Moves a list of whole tensors through a region, in which each is one block."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from .. import Node, Operation, Region

_HUGE_PAGE = 2 << 20


def expose(node: Node, tensors: Sequence[torch.Tensor]) -> Region:
    """Lets peers `read` the tensors from where they lie."""
    return node.expose(_as_blocks(tensors))


def read(node: Node, handle: bytes, out: Sequence[torch.Tensor]) -> Operation[object]:
    """Starts to fill tensors that are like the exposed ones."""
    return node.iread_blocks(handle, [0], _as_blocks(out), [0])


def new(shape: torch.Size, dtype: torch.dtype, device: str) -> torch.Tensor:
    """A tensor to read into. Faulting small pages in would take as long as the transfer."""
    size = shape.numel() * dtype.itemsize
    if device != "cpu" or size < _HUGE_PAGE:
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks Linux for huge pages, and PyTorch does not.
    memory = np.empty(size + _HUGE_PAGE, np.uint8)
    start = -memory.ctypes.data % _HUGE_PAGE
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)


def _as_blocks(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    # A region cannot be without arrays.
    return [tensor.detach().unsqueeze(0) for tensor in tensors] or [torch.empty(1, 0)]
