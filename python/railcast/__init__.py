"""Moves named arrays between processes, and broadcasts them, over libfabric and shared memory.

    with railcast.join() as node:
        node.broadcast(model.state_dict())

`railcast launch -n 4 -- python PROGRAM` or torchrun runs a program as four ranks.
"""

from . import feed as feed
from . import files as files
from ._errors import (
    ClosedError,
    DeadlineError,
    DeviceError,
    Error,
    GoneError,
    IncompleteError,
    InvalidError,
    JoinError,
    JoinTimeoutError,
    MismatchError,
    PeerLostError,
    RequestError,
    StepEndedError,
    UnsupportedError,
)
from ._group import Group
from ._join import join, join_late, join_torch, start
from ._native import RequestId, __version__
from ._node import Node
from ._operation import Operation
from ._regions import Region
from ._registration import Registration
from ._shards import Shard
from ._stats import Stats
from ._versions import Version

__all__ = [
    "ClosedError",
    "DeadlineError",
    "DeviceError",
    "Error",
    "GoneError",
    "Group",
    "IncompleteError",
    "InvalidError",
    "JoinError",
    "JoinTimeoutError",
    "MismatchError",
    "Node",
    "Operation",
    "PeerLostError",
    "Region",
    "Registration",
    "RequestError",
    "RequestId",
    "Shard",
    "Stats",
    "StepEndedError",
    "UnsupportedError",
    "Version",
    "__version__",
    "join",
    "join_late",
    "join_torch",
    "start",
]

# Tracebacks and pickles then give the public names.
for _name in __all__:
    if _name not in ("RequestId", "__version__"):
        globals()[_name].__module__ = __name__
