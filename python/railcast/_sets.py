"""Dicts of arrays, as broadcasts and versions carry them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from . import _arrays, _native
from ._arrays import Array, View
from ._errors import InvalidError, UnsupportedError

T = TypeVar("T")
Arrays = Any
"""An array, or a dict of arrays by name."""

_LONE = "(array)"
"""The name under which an array that is in no dict travels."""


def sources(arrays: Arrays) -> list[tuple[str, View]]:
    """Views to send."""
    return list(_each(arrays, _arrays.source))


def sinks(arrays: Arrays) -> tuple[list[tuple[str, View, View | None]], list[Callable[[], None]]]:
    """Views to receive into, each with its array's place if that differs, and what to call then."""
    views, finishers = [], []
    for name, (array, (view, finish)) in _each(arrays, lambda it: (it, _arrays.sink(it))):
        views.append((name, view, _place(array, view)))
        if finish:
            finishers.append(finish)
    return views, finishers


def registrables(arrays: Arrays) -> list[tuple[View, bool]]:
    """Views to register, each with whether it is writable."""
    return [described for _, described in _each(arrays, _arrays.registrable)]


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


def wrap(received: list[tuple[str, _native.Received]], *, writable: bool = True) -> Arrays:
    """The array or dict that was sent."""
    arrays = {name: _arrays.wrap(tensor, writable=writable) for name, tensor in received}
    return arrays[_LONE] if arrays.keys() == {_LONE} else arrays


def _each(arrays: Arrays, describe: Callable[[Array], T]) -> Iterator[tuple[str, T]]:
    if not isinstance(arrays, Mapping):
        yield _LONE, describe(arrays)
        return
    for name, array in arrays.items():
        if not isinstance(name, str) or name == _LONE:
            raise UnsupportedError(f"{name!r} cannot name an array; use another string")
        name.encode()  # Fails here, where a broadcast can still take its turn.
        try:
            yield name, describe(array)
        except InvalidError as error:
            raise type(error)(f"{name!r}: {error}") from None
