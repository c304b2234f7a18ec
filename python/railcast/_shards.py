"""Parts of tensors: those that a caller describes, and those that a DTensor has."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from ._errors import InvalidError, UnsupportedError

Indices = tuple[int, ...]
Ranges = tuple[range, ...]
"""The indices along one axis that a rank has, in the order in which it has them."""


class Shard:
    """Says that `array` is the box of a whole tensor whose first element is at `offset`.

    A publisher also gives the whole tensor's `shape`. If a fetcher does, it is checked.
    """

    __slots__ = ("array", "offset", "shape")

    def __init__(
        self, array: Any, offset: Iterable[int], shape: Iterable[int] | None = None
    ) -> None:
        self.array = array
        self.offset = _indices(offset, "offset")
        self.shape = None if shape is None else _indices(shape, "shape")

    def __repr__(self) -> str:
        return f"<railcast.Shard at {self.offset}{f' of {self.shape}' if self.shape else ''}>"


def is_list_of_shards(value: object) -> bool:
    """Whether it stands for several parts of one tensor."""
    return isinstance(value, list | tuple) and any(isinstance(it, Shard) for it in value[:1])


def is_dtensor(value: object) -> bool:
    """It cannot be one unless the program has imported their module."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def shards_of(leaf: Any) -> Sequence[Shard] | None:
    """The parts that a leaf stands for, unless it is a whole array."""
    if isinstance(leaf, Shard):
        return [leaf]
    if is_list_of_shards(leaf):
        if not all(isinstance(item, Shard) for item in leaf):
            raise UnsupportedError("a list of shards has something that is not a Shard")
        return list(leaf)
    return _shards_of_dtensor(leaf) if is_dtensor(leaf) else None


def _indices(numbers: Iterable[int], what: str) -> Indices:
    try:
        indices = tuple(operator.index(number) for number in numbers)
    except TypeError:
        raise InvalidError(f"a shard's {what} needs an integer for each axis") from None
    if not all(0 <= index < 2**63 for index in indices):
        raise InvalidError(f"a shard cannot have the {what} {indices}")
    return indices


def _shards_of_dtensor(tensor: Any) -> list[Shard]:
    mesh, shape = tensor.device_mesh, tuple(tensor.shape)
    for placement in tensor.placements:
        if not (placement.is_replicate() or hasattr(placement, "dim")):
            raise UnsupportedError(
                f"a DTensor with the placement {placement!r} has no finished values;"
                " redistribute it to Shard or Replicate first"
            )
    if (coordinate := mesh.get_coordinate()) is None:
        return []
    with sys.modules["torch"].no_grad():
        local = tensor.to_local()
    if type(local).__name__ == "AsyncCollectiveTensor":
        local = local.wait()
    axes = _local_ranges(shape, tensor.placements, mesh.shape, tuple(coordinate), local.shape)
    if local.numel() == 0:
        sizes = [sum(map(len, ranges)) for ranges in axes]
        return [Shard(local.new_empty(sizes), [0] * len(shape), shape)]
    shards = []
    for box in itertools.product(*(_with_starts(ranges) for ranges in axes)):
        part = local
        for axis, (start, indices) in enumerate(box):
            if len(indices) < part.shape[axis]:
                part = part.detach().narrow(axis, start, len(indices))
        shards.append(Shard(part, [indices.start for _, indices in box], shape))
    return shards


def _with_starts(ranges: Ranges) -> list[tuple[int, range]]:
    """Each with where it starts in the local tensor."""
    return list(zip(itertools.accumulate(map(len, ranges), initial=0), ranges, strict=False))


@functools.lru_cache(maxsize=4096)
def _local_ranges(
    shape: Indices, placements: tuple[Any, ...], mesh: Indices, at: Indices, local: Indices
) -> list[Ranges]:
    """The indices along each axis of the rank `at` a place in the mesh."""
    if math.prod(local) > 0 and len(local) != len(shape):
        raise _unclear(shape, placements, local)
    axes = []
    for axis, size in enumerate(shape):
        cuts = [
            (getattr(placement, "split_factor", 1), count, index)
            for placement, count, index in zip(placements, mesh, at, strict=True)
            if not placement.is_replicate() and placement.dim % len(shape) == axis
        ]
        readings = {_cut(size, cuts), _cut(size, _in_order_made(cuts))}
        if math.prod(local) > 0:
            readings = {it for it in readings if sum(map(len, it)) == local[axis]}
        elif () in readings:
            readings = {()}
        if not readings or (len(readings) > 1 and math.prod(local) > 0):
            raise _unclear(shape, placements, local)
        axes.append(readings.pop())
    if math.prod(local) == 0 and all(axes):
        raise _unclear(shape, placements, local)
    return axes


def _unclear(shape: Indices, placements: tuple[Any, ...], local: Indices) -> UnsupportedError:
    return UnsupportedError(
        f"the placements {placements} of a DTensor of shape {shape} do not say where its local"
        f" tensor of shape {tuple(local)} lies; pass a railcast.Shard"
    )


def _in_order_made(cuts: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    """FSDP2 cuts what tensor parallelism has cut, and calls that a strided cut before the other.

    The two come to the same unless the shards are uneven.
    """
    ordered: list[tuple[int, int, int]] = []
    for split, count, index in reversed(cuts):
        earlier = list(itertools.accumulate((it[1] for it in ordered), operator.mul, initial=1))
        if split not in earlier:
            return cuts
        ordered.insert(earlier.index(split), (1, count, index))
    return ordered


def _cut(size: int, cuts: list[tuple[int, int, int]]) -> Ranges:
    """Each cut splits what is left, and takes one of `count` chunks from each split."""
    ranges: Ranges = (range(size),) if size else ()
    for split, count, index in cuts:
        positions = range(sum(map(len, ranges)))
        kept = [chunk(chunk(positions, split, part), count, index) for part in range(split)]
        parts = [
            indices[max(keep.start - start, 0) : max(keep.stop - start, 0)]
            for keep in kept
            for start, indices in _with_starts(ranges)
        ]
        ranges = _joined(parts)
    return ranges


def chunk(whole: range, count: int, index: int) -> range:
    """As `torch.chunk`, with empty ones at the end."""
    size = -(-len(whole) // count)
    return whole[index * size : (index + 1) * size]


def _joined(parts: list[range]) -> Ranges:
    joined: list[range] = []
    for part in filter(None, parts):
        if joined and joined[-1].stop == part.start:
            joined[-1] = range(joined[-1].start, part.stop)
        else:
            joined.append(part)
    return tuple(joined)
