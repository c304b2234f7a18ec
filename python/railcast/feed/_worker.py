"""A feed's worker, and the threads that run its function."""

from __future__ import annotations

import threading
import traceback
from collections.abc import Callable, Iterable

from .. import _native, _sets
from .._errors import ClosedError, UnsupportedError
from .._operation import Timeout
from .._sets import Arrays

Batches = Callable[[int], Iterable[Arrays]]


class Worker:
    """Serves a feed in the background. Leaving a `with` block stops it."""

    def __init__(self, native: _native.Worker, keeper: set[object]) -> None:
        self._native, self._keeper = native, keeper

    def ready(self, timeout: Timeout = None) -> None:
        """Waits until trainers can find this worker, which an unlisted one may want to know."""
        if (readiness := self._native.ready()) is None:
            raise ClosedError("the worker has stopped")
        readiness.wait(timeout)

    def leave(self, timeout: Timeout = None) -> None:
        """Takes no more splits, and stops once trainers have read those that it has started.

        A dynamic job that is being read loses nothing by that. Whatever else goes unread is in its
        readers' `cut_short`. A timeout stops the worker at once.
        """
        self._keeper.discard(self._native)
        if leaving := self._native.leave():
            leaving.wait(timeout)

    def stop(self) -> None:
        """Stops at once, which to trainers is like the worker's death."""
        self._keeper.discard(self._native)
        self._native.stop()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


def take_orders(orders: _native.Orders, batches: Batches) -> None:
    """Makes each split that is ordered, on a thread of its own, until the worker stops."""

    def run() -> None:
        while order := orders.next():
            try:
                _start(_fill, order, batches)
            except RuntimeError as error:
                order.end(str(error))
            # An order tells its job that it was abandoned only once nobody holds it.
            del order

    _start(run)


def _start(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, name="railcast-feed", daemon=True).start()


def _fill(order: _native.Order, batches: Batches) -> None:
    try:
        made = batches(order.split)
        if isinstance(made, dict) or hasattr(made, "shape"):
            raise UnsupportedError("the function must yield its batches, not return one")
        for batch in made:
            if not order.put(_sets.sources(batch)):
                return
    except BaseException as error:
        # The summary comes first, since a long message is cut.
        summary = "".join(traceback.format_exception_only(error))
        frames = "".join(traceback.format_tb(error.__traceback__)[1:])
        order.end(f"{summary}{frames}".rstrip().encode(errors="backslashreplace").decode())
    else:
        order.end(None)
