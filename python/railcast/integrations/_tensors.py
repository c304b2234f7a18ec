"""Moves a list of whole tensors through a region, in which each is one block."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence

import torch

from .. import Node, Operation, Region, UnsupportedError
from .._dtypes import NAMES

_HUGE_PAGE = 2 << 20
_madvise = ctypes.CDLL(None).madvise


def can_move(tensor: torch.Tensor) -> bool:
    """Whether its elements are plain numbers in memory."""
    is_known = tensor.is_complex() or str(tensor.dtype).removeprefix("torch.") in NAMES
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_known and is_dense and tensor.device.type in ("cpu", "cuda")


def expose(node: Node, tensors: Sequence[torch.Tensor]) -> Region:
    """Lets peers `read` the tensors from where they lie."""
    if not all(map(can_move, tensors)):
        raise UnsupportedError("railcast moves no sparse, nested, quantized or meta tensors")
    return node.expose(_as_blocks([tensor.resolve_conj().resolve_neg() for tensor in tensors]))


def read(node: Node, handle: bytes, out: Sequence[torch.Tensor]) -> Operation[object]:
    """Starts to fill tensors that are like the exposed ones."""
    return node.iread_blocks(handle, [0], _as_blocks(out), [0])


def new(shape: torch.Size, dtype: torch.dtype, device: str) -> torch.Tensor:
    """A tensor to read into. Faulting small pages in would take as long as the transfer."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start, before = divmod(tensor.data_ptr(), mmap.PAGESIZE)
        pages = ctypes.c_void_p(start * mmap.PAGESIZE), ctypes.c_size_t(before + tensor.nbytes)
        _madvise(*pages, mmap.MADV_HUGEPAGE)
    return tensor


def _as_blocks(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    plain = (tensor.detach() for tensor in tensors)
    blocks = [(torch.view_as_real(it) if it.is_complex() else it).unsqueeze(0) for it in plain]
    # A region cannot be without arrays.
    return blocks or [torch.empty(1, 0)]
