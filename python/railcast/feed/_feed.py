"""A feed, as its workers and its trainers both name it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from .. import _native
from .._errors import UnsupportedError
from .._operation import Operation, Timeout
from .._sets import Arrays
from ._reader import Options, Reader, choices
from ._worker import Worker, take_orders

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._dataset import Dataset

Split = TypeVar("Split")


class Feed:
    """A named stream of batches. `Node.feed` makes one."""

    def __init__(self, native: _native.Feed, keeper: set[object], passes: Counter[object]) -> None:
        self._native, self._keeper, self._passes = native, keeper, passes

    def serve(
        self,
        splits: Iterable[Split],
        batches: Callable[[Split], Iterable[Arrays]],
        *,
        endless: bool = False,
    ) -> Worker:
        """Makes this rank a worker, in the background, until that is stopped or the node closed.

        `batches(split)` yields arrays, or dicts of them, and each is copied as it is yielded. It
        runs on a thread for each job, and its exceptions go to that job's trainers.

        Every worker must have the same `splits` in the same order. An `endless` feed starts over
        whenever they run out. A node can serve a name only once.
        """
        if isinstance(splits, str | bytes | set | frozenset):
            what = type(splits).__name__
            raise UnsupportedError(f"splits must be a list, in one order everywhere, not a {what}")
        if not callable(batches):
            raise UnsupportedError("batches must be a function that yields a split's batches")
        listed = list(splits)
        worker, orders = self._native.serve(len(listed), endless)
        take_orders(orders, lambda index: batches(listed[index]))
        self._keeper.add(worker)
        return Worker(worker, self._keeper)

    def read(self, timeout: Timeout = None, **options: Unpack[Options]) -> Reader:
        """Starts or joins a job as a trainer, once the listed workers serve the feed.

        `Options` has the keywords. Those that cannot work raise a `RefusedError` before any batch
        is made. If this rank is also a worker, serve first.
        """
        return self.iread(**options).wait(timeout)

    def iread(self, **options: Unpack[Options]) -> Operation[Reader]:
        """A `read` to wait on or await, which gets on only while that is done."""
        return Operation(self._native.read(choices(options)), Reader)

    def dataset(self, timeout: Timeout = None, **options: Unpack[Options]) -> Dataset:
        """The feed as a PyTorch `IterableDataset` of batches, with the options of `read`.

        Each iteration is a new pass. Trainers with one job name share their first passes, their
        second, and so on. One that has restarted or joined late starts in the pass that is running,
        or else the next. A `DataLoader` needs `batch_size=None` and `num_workers=0`.

        `timeout` bounds the start of each pass, and the wait for each batch.
        """
        from ._dataset import Dataset

        choices(options)
        return Dataset(self, options, timeout, self._passes)
