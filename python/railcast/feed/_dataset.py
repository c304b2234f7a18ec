"""A feed for PyTorch. Nothing else in the package needs torch to be imported."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn

from torch.utils.data import IterableDataset, get_worker_info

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
        options, job = self._options.copy(), self._options.get("job")
        # One node may be several of a job's consumers.
        trainer = job, choices(options)["coordinated"]
        # A job that has ended stays ended, but a cached one never ends.
        if job is not None and options.get("cache") is None:
            options["job"] = f"{job}/{self._passes[trainer]}"
        self.reader = self._feed.read(self._timeout, **options)
        self._passes[trainer] += 1
        return _Pass(self.reader, self._timeout)

    def __reduce__(self) -> NoReturn:
        raise InvalidError(_OWN_PROCESS)


class _Pass(Iterator[Arrays]):
    """Leaves the job as soon as a loop is over, though the dataset keeps the reader."""

    def __init__(self, reader: Reader, timeout: Timeout) -> None:
        self._reader, self._timeout = reader, timeout

    def __next__(self) -> Arrays:
        if (batch := self._reader.next(self._timeout)) is None:
            raise StopIteration
        return batch

    def __del__(self) -> None:
        self._reader.close()
