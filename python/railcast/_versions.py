"""Versions: publishing arrays or their shards, and fetching them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from . import _arrays, _dtypes, _native, _sets, _shards, _trees
from ._arrays import Array
from ._errors import Error, InvalidError
from ._operation import Operation, Timeout
from ._sets import Arrays

Placed = tuple[str, tuple[int, ...], tuple[int, ...] | None]
"""The name of a shard's whole tensor, its offset there, and that tensor's shape."""


class Version:
    """What this rank has of one version. It serves that to others until it is withdrawn.

    Leaving a `with` block withdraws it. So does garbage collection, except that a publisher keeps
    the latest two such versions of each name.
    """

    number: int
    origin: int
    """Stands for the process of its lowest publisher. One that restarts may reuse its numbers."""
    arrays: Arrays
    """What was published or fetched. If it is changed while it is served, readers notice."""

    def __init__(self, native: _native.Version, arrays: Arrays) -> None:
        self._native, self.number, self.arrays = native, native.number, arrays
        self.origin = native.origin

    def __repr__(self) -> str:
        return f"<railcast.Version {self.number}>"

    def ready(self, timeout: Timeout = None) -> None:
        """Waits until all of its ranks have published it. Raises if their parts do not fit."""
        self._native.ready().wait(timeout)

    def withdraw(self, timeout: Timeout = None) -> None:
        """Takes no new readers, and waits for those that need this rank. A timeout fails them."""
        if withdrawal := self._native.withdraw():
            withdrawal.wait(timeout)

    def __enter__(self) -> Version:
        return self

    def __exit__(self, *exception: object) -> None:
        self.withdraw()


class Publishing(NamedTuple):
    """How to publish, as the native module takes it."""

    ranks: list[int] | None
    dtype: int | None
    is_delta: bool
    is_copy: bool

    @classmethod
    def of(cls, ranks: Iterable[int] | None, dtype: Any, delta: bool, copy: bool) -> Publishing:
        if dtype is not None:
            dtype = _dtypes.index_of(np.dtype(dtype) if isinstance(dtype, type) else dtype)
        return cls(None if ranks is None else list(ranks), dtype, bool(delta), bool(copy))


class Wanted(NamedTuple):
    """Which version to fetch, as the native module takes it."""

    version: int | None
    after: _native.Version | int | None
    base: int | None

    @classmethod
    def of(
        cls, version: int | None, after: Version | int | None, base: Version | int | None
    ) -> Wanted:
        if version is not None and after is not None:
            raise InvalidError("a fetch takes a `version` or `after`, and not both")
        known = after._native if isinstance(after, Version) else _number(after)
        return cls(_number(version), known, _number(base))


def publish(
    node: _native.Node, name: str, version: int, arrays: Arrays, how: Publishing
) -> Version:
    """See `Node.publish`."""
    views, shards = [], []
    for path, leaf in _trees.flatten(arrays).items():
        with _sets.naming(path):
            for key, array, placed in _parts(path, leaf):
                views.append((key, _arrays.source(array)))
                if placed:
                    shards.append((key, placed))
    return Version(node.publish(name, _checked(version), views, shards, how), arrays)


def fetch(node: _native.Node, name: str, wanted: Wanted) -> Operation[Version]:
    """Starts a fetch into new arrays."""
    if wanted.base is not None:
        raise InvalidError("`base` says what `out` holds, and there is no `out`")

    def conclude(fetched: tuple[_native.Version, _sets.Named]) -> Version:
        return Version(fetched[0], _sets.wrap(fetched[1], writable=False))

    return Operation(node.fetch(name, wanted), conclude)


def fetch_into(node: _native.Node, name: str, wanted: Wanted, out: Arrays) -> Operation[Version]:
    """Starts a fetch that fills `out`."""
    sinks, views, shards = _sets.Sinks(out), [], []
    for path, leaf in sinks.tree.arrays.items():
        with _sets.naming(path):
            for key, array, placed in _parts(path, leaf):
                _, view, place = sinks.view(key, array)
                if _shards.is_dtensor(leaf):
                    view = _arrays.destination(view, leaf, array)
                views.append((key, view, place))
                if placed:
                    shards.append((key, placed))
    operation, progress = node.fetch_into(name, wanted, views, shards, sinks.tree.placeholders)

    def conclude(fetched: tuple[_native.Version, _sets.Named]) -> Version:
        return Version(fetched[0], sinks.finish(fetched[1], is_subset=True))

    def explain(error: Error) -> None:
        if progress.is_written():
            error.out_is_incomplete = True
            error.args = (f"{error}; `out` is incomplete",)

    return Operation(operation, conclude, explain)


def _parts(name: str, leaf: Any) -> Iterator[tuple[str, Array, Placed | None]]:
    """The arrays that a leaf stands for, each with a key of its own."""
    if (shards := _shards.shards_of(leaf)) is None:
        yield name, leaf, None
        return
    for index, shard in enumerate(shards):
        yield f"{name}\0{index}" if index else name, shard.array, (name, shard.offset, shard.shape)


def _number(version: Version | int | None) -> int | None:
    if version is None:
        return None
    return version.number if isinstance(version, Version) else _checked(version)


def _checked(number: int) -> int:
    if not 0 <= operator.index(number) < 2**64:
        raise InvalidError(f"{number} is not a version")
    return number
