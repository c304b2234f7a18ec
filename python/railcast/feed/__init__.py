"""Streams of batches, from workers that prepare them to trainers that consume them.

feed = node.feed("images", workers=[0, 1])
feed.serve(files, load_batches)              # on ranks 0 and 1
for batch in feed.read(sharding="dynamic"):  # on any rank
    ...
"""

from ._errors import (
    BatchExceedsCacheError,
    CacheCoordinatedError,
    CacheOfFiniteFeedError,
    CacheWithEpochsError,
    CacheWithoutJobError,
    ConsumerOutOfRangeError,
    ConsumerTakenError,
    CoordinatedWithoutJobError,
    FeedError,
    FeedsDifferError,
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

__all__ = [
    "BatchExceedsCacheError",
    "CacheCoordinatedError",
    "CacheOfFiniteFeedError",
    "CacheWithEpochsError",
    "CacheWithoutJobError",
    "ConsumerOutOfRangeError",
    "ConsumerTakenError",
    "CoordinatedWithoutJobError",
    "Feed",
    "FeedError",
    "FeedsDifferError",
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
