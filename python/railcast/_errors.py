"""Everything that can go wrong. `src/error.rs` chooses the class and sets its attributes."""


class Error(Exception):
    """The base of railcast's exceptions."""

    out_is_incomplete: bool = False
    """Whether a fetch had begun to fill its `out`. If not, that is as it was."""


class InvalidError(Error, ValueError):
    """An argument or setting makes no sense, or passes a documented limit."""


class UnsupportedError(InvalidError, TypeError):
    """An object is not an array, or is of a kind or element type that cannot travel."""


class MismatchError(InvalidError):
    """What was sent does not fit the array to be filled, or ranks disagree on what they send."""


class RequestError(InvalidError):
    """A request id has had its result, was cancelled, or has expired."""


class DeadlineError(Error, TimeoutError):
    """The caller's timeout passed."""

    goes_on: bool
    """Whether the operation still runs, so that starting it again would do it twice."""


class PeerLostError(Error, ConnectionError):
    """The operation needs a peer that has left, or is dead, frozen or cut off."""

    peer: int


class IncompleteError(Error, ConnectionError):
    """A broadcast or a cast reached some ranks only. Its root gets this."""

    failures: dict[int, Error]
    """Each rank that lacks the data, and why. All others have it."""


class JoinError(Error, ConnectionError):
    """The ranks could not form a job, or a provider or NIC that it needs cannot be used."""


class JoinTimeoutError(JoinError, TimeoutError):
    """Some ranks did not come within the join timeout."""

    missing: list[int]


class StepEndedError(Error):
    """The operation belongs to a step that one of its two ends has aborted or closed."""

    step: int
    by: int
    reason: str


class GoneError(Error, LookupError):
    """The region has been revoked, or the version withdrawn or passed over."""


class DeviceError(Error, RuntimeError):
    """CUDA's driver is missing or has refused a call, as it does once a kernel has failed."""


class ClosedError(Error, RuntimeError):
    """The node is closed, or belongs to the process that this one was forked from."""
