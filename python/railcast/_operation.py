"""Operations in flight, which can be waited on or awaited."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import threading
import traceback
from collections.abc import Callable, Coroutine, Generator
from datetime import timedelta
from typing import Any, TypeVar

from . import _native
from ._errors import DeadlineError, Error

T = TypeVar("T")
Timeout = float | timedelta | None


class Operation(Coroutine[Any, Any, T]):
    """An operation that has started, and makes progress by itself. Call `wait`, or `await` it.

    A timeout, an interrupt, a cancelled task, `cancel` and garbage collection all give it up.
    Nothing writes to the caller's arrays after that. A receive is undone and loses nothing, while
    a broadcast or a batch of pages goes on, since peers count on it. One that only reads an array,
    such as a send, is not given up: wait for it again to learn when the array may be changed.

    One thread or task may wait at a time, while any calls `done` or `cancel`.
    """

    __slots__ = ("_conclude", "_error", "_has_waiter", "_lock", "_native", "_result", "_task")

    def __init__(self, native: _native.Operation, conclude: Callable[[Any], T]) -> None:
        self._native = native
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
            self._advance(lambda: (self._native.wait(timeout),))
        finally:
            self._has_waiter = False
        if self._result is None:
            assert self._error is not None
            raise self._error
        return self._result[0]

    def done(self) -> bool:
        """Whether `wait` would return or raise at once. Unlike a timeout, this gives nothing up."""
        with self._lock:
            return self._advance(lambda: None if self._has_waiter else self._native.poll(None))

    def cancel(self) -> None:
        """Gives the operation up, unless `wait` or `done` has seen it finish."""
        self._native.give_up()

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
        self.cancel()
        task, self._task = self._task or self._finish(), None
        return task.throw(*exception)

    def close(self) -> None:
        """As `cancel`, for asyncio."""
        with contextlib.suppress(GeneratorExit):
            self.throw(GeneratorExit())

    async def _finish(self) -> T:
        listener = _Listener.enter()
        ring = (listener.bell, next(_TOKENS))
        try:
            with self._lock:
                self._has_waiter = True
            while not self._advance(lambda: self._native.poll(ring)):
                await listener.expect(ring[1])
        except BaseException:
            self.cancel()
            raise
        finally:
            self._has_waiter = False
            listener.leave(ring[1])
        return self.wait()

    def _advance(self, step: Callable[[], tuple[Any] | None]) -> bool:
        """Takes `step` unless the operation is over, and says whether it is now."""
        if (conclude := self._conclude) is not None:
            try:
                if (value := step()) is None:
                    return False
                self._result = (conclude(value[0]),)
            except Error as error:
                if isinstance(error, DeadlineError) and self._native.is_lasting:
                    raise
                self._error = error
            except BaseException:
                self.cancel()
                raise
            self._conclude = None
        return True


def run(start: Callable[[], Operation[T]], timeout: Timeout) -> T:
    """Starts an operation that fills a caller's array, and waits for it."""
    try:
        return start().wait(timeout)
    except BaseException as error:
        # An interrupt can come just before the wait. Its traceback would keep the operation going.
        traceback.clear_frames(error.__traceback__)
        raise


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
