"""Streams of batches, from workers that prepare them to trainers that consume them.

feed = node.feed("images", workers=[0, 1])
feed.serve(files, load_batches)              # on ranks 0 and 1
for batch in feed.read(sharding="dynamic"):  # on any rank
    ...
"""

from typing import TYPE_CHECKING

from ._errors import (
    BatchExceedsCacheError,
    CacheCoordinatedError,
    CacheOfFiniteFeedError,
    CacheWithEpochsError,
    CacheWithoutJobError,
    ConsumerLostError,
    ConsumerOutOfRangeError,
    ConsumerTakenError,
    CoordinatedWithoutJobError,
    FeedError,
    FeedsDifferError,
    JobForgottenError,
    LocalCoordinatedError,
    NoLocalShardError,
    NoLocalWorkerError,
    OptionsDifferError,
    RefusedError,
    SplitFailedError,
    WorkerStoppedError,
)
from ._feed import Feed
from ._reader import Options, Reader
from ._worker import Worker

if TYPE_CHECKING:
    from ._dataset import Dataset as Dataset
else:

    def __getattr__(name: str) -> type:
        """`Dataset` needs torch, so it is imported on demand, and left out of `__all__`."""
        if name != "Dataset":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ._dataset import Dataset

        return Dataset


__all__ = [
    "BatchExceedsCacheError",
    "CacheCoordinatedError",
    "CacheOfFiniteFeedError",
    "CacheWithEpochsError",
    "CacheWithoutJobError",
    "ConsumerLostError",
    "ConsumerOutOfRangeError",
    "ConsumerTakenError",
    "CoordinatedWithoutJobError",
    "Feed",
    "FeedError",
    "FeedsDifferError",
    "JobForgottenError",
    "LocalCoordinatedError",
    "NoLocalShardError",
    "NoLocalWorkerError",
    "Options",
    "OptionsDifferError",
    "Reader",
    "RefusedError",
    "SplitFailedError",
    "Worker",
    "WorkerStoppedError",
]

# Tracebacks and pickles then give the public names.
for _name in __all__:
    globals()[_name].__module__ = __name__
