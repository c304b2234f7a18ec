"""Gives Python callers our own `Work`.

torch wraps the work of a Python back end in one that passes on only `wait` and `get_future`. Its
`is_completed` is never true, so a loop that polls would not end. It hides a source too.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from ._work import Work

_CALLS = """
    all_gather_single all_gather_single_coalesced all_to_all_single allgather allgather_coalesced
    allreduce allreduce_coalesced alltoall barrier broadcast gather recv recv_anysource reduce
    reduce_scatter reduce_scatter_single reduce_scatter_single_coalesced scatter send
"""


def _unwrapping(call: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(call)
    def method(*arguments: Any, **keywords: Any) -> Any:
        Work.take_latest()
        wrapper = call(*arguments, **keywords)
        # There is none of ours if the tensors were for another back end.
        return Work.take_latest() or wrapper

    return method


@functools.cache
def install() -> None:
    """Wraps the methods of all process groups, since a back end cannot choose its group's class."""
    for name in _CALLS.split():
        setattr(dist.ProcessGroup, name, _unwrapping(getattr(dist.ProcessGroup, name)))
