"""Operations in flight, which can be waited on or awaited."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import itertools
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine, Generator
from datetime import timedelta
from typing import Any, TypeVar

from . import _native
from ._errors import DeadlineError, Error, InvalidError

T = TypeVar("T")
Timeout = float | timedelta | None


class Operation(Coroutine[Any, Any, T]):
    """An operation that has started, and makes progress by itself. Call `wait`, or `await` it.

    A timeout, an interrupt, a cancelled task, `cancel` and garbage collection all give it up. From
    then on the caller's arrays are its own again. A receive is undone and loses nothing. A send, a
    broadcast or a batch of pages goes on in other memory, since peers count on it. One that only
    reads arrays, such as a send, can be waited for again.

    One thread or task may wait at a time, while any calls `done` or `cancel`.
    """

    __slots__ = (
        "_conclude",
        "_error",
        "_explain",
        "_has_waiter",
        "_lock",
        "_native",
        "_result",
        "_task",
    )

    def __init__(
        self,
        native: _native.Operation,
        conclude: Callable[[Any], T],
        explain: Callable[[Error], None] | None = None,
    ) -> None:
        self._explain = explain
        # Let go of once the caller has the result. Until then an interrupt can undo the operation.
        self._native: _native.Operation | None = native
        self._conclude: Callable[[Any], T] | None = conclude
        self._result: tuple[T] | None = None
        self._error: Error | None = None
        # `done` polls under the lock, unless it would take a waiter's result or wake-up call.
        self._lock, self._has_waiter = threading.Lock(), False
        self._task: Coroutine[Any, Any, T] | None = None

    def wait(self, timeout: Timeout = None) -> T:
        """Returns the result, or raises `DeadlineError` after `timeout` seconds."""
        try:
            with self._lock:
                self._has_waiter = True
            self._advance(lambda native: (native.wait(timeout),))
            # Raising the error that we keep would tie us into a cycle with our callers' arrays.
            failure = self._error and copy.copy(self._error)
        except BaseException:
            self._undo()
            raise
        finally:
            self._has_waiter = False
        # Python runs signal handlers only at calls and loops, so none may follow.
        self._native = None
        if self._result is None:
            try:
                assert failure is not None
                raise failure
            finally:
                del failure
        return self._result[0]

    def done(self) -> bool:
        """Whether `wait` would return or raise at once. Unlike a timeout, this gives nothing up."""
        try:
            with self._lock:
                is_over = self._advance(lambda it: None if self._has_waiter else it.poll(None))
        except BaseException:
            self._undo()
            raise
        if is_over and not self._has_waiter:
            self._native = None
        return is_over

    def cancel(self) -> None:
        """Gives the operation up, unless `wait` or `done` has seen it finish."""
        if (native := self._native) is not None:
            native.give_up()

    def _undo(self) -> None:
        if (native := self._native) is not None:
            native.undo()
            if not native.is_lasting:
                self._result, self._conclude = None, None
                self._error = self._error or InvalidError("the operation was given up")

    def __await__(self) -> Generator[Any, None, T]:
        return self._finish().__await__()

    # A task that is cancelled before its first step runs no `__await__`, but it does call `throw`.
    def send(self, value: Any, /) -> Any:
        """For asyncio, to which this is a coroutine."""
        task, self._task = self._task or self._finish(), None
        awaited = task.send(value)
        self._task = task
        return awaited

    def throw(self, *exception: Any) -> Any:
        """As `cancel`, for asyncio."""
        if self._task is None:
            if isinstance(exception[0], asyncio.CancelledError) and self._must_collect():
                raise StopIteration(self.wait())
            self.cancel()
        task, self._task = self._task or self._finish(), None
        return task.throw(*exception)

    def close(self) -> None:
        """As `cancel`, for asyncio."""
        with contextlib.suppress(GeneratorExit):
            self.throw(GeneratorExit())

    async def _finish(self) -> T:
        try:
            try:
                await self._listen()
            except asyncio.CancelledError:
                if not self._must_collect():
                    raise
            return self.wait()
        except BaseException:
            self._undo()
            raise

    def _must_collect(self) -> bool:
        """For a task that is being cancelled. A read that has notified must not seem to have
        failed, or its caller would read again blocks that their owner has reused."""
        if self._native is None or not self._native.must_collect():
            return False
        _postpone_cancellation()
        return True

    async def _listen(self) -> None:
        listener = _Listener.enter()
        ring = (listener.bell, next(_TOKENS))
        try:
            with self._lock:
                self._has_waiter = True
            while not self._advance(lambda native: native.poll(ring)):
                await listener.expect(ring[1])
        finally:
            self._has_waiter = False
            listener.leave(ring[1])

    def _advance(self, step: Callable[[_native.Operation], tuple[Any] | None]) -> bool:
        """Takes `step` unless the operation is over, and says whether it is now."""
        native, conclude = self._native, self._conclude
        if native is not None and conclude is not None:
            try:
                if (value := step(native)) is None:
                    return False
                self._result = (conclude(value[0]),)
            except Error as error:
                if isinstance(error, DeadlineError) and native.is_lasting:
                    raise
                if self._explain:
                    self._explain(error)
                self._error = error.with_traceback(None)
            self._conclude = None
        return True


def run(start: Callable[[], Operation[T]], timeout: Timeout) -> T:
    """Starts an operation that is lent a caller's array, and waits for it."""
    try:
        return start().wait(timeout)
    except BaseException as error:
        # An interrupt can come just before the wait. Its traceback would keep the operation going.
        traceback.clear_frames(error.__traceback__)
        raise


def returning(filled: T, finishers: list[Callable[[], None]]) -> Callable[[object], T]:
    """Concludes an operation whose result is what its caller gave it."""

    def conclude(_: object) -> T:
        for finish in finishers:
            finish()
        return filled

    return conclude


def _postpone_cancellation() -> None:
    """Cancels this task at its next wait, unless it has left the `asyncio.timeout` that did it."""
    task = asyncio.current_task()
    assert task is not None

    def cancel_again() -> None:
        if sys.version_info < (3, 11):
            task.cancel()
        elif task.cancelling():
            task.uncancel()
            task.cancel()

    task.get_loop().call_soon(cancel_again)


class _Listener:
    """An event loop's bell, which it listens to while any of its tasks awaits an operation."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = _native.Bell()
        self._loop = loop
        self._tasks = 0
        self._sleepers: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.bell, self._answer)

    @classmethod
    def enter(cls) -> _Listener:
        loop = asyncio.get_running_loop()
        if (listener := _LISTENERS.get(loop)) is None:
            listener = _LISTENERS[loop] = cls(loop)
        listener._tasks += 1
        return listener

    def expect(self, token: int) -> asyncio.Future[None]:
        self._sleepers[token] = self._loop.create_future()
        return self._sleepers[token]

    def leave(self, token: int) -> None:
        self._sleepers.pop(token, None)
        self._tasks -= 1
        if self._tasks == 0:
            self._loop.remove_reader(self.bell)
            del _LISTENERS[self._loop]

    def _answer(self) -> None:
        for token in self.bell.answer():
            sleeper = self._sleepers.pop(token, None)
            if sleeper is not None and not sleeper.done():
                sleeper.set_result(None)


_LISTENERS: dict[asyncio.AbstractEventLoop, _Listener] = {}
_TOKENS = itertools.count()
