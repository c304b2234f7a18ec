"""Dicts of arrays, as broadcasts and versions carry them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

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


def sinks(arrays: Arrays) -> tuple[list[tuple[str, View]], list[Callable[[], None]]]:
    """Views to receive into, and what to call once they are full."""
    described = list(_each(arrays, _arrays.sink))
    views = [(name, view) for name, (view, _) in described]
    return views, [unstage for _, (_, unstage) in described if unstage]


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
