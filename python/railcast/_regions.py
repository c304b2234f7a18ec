"""Regions: memory that peers read and write in pages, with no call by its owner."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _arrays, _native
from ._arrays import Array, View
from ._errors import InvalidError
from ._operation import Timeout

Pages = Sequence[tuple[int, int, int]] | np.ndarray[Any, Any]
"""Rows of a local offset, a remote offset and a length, all in bytes."""

Notification = tuple[str, Array] | None
Batch = tuple[bytes, list[list[int]], tuple[str, int | None, View] | None]


class Region:
    """An array that peers use through `handle`, until it is revoked or a `with` block is left."""

    handle: bytes
    """What a peer needs in order to use the region. `Node.send` can carry it."""

    def __init__(
        self, native: _native.Region, keeper: set[object], checks: list[Callable[[], None]]
    ) -> None:
        self._native, self.handle, self._keeper = native, native.handle, keeper
        self._checks = checks

    def revoke(self, timeout: Timeout = None) -> None:
        """Makes the handle stale and waits for the batches under way.

        A timeout fails those. However this ends, no peer uses the array afterwards.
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


def batch(handle: bytes, pages: Pages, notify: Notification, step: int | None) -> Batch:
    """A batch of pages as the native module takes it."""
    rows = np.asarray(pages)
    if rows.size and (rows.shape[1:] != (3,) or rows.dtype.kind not in "iu" or rows.min() < 0):
        raise InvalidError("pages must be rows of three whole numbers: local, remote and length")
    notification = None if notify is None else (notify[0], step, _arrays.source(notify[1]))
    return bytes(handle), rows.tolist(), notification
