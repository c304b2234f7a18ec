"""torch's `Work` for operations that have started, and the thread that sees them to their end."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
import weakref
from collections.abc import Callable, Coroutine, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ... import Error

_thread = threading.local()
_GIVEN_UP = "a wait for it has timed out"


@contextlib.contextmanager
def as_torchs_error() -> Iterator[None]:
    """Programs that use torch.distributed expect a `RuntimeError`."""
    try:
        yield
    except (Error, TimeoutError) as error:
        raise dist.DistBackendError(f"railcast: {error}") from error


class Work(dist.Work):
    """With no `outcome`, it has succeeded already."""

    def __init__(
        self,
        tensors: Any,
        outcome: concurrent.futures.Future[Any] | None = None,
        give_up: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__()
        self._tensors, self._outcome, self._give_up = tensors, outcome, give_up
        # Weak, so that it keeps no tensors alive. torch's wrapper keeps it for long enough.
        _thread.latest = weakref.ref(self)

    @staticmethod
    def take_latest() -> Work | None:
        """The last that this thread has made, once."""
        latest = vars(_thread).pop("latest", None)
        return latest() if latest else None

    def is_completed(self) -> bool:
        return self._outcome is None or self._outcome.done()

    def result(self) -> Any:
        return self._tensors

    def _source_rank(self) -> Any:
        """That of a receive from any rank, which has ended."""
        return self._outcome and self._outcome.result()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """A timeout ends the operation, so that its tensors are the caller's again."""
        if self._outcome is not None:
            seconds = timeout.total_seconds() if timeout else None
            if not concurrent.futures.wait([self._outcome], seconds).done:
                self._give_up()
            with as_torchs_error():
                self._outcome.result()
        return True

    def get_future(self) -> Any:
        # C++ sees an error only if a callback raises it.
        ended = torch.futures.Future()
        future = ended.then(lambda _: self.wait() and self._tensors)
        if self._outcome is None:
            ended.set_result(None)
        else:
            self._outcome.add_done_callback(lambda _: ended.set_result(None))
        return future


class Waiter:
    """A thread that waits for operations, since their caller may drop the `Work`."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pending: set[concurrent.futures.Future[Any]] = set()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="railcast-c10d", daemon=True
        )
        self._thread.start()

    def start(self, task: Coroutine[Any, Any, Any], tensors: Any) -> Work:
        running: list[asyncio.Task[Any] | None] = []

        async def run() -> Any:
            running.append(asyncio.current_task())
            try:
                return await task
            except asyncio.CancelledError as cancellation:
                if cancellation.args != (_GIVEN_UP,):
                    raise
                raise TimeoutError(_GIVEN_UP) from None
            finally:
                running.clear()

        async def cancel() -> None:
            for it in filter(None, running):
                it.cancel(_GIVEN_UP)

        outcome = asyncio.run_coroutine_threadsafe(run(), self._loop)
        self._pending.add(outcome)
        outcome.add_done_callback(self._pending.discard)
        return Work(
            tensors, outcome, lambda: asyncio.run_coroutine_threadsafe(cancel(), self._loop)
        )

    def close(self, *, waits: bool) -> None:
        pending = list(self._pending)
        if waits:
            concurrent.futures.wait(pending)
        for outcome in pending:
            outcome.cancel()
        # The loop runs its tasks' cancellations before it stops.
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
