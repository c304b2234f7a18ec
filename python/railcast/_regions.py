"""Regions: memory that peers read and write in pages or blocks, with no call by its owner."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from . import _arrays, _native
from ._arrays import Array, View
from ._errors import InvalidError, UnsupportedError
from ._operation import Timeout

Pages = Sequence[tuple[int, int, int]] | np.ndarray[Any, Any]
"""Rows of a local offset, a remote offset and a length, all in bytes."""

Numbers = Sequence[int] | np.ndarray[Any, Any]
"""Block numbers. A PyTorch tensor will do too."""

Index = slice | int | EllipsisType
Part = Index | tuple[Index, ...] | None
"""A slice of one block, as `numpy.s_` writes it."""

Notification = tuple[str, Array] | None
Target = tuple[bytes, tuple[str, int | None, View] | None]
Cuts = list[tuple[int, int, int, int]]
BlockList = tuple[list[int], list[int], Cuts]


class Region:
    """Arrays that peers use through `handle`, until it is revoked or a `with` block is left."""

    handle: bytes
    """What a peer needs in order to use the region. `Node.send` can carry it."""

    def __init__(
        self, native: _native.Region, keeper: set[object], checks: list[Callable[[], None]]
    ) -> None:
        self._native, self.handle, self._keeper = native, native.handle, keeper
        self._checks = checks

    def revoke(self, timeout: Timeout = None) -> None:
        """Makes the handle stale and waits for the batches under way.

        A timeout fails those. However this ends, no peer uses the arrays afterwards.
        """
        self._keeper.discard(self._native)
        if revocation := self._native.revoke():
            revocation.wait(timeout)
        while self._checks:
            self._checks.pop()()

    def __enter__(self) -> Region:
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()


def target(handle: bytes, notify: Notification, step: int | None) -> Target:
    """Where a batch goes, as the native module takes it."""
    if notify is None:
        return _as_bytes(handle), None
    if not (isinstance(notify, tuple | list) and len(notify) == 2 and isinstance(notify[0], str)):
        raise InvalidError('`notify` must be a key and an array, such as ("done", b"42")')
    if isinstance(notify[1], str | int):
        raise UnsupportedError(f"`notify` carries bytes or an array, and not {notify[1]!r}")
    return _as_bytes(handle), (notify[0], step, _arrays.source(notify[1]))


def _as_bytes(handle: bytes) -> bytes:
    if isinstance(handle, str | int | Region) or handle is None:
        raise InvalidError(f"a region's `handle` is bytes, not {type(handle).__name__}")
    return bytes(handle)


def as_list(arrays: Array | Sequence[Array]) -> list[Array]:
    """A region's arrays, of which there may be only one."""
    return list(arrays) if isinstance(arrays, list | tuple) else [arrays]


def rows(pages: Pages) -> View:
    """The pages as rows of `uint64`."""
    # NumPy takes several times as long over a list of tuples.
    packed = _native.pack_rows(pages) if isinstance(pages, list) else None
    table = _naturals(pages if packed is None else np.frombuffer(packed, np.int64).reshape(-1, 3))
    if table is None or (table.size and table.shape[1:] != (3,)):
        raise InvalidError(
            "pages must be rows of three whole numbers, none below 0: local, remote and length"
        )
    return _arrays.source(np.require(table, np.int64, ["C", "A"]).view(np.uint64))


def blocks(handle: bytes, remote: Numbers, local: Numbers, part: Part) -> BlockList:
    """A batch of blocks as the native module takes it."""
    ours, theirs = _numbers(local, "local"), _numbers(remote, "remote")
    if len(ours) != len(theirs):
        raise InvalidError(f"`remote` has {len(theirs)} blocks, and `local` has {len(ours)}")
    if part is None:
        return ours, theirs, []
    cuts, *others = (_cuts(part, shape[1:]) for shape in _native.region_shapes(_as_bytes(handle)))
    if any(other != cuts for other in others):
        raise InvalidError(
            "`part` means different indices in the region's arrays, whose shapes differ;"
            " give bounds that all have, counted from the start, and no `...` before them"
        )
    return ours, theirs, cuts


def _numbers(numbers: Numbers, name: str) -> list[int]:
    array = _naturals(numbers.tolist() if hasattr(numbers, "tolist") else numbers)
    if array is None or array.ndim != 1:
        raise InvalidError(f"`{name}` must be a flat list of block numbers, none below 0")
    whole: list[int] = array.tolist()
    return whole


def _naturals(numbers: Any) -> np.ndarray[Any, Any] | None:
    """The numbers, if all are whole and none is below 0. A mask of booleans will not do."""
    try:
        array = np.asarray(numbers)
    except ValueError:
        return None
    return array if array.size == 0 or (array.dtype.kind in "iu" and array.min() >= 0) else None


def _cuts(part: Part, shape: list[int]) -> Cuts:
    """What `part` means for a block of that shape: a dimension, start, stop and step for each."""
    indices = list(part) if isinstance(part, tuple) else [part]
    gaps = [at for at, index in enumerate(indices) if index is Ellipsis]
    if len(gaps) > 1 or len(indices) - len(gaps) > len(shape):
        raise InvalidError(
            f"`part` has too many indices for the region's blocks of shape {tuple(shape)}"
        )
    if gaps:
        indices[gaps[0] : gaps[0] + 1] = [slice(None)] * (len(shape) - len(indices) + 1)
    cuts = []
    for dim, (index, size) in enumerate(zip(indices, shape, strict=False)):
        if (kept := _kept(index, size)) is None:
            raise InvalidError(
                f"`part` cannot have {index!r} for dimension {dim} of a block of shape"
                f" {tuple(shape)}; it takes slices that go forward, and indices within the block"
            )
        if index != slice(None):
            cuts.append((dim, kept.start, max(kept.start, kept.stop), min(kept.step, size + 1)))
    return cuts


def _kept(index: Any, size: int) -> range | None:
    """The indices that NumPy would keep, unless that is not a plain slice."""
    try:
        if isinstance(index, slice):
            kept = range(size)[index]
            return kept if kept.step > 0 else None
        at = range(size)[operator.index(index)]
    except (TypeError, ValueError, IndexError):
        return None
    return None if isinstance(index, bool) else range(at, at + 1)
