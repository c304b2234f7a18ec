"""Takes a training state apart into its tensors and a pickle of the rest, and puts it together."""

from __future__ import annotations

import bisect
import io
import pickle
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree

from . import _tensors

# A region has no more. Any others are pickled.
_MAX_TENSORS = 65_536


def claim(tensor: torch.Tensor, taken: list[tuple[int, int]]) -> bool:
    """Adds its bytes to those sorted ranges, unless its elements overlap them or each other."""
    in_order = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
    if not in_order.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        return False
    ours = start, end = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    at = bisect.bisect(taken, ours)
    if any(first < end and start < last for first, last in taken[max(at - 1, 0) : at + 1]):
        return False
    taken.insert(at, ours)
    return True


class Description(NamedTuple):
    path: str
    shape: torch.Size
    dtype: torch.dtype
    device: str


def describe(tensors: list[torch.Tensor], state: Any) -> list[Description]:
    """A tensor within an object of the user's has no path."""
    paths = {_view(tensor): path for path, tensor in by_path(state).items()}
    return [
        Description(paths.get(_view(it), ""), it.shape, it.dtype, it.device.type) for it in tensors
    ]


def by_path(state: Any) -> dict[str, torch.Tensor]:
    tensors = {}
    for path, leaf in _pytree.tree_leaves_with_path(state):
        local = leaf._local_tensor if isinstance(leaf, DTensor) else leaf
        if _is_plain(local.data if type(local) is torch.nn.Parameter else local):
            tensors[_pytree.keystr(path)] = local
    return tensors


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and _tensors.can_move(value)


def _view(tensor: torch.Tensor) -> object:
    """The same for weights that are tied."""
    layout = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.data_ptr(), layout


class Pickler(pickle.Pickler):
    """Pickles a state without its tensors, and lists each of those once."""

    def __init__(self, state: Any) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[object, int] = {}
        self.dump(state)

    def persistent_id(self, value: Any) -> int | None:
        # A parameter or a DTensor leads here again, with the plain tensor that it wraps.
        if not _is_plain(value) or len(self.tensors) == _MAX_TENSORS:
            return None
        number = self._numbers.setdefault(_view(value), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(value)
        return number


class Unpickler(pickle.Unpickler):
    def __init__(self, state: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(state))
        self._tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensors[number]
