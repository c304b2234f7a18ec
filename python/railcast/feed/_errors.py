"""Why a feed is refused, or cannot go on. `src/feed.rs` chooses the class."""

from .._errors import Error, InvalidError


class FeedError(Error):
    """The base of the exceptions that only feeds raise."""


class SplitFailedError(FeedError):
    """The function that makes batches raised an exception, whose traceback is in the message."""

    worker: int
    split: int
    """The split's position in the feed's list."""


class WorkerStoppedError(FeedError, ConnectionError):
    """A worker that was needed has stopped, though its rank may still be in the job."""

    worker: int


class ConsumerLostError(FeedError, ConnectionError):
    """Coordinated reads wait for a consumer whose process is lost. Reading again waits again."""

    index: int
    rank: int
    """The rank that was expected to have that index."""


class JobForgottenError(FeedError):
    """The workers no longer know how far the job had come."""


class RefusedError(FeedError, InvalidError):
    """The options cannot work. The message says what to change."""


class NoLocalWorkerError(RefusedError):
    """The target is local workers, and there is none."""


class NoLocalShardError(NoLocalWorkerError):
    """The target is local workers under static sharding, and no listed worker is local."""


class LocalCoordinatedError(RefusedError):
    """The target is local workers, and reads are coordinated."""


class CacheWithoutJobError(RefusedError):
    """A cache was asked for with no job name."""


class CacheOfFiniteFeedError(RefusedError):
    """A cache was asked of a finite feed."""


class CacheWithEpochsError(RefusedError):
    """A cache was asked for with more than one epoch."""


class CacheCoordinatedError(RefusedError):
    """A cache was asked for with coordinated reads."""


class CoordinatedWithoutJobError(RefusedError):
    """Coordinated reads were asked for with no job name."""


class ConsumerOutOfRangeError(RefusedError):
    """The consumer's index is negative, or not below the number of consumers."""


class ConsumerTakenError(RefusedError):
    """Another trainer of the job has or had the consumer's index."""


class OptionsDifferError(RefusedError):
    """The job was started with other options."""


class FeedsDifferError(RefusedError):
    """Two ranks describe the feed differently."""


class BatchExceedsCacheError(RefusedError):
    """A batch would not fit in the cache."""
