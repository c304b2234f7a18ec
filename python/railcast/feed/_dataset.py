"""A feed for PyTorch. Nothing else in the package needs torch to be imported."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from torch.utils.data import IterableDataset, get_worker_info

from .. import _native
from .._errors import InvalidError
from .._operation import Timeout
from .._sets import Arrays
from ._reader import Options, Reader, choices

if TYPE_CHECKING:
    from ._feed import Feed

_OWN_PROCESS = (
    "a feed can be read only in the process that joined the job: give the DataLoader "
    "num_workers=0, since the feed's own workers prepare and prefetch its batches"
)


class Dataset(IterableDataset):  # type: ignore[misc]
    """The batches of a feed, in a new pass each time. `Feed.dataset` makes one."""

    reader: Reader | None = None
    """The latest pass, which can tell what it has `skipped` or had `cut_short`."""

    def __init__(
        self, feed: Feed, options: Options, timeout: Timeout, passes: Counter[object]
    ) -> None:
        self._feed, self._options, self._timeout, self._passes = feed, options, timeout, passes

    def __iter__(self) -> Iterator[Arrays]:
        if get_worker_info() is not None:
            raise InvalidError(_OWN_PROCESS)
        job, chosen = self._options.get("job"), choices(self._options)
        # A job that has ended stays ended, but a cached one never ends.
        if job is None or chosen["cache"] is not None:
            self.reader = self._feed.read(self._timeout, **self._options)
            return _Pass(self, self.reader, may_be_over=False)
        # One node may be several of a job's consumers.
        trainer = job, chosen["coordinated"]
        joined = None
        if trainer not in self._passes:
            joined = self._feed._native.pass_to_join(chosen).wait(self._timeout)
        reader = self._start_pass(joined)
        return _Pass(self, reader, may_be_over=joined is not None)

    def _start_pass(self, number: int | None = None) -> Reader:
        """Joins that pass of a named job, or else this trainer's next."""
        options = self._options.copy()
        trainer = options["job"], choices(options)["coordinated"]
        number = self._passes[trainer] if number is None else number
        options["job"] = f"{options['job']}/{number}"
        self.reader = self._feed.read(self._timeout, **options)
        self._passes[trainer] = number + 1
        return self.reader

    def __reduce__(self) -> NoReturn:
        raise InvalidError(_OWN_PROCESS)


class _Pass(Iterator[Arrays]):
    """Leaves the job as soon as a loop is over, though the dataset keeps the reader."""

    def __init__(self, dataset: Dataset, reader: Reader, *, may_be_over: bool) -> None:
        self._dataset, self._reader = dataset, reader
        # Whether this trainer came late to the pass, and has been offered no batch of it.
        self._may_be_over = may_be_over

    def __next__(self) -> Arrays:
        while offer := self._await_offer():
            for batch in offer:
                return batch
        raise StopIteration

    def _await_offer(self) -> _native.Offer | None:
        offer = self._reader._await_offer(self._dataset._timeout)
        if offer is None and self._may_be_over:
            finished, self._reader = self._reader, self._dataset._start_pass()
            self._may_be_over = False
            finished.close()
            return self._await_offer()
        self._may_be_over = False
        return offer

    def __del__(self) -> None:
        self._reader.close()
