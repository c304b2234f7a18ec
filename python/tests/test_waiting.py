"""Non-blocking forms, asyncio, timeouts, request ids and steps."""

import asyncio
import contextlib
import gc
import pickle
import random
import signal
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import ANY

import numpy as np
import pytest
import torch
from conftest import PATIENCE, eventually, interrupted_just_before

import railcast


def test_an_operation_keeps_its_result(pair):
    receiving = pair[1].irecv(0, "x")
    assert not receiving.done()
    pair[0].send(1, "x", np.arange(3))
    got = receiving.wait(PATIENCE)
    receiving.cancel()
    assert receiving.done() and receiving.wait() is got


def test_stats_show_traffic_and_what_is_waiting(pair):
    waiting = pair[1].irecv(0, "later", step=2)
    pair[0].send(1, "x", np.ones(1000))
    pair[1].recv(0, "x", timeout=PATIENCE)
    stats = pair[1].stats()
    subject = {"operation": "recv", "peers": [0], "key": "later", "step": 2}
    assert stats["waiting"] == [{**subject, "age": ANY, "bytes_received": 0, "bytes": None}]
    assert stats["peers"][0]["bytes_received"] >= 8000 and not waiting.done()


def test_a_timeout_loses_nothing(pair):
    out = np.zeros(3, int)
    for timeout in 0, 0.01, -1, timedelta(milliseconds=10), timedelta(seconds=-1):
        with pytest.raises(TimeoutError) as timed_out:
            pair[1].recv(0, "x", out, timeout)
        assert timed_out.value.goes_on is False
    with pytest.raises(railcast.DeadlineError, match="goes on"):
        pair[0].send(1, "x", np.ones(50000), 0.01)
    assert pair[1].recv(0, "x", timeout=float("inf")).sum() == 50000
    assert not out.any()
    assert pickle.loads(pickle.dumps(timed_out.value)).goes_on is False


def test_a_send_can_be_waited_for_again(pair):
    big = np.ones(50000)
    for start, receive in [
        (lambda: pair[0].isend(1, "x", big), lambda: pair[1].recv(0, "x", timeout=PATIENCE)),
        (lambda: pair[0].ibroadcast(big), lambda: pair[1].broadcast(timeout=PATIENCE)),
    ]:
        sending = start()
        with pytest.raises(railcast.DeadlineError, match="goes on"):
            sending.wait(0.01)
        sending.cancel()
        assert not sending.done()
        assert receive().all()
        sending.wait(PATIENCE)


def test_done_takes_nothing_from_a_waiter(pair):
    with ThreadPoolExecutor(1) as thread:
        for n in range(50):
            receiving = pair[1].irecv(0, "x")
            waiting = thread.submit(receiving.wait, PATIENCE)
            pair[0].send(1, "x", np.full(1, n))
            while not receiving.done():
                time.sleep(0)
            assert waiting.result() == n

    async def main():
        receiving = pair[1].irecv(0, "x")
        task = asyncio.create_task(receiving)
        await asyncio.sleep(0)
        assert not receiving.done()
        pair[0].send(1, "x", np.ones(1))
        return await task

    assert asyncio.run(asyncio.wait_for(main(), PATIENCE)) == 1


def test_a_task_that_is_cancelled_before_it_starts_gives_the_receive_up(pair):
    out = np.zeros(1)

    async def main():
        kept = [pair[1].irecv(0, "x", out) for _ in range(3)]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(kept[0], 0)
        asyncio.ensure_future(kept[1]).cancel()
        await asyncio.sleep(0)
        kept[2].close()
        pair[0].send(1, "x", np.ones(1))
        assert (pair[1].recv(0, "x", timeout=PATIENCE), out) == (1, 0)

    asyncio.run(main())


def test_an_interrupt_at_any_moment_gives_the_receive_up(pair):
    out, interrupts = np.zeros(1), []
    # Python drops an interrupt that comes in a finalizer, so leave none to run.
    gc.collect()
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for microseconds in range(1, 40, 2):
            try:
                signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
                pair[1].recv(0, "x", out, PATIENCE)
            except KeyboardInterrupt as interrupt:
                interrupts.append(interrupt)
    finally:
        signal.signal(signal.SIGALRM, previous)
    pair[0].send(1, "x", np.ones(1))
    assert (pair[1].recv(0, "x", timeout=PATIENCE), out, len(interrupts)) == (1, 0, 20)


@pytest.mark.parametrize("size", [3, 50000])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("into", [False, True])
def test_a_tensor_that_comes_with_an_interrupt_goes_to_the_next_receive(pair, size, named, into):
    options = {"request_id": pair[1].request_id()} if named else {}
    out = np.zeros(size, np.float32) if into else None
    for receive in [
        lambda: pair[1].recv(0, "x", out, PATIENCE, **options),
        lambda: pair[1].irecv(0, "x", out, **options).wait(PATIENCE),
    ]:
        options.update({"request_id": pair[1].request_id()} if named else {})
        with interrupted_just_before(lambda: pair[0].isend(1, "x", torch.ones(size))):
            receive()
        if into:
            out[:] = 7
        sending = pair[0].isend(1, "x", torch.zeros(size))
        first = pair[1].recv(0, "x", timeout=PATIENCE, **options)
        assert isinstance(first, torch.Tensor) and (first == 1).all()
        assert not pair[1].recv(0, "x", timeout=PATIENCE).any()
        sending.wait(PATIENCE)


def test_interrupts_at_any_moment_lose_nothing_of_a_stream(pair):
    count, got, interrupts = 3000, [], 0
    for n in range(count):
        pair[0].send(1, "x", np.array(n))

    def interrupt(_, frame):
        # The test's own lines could lose a result, as any Python code can.
        if frame.f_globals["__name__"].startswith("railcast"):
            raise KeyboardInterrupt

    gc.collect()
    previous = signal.signal(signal.SIGALRM, interrupt)
    try:
        while len(got) < count:
            signal.setitimer(
                signal.ITIMER_REAL, random.Random(interrupts + len(got)).uniform(1e-6, 4e-5)
            )
            try:
                if len(got) % 2:
                    array = pair[1].recv(0, "x", timeout=PATIENCE)
                else:
                    array = pair[1].recv(0, "x", np.array(-1), PATIENCE)
            except KeyboardInterrupt:
                interrupts += 1
                continue
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
            got.append(int(array))
            assert got[-1] == len(got) - 1
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert interrupts > 0


@pytest.mark.parametrize("size", [3, 50000])
def test_a_receive_that_is_given_up_leaves_the_kind_of_array_alone(pair, size):
    for sent, out in (
        (torch.ones(size), np.zeros(size, "f4")),
        (np.ones(size), torch.zeros(size).double()),
    ):
        receiving = pair[1].irecv(0, "x", out)
        pair[0].send(1, "x", sent, PATIENCE)
        pair[0].send(1, "after", b"")
        pair[1].recv(0, "after", timeout=PATIENCE)
        receiving.cancel()
        assert type(pair[1].recv(0, "x", timeout=PATIENCE)) is type(sent)


def test_waiting_releases_the_gil(pair):
    with ThreadPoolExecutor(4) as threads:
        waits = [threads.submit(pair[1].recv, 0, str(n), None, PATIENCE) for n in range(4)]
        for n in reversed(range(4)):
            pair[0].send(1, str(n), np.full(20000, n), PATIENCE)
        assert [wait.result()[0] for wait in waits] == [0, 1, 2, 3]


def test_operations_are_awaited(pair):
    async def later(n):
        await asyncio.sleep(0.02)
        await pair[0].isend(1, str(n), np.full(1 + n % 2 * 9000, n))

    async def main():
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pair[1].irecv(0, "0"), 0.01)
        receives = asyncio.gather(*(pair[1].irecv(0, str(n)) for n in range(2000)))
        await asyncio.gather(*map(later, range(2000)))
        with pytest.raises(railcast.InvalidError):
            await pair[0].irecv(2, "x")
        return [got[-1] for got in await receives]

    assert asyncio.run(asyncio.wait_for(main(), PATIENCE)) == list(range(2000))


def test_a_request_is_delivered_once(pair):
    sender, node = pair
    request, first, second = node.request_id(), np.zeros(20000), np.zeros(20000)
    with pytest.raises(railcast.DeadlineError, match="goes on"):
        node.recv(0, "x", first, 0.01, request_id=request)
    sender.send(1, "x", np.full(20000, 1.0), PATIENCE)
    sender.send(1, "x", np.full(1, 2.0))
    assert (node.recv(0, "x", second, PATIENCE, request_id=request) == 1).all()
    assert not first.any()
    with pytest.raises(railcast.RequestError):
        node.recv(0, "x", request_id=request)

    request = node.request_id()
    node.irecv(0, "x", request_id=request).cancel()
    node.cancel(request)
    assert node.recv(0, "x", timeout=PATIENCE) == 2


def test_an_aborted_step_fails_its_operations_only(pair):
    doomed, spared = pair[1].irecv(0, "x", step=3), pair[1].irecv(0, "x", step=4)
    pair[0].send(1, "x", np.ones(1), step=4)
    pair[0].abort_step(3, "overflow")
    with pytest.raises(railcast.StepEndedError) as ended:
        doomed.wait(PATIENCE)
    assert (ended.value.step, ended.value.by, ended.value.reason) == (3, 0, "overflow")
    assert spared.wait(PATIENCE) == 1
    pair[0].close_step(4)
    with pytest.raises(railcast.StepEndedError):
        pair[0].send(1, "x", np.ones(1), step=4)


def test_closing_fails_what_is_pending(pair):
    ours, theirs = pair[0].irecv(1, "x"), pair[1].irecv(0, "x")
    with pair[0]:
        pair[0].send(1, "last", np.ones(1))
    with pytest.raises(railcast.ClosedError):
        ours.wait(PATIENCE)
    with pytest.raises(ConnectionError, match="rank 0 has left"):
        theirs.wait(PATIENCE)
    assert pair[1].recv(0, "last") == 1


def test_an_exception_leaves_the_block_without_waiting_for_peers(pair):
    with pytest.raises(KeyError), pair[0]:
        pair[0].isend(1, "never received", np.ones(50000))
        raise KeyError


def test_a_failure_keeps_no_array_alive(pair):
    def attempt():
        out = np.zeros(1 << 20)
        receiving = pair[1].irecv(0, "x", out)
        with contextlib.suppress(railcast.DeadlineError):
            receiving.wait(0)
        return weakref.ref(out)

    gc.disable()
    try:
        array = attempt()
        eventually(lambda: array() is None)
    finally:
        gc.enable()
