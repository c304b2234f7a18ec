"""A trainer's options, and its batches."""

from __future__ import annotations

import operator
from typing import Any, TypedDict

from .. import _native, _sets
from .._errors import ClosedError, InvalidError
from .._operation import Operation, Timeout
from .._sets import Arrays
from ._errors import ConsumerOutOfRangeError


class Options(TypedDict, total=False):
    """How a trainer reads a feed. One that is left out or `None` has its default."""

    target: str | None
    """Which workers to read from: `auto` (the default), `local` or `any`."""
    sharding: str | None
    """How the workers divide the splits: `off` (the default), `dynamic` or `static`."""
    job: str | None
    """Trainers with one name share one pass over the data. By default each has its own."""
    epochs: int | None
    """How many times the job goes through the splits of a finite feed."""
    coordinated: tuple[int, int] | None
    """This consumer's index, and their number. Each round is consecutive batches of one worker."""
    cache: int | None
    """The bytes of a window on each worker, from which all the job's trainers get each batch."""
    prefetch: int | None
    """How many batches each worker may send before they are read: 4 by default, at most 64."""


def choices(options: Options) -> dict[str, Any]:
    """The options as the native module takes them."""
    if unknown := sorted(options.keys() - Options.__annotations__.keys()):
        known = ", ".join(Options.__annotations__)
        raise InvalidError(f"{unknown[0]!r} is no option of a feed; they are {known}")
    chosen: dict[str, Any] = dict.fromkeys(Options.__annotations__)
    chosen.update(target="auto", sharding="off", epochs=1)
    chosen.update((name, value) for name, value in options.items() if value is not None)
    for name, bits in ("epochs", 32), ("prefetch", 32), ("cache", 63):
        if chosen[name] is not None:
            chosen[name] = _count(name, chosen[name], bits)
    if (coordinated := chosen["coordinated"]) is not None:
        if not isinstance(coordinated, tuple | list) or len(coordinated) != 2:
            raise InvalidError("coordinated is this consumer's index, and the number of consumers")
        index, consumers = operator.index(coordinated[0]), _count("consumers", coordinated[1], 32)
        if not 0 <= index < 2**32:
            cure = "give an index from 0, below their number"
            raise ConsumerOutOfRangeError(f"there is no consumer {index} of {consumers}: {cure}")
        chosen["coordinated"] = index, consumers
    return chosen


def _count(name: str, value: Any, bits: int) -> int:
    if isinstance(value, str | bool) or not 0 <= value < 2**bits or value != int(value):
        raise InvalidError(f"{name} must be a whole number from 0 to 2**{bits} - 1, not {value!r}")
    return int(value)


class Reader:
    """A trainer's batches, as an iterator or an async one. They keep arriving while it computes.

    A lost worker is left out, and its error is raised only if none is left to finish the job.
    After a `SplitFailedError`, reading again goes on with the other workers.

    A timeout, Ctrl-C or a cancelled task loses nothing: the next call gets the batch.

    `close`, leaving a `with` block and garbage collection all leave the job. The batches that were
    prefetched go to its other trainers.
    """

    worker: int | None = None
    """The rank that made the latest batch."""
    split: int | None = None
    """The position of the latest batch's split in the feed's list."""
    epoch: int | None = None
    """The latest batch's epoch, from 0."""

    def __init__(self, native: _native.Reader) -> None:
        self._native: _native.Reader | None = native
        self._final_losses = native.losses()

    @property
    def cut_short(self) -> list[int]:
        """The splits, by position, of which the job may lack batches."""
        return self._losses()[1]

    @property
    def skipped(self) -> int:
        """How many batches were passed over, by falling behind a cache or for want of a round."""
        return self._losses()[0]

    def next(self, timeout: Timeout = None) -> Arrays | None:
        """The next batch as it was yielded, or `None` at the end."""
        while offer := self._await_offer(timeout):
            for batch in offer:
                return batch
        return None

    def close(self) -> None:
        """Leaves the job."""
        self._final_losses, self._native = self._losses(), None

    def __iter__(self) -> Reader:
        return self

    def __next__(self) -> Arrays:
        while offer := self._await_offer(None):
            for batch in offer:
                return batch
        raise StopIteration

    def __aiter__(self) -> Reader:
        return self

    async def __anext__(self) -> Arrays:
        while offer := self._open().interrupted() or await self._start():
            for batch in offer:
                return batch
        raise StopAsyncIteration

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _losses(self) -> tuple[int, list[int]]:
        return self._final_losses if self._native is None else self._native.losses()

    def _open(self) -> _native.Reader:
        if self._native is None:
            raise ClosedError("the reader is closed")
        return self._native

    def _await_offer(self, timeout: Timeout) -> _native.Offer | None:
        """Waits for a batch, and leaves it unread, so that an interrupt here loses nothing.

        The function that returns to the user takes it by a `for`, which no interrupt can follow.
        """
        return self._open().interrupted() or self._start().wait(timeout)

    def _start(self) -> Operation[_native.Offer | None]:
        return Operation(self._open().offer(), self._conclude)

    def _conclude(self, offered: Any) -> _native.Offer | None:
        if offered is None:
            return None
        offer: _native.Offer = offered[0]
        tensors, self.worker, self.split, self.epoch = offered[1:]
        offer.load(_sets.wrap(tensors))
        return offer
