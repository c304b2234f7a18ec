"""Trees as the named arrays that the native module sends and fills."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from . import _arrays, _native, _trees
from ._arrays import Array, View
from ._errors import InvalidError, MismatchError

Arrays = Any
"""An array, or a tree of dicts, lists and tuples with arrays and plain values as its leaves."""

Named = list[tuple[str, _native.Received]]
Sink = tuple[str, View, View | None]
"""An array's name, a view to receive into, and the array's place if that differs."""


def sources(arrays: Arrays) -> list[tuple[str, View]]:
    """Views to send."""
    views = []
    for name, array in _trees.flatten(arrays).items():
        with naming(name):
            views.append((name, _arrays.source(array)))
    return views


def registrables(arrays: Arrays) -> list[tuple[View, bool]]:
    """Views to register, each with whether it is writable."""
    views = []
    for name, array in _trees.flatten(arrays).items():
        with naming(name):
            views.append(_arrays.registrable(array))
    return views


def wrap(received: Named, *, writable: bool = True) -> Arrays:
    """The array or tree that was sent."""
    return _trees.unflatten({name: _arrays.wrap(it, writable=writable) for name, it in received})


def wrap_message(received: _native.Received | Named) -> Arrays:
    """As `wrap`, for what a receive has got."""
    return wrap(received) if isinstance(received, list) else _arrays.wrap(received)


class Sinks:
    """A receiver's tree, while it is being filled."""

    def __init__(self, arrays: Arrays) -> None:
        self.tree = _trees.Destination(arrays)
        self._finishers: list[Callable[[], None]] = []
        _check_byte_orders(self.tree.arrays)

    def views(self) -> list[Sink]:
        """All of its arrays."""
        views = []
        for name, array in self.tree.arrays.items():
            with naming(name):
                views.append(self.view(name, array))
        return views

    def view(self, name: str, array: Array) -> Sink:
        """One array, or a part of one."""
        view, finish = _arrays.sink(array)
        if finish:
            self._finishers.append(finish)
        return name, view, _place(array, view)

    def finish(self, new: Named, *, is_subset: bool = False) -> Arrays:
        """The tree, once its arrays are full and the `new` ones have come."""
        for finish in self._finishers:
            finish()
        return self.tree.update({name: _arrays.wrap(it) for name, it in new}, is_subset=is_subset)


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Has a refusal say which array it is for."""
    name.encode()  # Fails here, where a broadcast can still take its turn.
    try:
        yield
    except InvalidError as error:
        if name == _trees.LONE:
            raise
        raise type(error)(f"{name!r}: {error}") from None


def _check_byte_orders(arrays: dict[str, Array]) -> None:
    """Arrays that share memory are compared by value, which says nothing if their bytes differ."""
    ours = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    for name in [name for name, array in ours.items() if not array.dtype.isnative]:
        for other, array in ours.items():
            if array.dtype.isnative and np.shares_memory(array, ours[name]):
                raise MismatchError(f"{name!r} and {other!r} share memory, in two byte orders")


def _place(array: Array, view: View) -> View | None:
    """Where a staged array lies, so that one which shares its memory is noticed. It is not read."""
    _, received_at, dtype, shape, _, kind, _ = view
    if isinstance(array, np.ndarray):
        if array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
            return None
        strides = tuple(stride // array.itemsize for stride in array.strides)
        return array, array.ctypes.data, dtype, shape, strides, kind, None
    if hasattr(array, "data_ptr") and array.data_ptr() != received_at:
        return array, array.data_ptr(), dtype, shape, array.stride(), kind, None
    return None
