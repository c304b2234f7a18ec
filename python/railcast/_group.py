"""Ranks that broadcast among themselves."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _native, _sets
from ._collectives import Collectives
from ._errors import InvalidError
from ._operation import Operation, Timeout, returning, run
from ._sets import Arrays

_NO_RANK = 2**32 - 1


class Call(NamedTuple):
    """Which broadcast a call means, as the native module takes it."""

    root: int
    step: int | None
    resume: bool
    is_blocking: bool


class Group(Collectives):
    """Nodes that broadcast and run collectives among themselves. `Node.group` makes one."""

    ranks: list[int]
    """This node's numbers for the members."""

    def __init__(self, native: _native.Group, rank: int) -> None:
        self._native, self._rank, self.ranks = native, rank, native.ranks

    @property
    def _members(self) -> _native.Group:
        return self._native

    @property
    def handle(self) -> bytes:
        """What another member gives `Node.group`, in order to make this group."""
        return self._native.handle()

    def broadcast(
        self,
        arrays: Arrays,
        root: int,
        timeout: Timeout = None,
        *,
        step: int | None = None,
        resume: bool = False,
    ) -> Arrays:
        """As `Node.broadcast`, among this group. `root` is this node's number for it."""
        return run(lambda: self._start(arrays, Call(root, step, bool(resume), True)), timeout)

    def ibroadcast(
        self, arrays: Arrays, root: int, *, step: int | None = None, resume: bool = False
    ) -> Operation[Arrays]:
        """Starts a `broadcast`."""
        return self._start(arrays, Call(root, step, bool(resume), False))

    def skip_broadcast(self) -> bool:
        """As `Node.skip_broadcast`, in this group."""
        return self._native.skip()

    def _start(self, arrays: Arrays, call: Call) -> Operation[Arrays]:
        if call.step is not None and not 0 <= operator.index(call.step) < 2**64:
            raise InvalidError(f"{call.step} is not a step")
        try:
            start, conclude = self._prepare(arrays, call)
        except BaseException as error:
            # A call that can be repeated has not begun if it is only interrupted here.
            if isinstance(error, Exception) or (call.step is None and not call.resume):
                self._refuse(call, error)
            raise
        return Operation(start(), conclude)

    def _refuse(self, call: Call, error: BaseException) -> None:
        if not _is_rank(call.root):
            call = call._replace(root=_NO_RANK)
        reason = str(error) or type(error).__name__
        self._native.refuse(call, reason.encode(errors="backslashreplace").decode())

    def _prepare(
        self, arrays: Arrays, call: Call
    ) -> tuple[Callable[[], _native.Operation], Callable[[Any], Arrays]]:
        """Describes the arrays, which is where they can be refused."""
        if not _is_rank(call.root):
            raise InvalidError(f"{call.root!r} is not a rank")
        if arrays is None:
            return lambda: self._native.recv(call), _sets.wrap
        if call.root == self._rank:
            views = _sets.sources(arrays)
            return lambda: self._native.send(call, views), returning(arrays, [])
        sinks = _sets.Sinks(arrays)
        own = sinks.views()
        return lambda: self._native.recv_into(call, own, sinks.tree.placeholders), sinks.finish


def _is_rank(number: int) -> bool:
    return hasattr(number, "__index__") and 0 <= operator.index(number) < _NO_RANK
