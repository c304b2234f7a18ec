"""An array is its owner's again once a call returns or raises. No peer gets its later bytes."""

import asyncio
import contextlib
import signal
import time
import weakref

import numpy as np
import pytest
from conftest import PATIENCE, interrupted_just_before

import railcast

LARGE = 8 << 20


def time_out(operation):
    with pytest.raises(railcast.DeadlineError):
        operation.wait(0)
    return operation


def interrupt(operation):
    with interrupted_just_before(lambda: None):
        operation.wait(PATIENCE)
    return operation


def cancel(operation):
    operation.cancel()
    return operation


def cancel_task(operation):
    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(operation, 0.01))
    return operation


def drop(_):
    return None


@pytest.fixture(params=[time_out, interrupt, cancel, cancel_task, drop])
def give_up(request):
    return request.param


@pytest.fixture(params=["plain", "pooled", "strided"])
def ones(request):
    def make(node, size):
        if request.param == "pooled":
            array = node.alloc(size, np.uint8)
        else:
            array = np.zeros(2 * size, np.uint8)[:: 2 if request.param == "strided" else 1][:size]
        array[:] = 1
        return array

    return make


def test_a_send_that_is_given_up_is_delivered_as_it_was_sent(pair, give_up, ones):
    ours = ones(pair[0], 1 << 20)
    sending = give_up(pair[0].isend(1, "x", ours))
    ours[:] = 2
    assert (pair[1].recv(0, "x", timeout=PATIENCE) == 1).all()
    if sending:
        sending.wait(PATIENCE)


def test_so_are_those_that_wait_for_credit(pair):
    ours = np.zeros(4096)
    for n in range(200):
        ours[:] = n
        with contextlib.suppress(railcast.DeadlineError):
            pair[0].send(1, "x", ours.reshape(64, 64), timeout=0)
    ours[:] = -1
    for n in range(200):
        assert np.array_equal(pair[1].recv(0, "x", timeout=PATIENCE), np.full((64, 64), n))


def test_a_broadcast_that_its_root_gives_up_is_delivered_as_it_was_sent(job, give_up, ones):
    nodes = job(4)
    ours = ones(nodes[0], LARGE)
    early = [node.ibroadcast() for node in nodes[1:3]]
    give_up(nodes[0].ibroadcast(ours))
    ours[:] = 2
    for receiving in [*early, nodes[3].ibroadcast()]:
        assert (receiving.wait(PATIENCE) == 1).all()


@pytest.mark.parametrize("pooled", [False, True])
def test_a_sender_may_reuse_its_array_at_any_moment_after_giving_up(pair, pooled):
    ours = (pair[0].alloc if pooled else np.zeros)(4 << 20, np.uint8)
    delivered = 0
    for step in range(120):
        ours[:] = 1
        receiving = pair[1].irecv(0, "x", step=step)
        sending = pair[0].isend(1, "x", ours, step=step)
        time.sleep(step % 10 * 1e-4)
        if step % 3 == 0:
            sending.cancel()
        else:
            pair[0].abort_step(step, "stop")
            with contextlib.suppress(railcast.StepEndedError):
                sending.wait(PATIENCE)
        ours[::-4096] = 2
        with contextlib.suppress(railcast.StepEndedError):
            assert receiving.wait(PATIENCE).max() == 1
            delivered += 1
    assert delivered >= 40


@pytest.mark.parametrize("pooled", [False, True])
def test_pages_that_are_given_up_land_as_they_were_with_their_notification(pair, pooled):
    cache = (pair[1].alloc if pooled else np.zeros)(LARGE, np.uint8)
    ours, note = np.zeros(LARGE, np.uint8), np.zeros(1)
    with pair[1].expose(cache, writable=True) as region:
        for turn in range(1, 20):
            ours[:], note[:] = turn, turn
            with contextlib.suppress(railcast.DeadlineError):
                pages = [(0, LARGE // 2, LARGE // 2), (LARGE // 2, 0, LARGE // 2)]
                pair[0].write_pages(
                    region.handle, pages, ours, turn % 5 * 2e-4, notify=("done", note)
                )
            ours[::-4096], note[:] = 0, 0
            assert pair[1].recv(0, "done", timeout=PATIENCE) == turn
            assert (cache == turn).all()


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("writes", [False, True])
def test_a_batch_that_outlasts_a_revocation_fails(pair, pooled, writes):
    for turn in range(20):
        cache, ours = (
            (pair[0].alloc if pooled else np.zeros)(LARGE, np.uint8),
            np.ones(LARGE, np.uint8),
        )
        region = pair[0].expose(cache, writable=writes)
        start = pair[1].iwrite_pages if writes else pair[1].iread_pages
        batch = start(region.handle, [(0, 0, LARGE)], ours)
        time.sleep(turn % 10 * 2e-4)
        with contextlib.suppress(railcast.DeadlineError):
            region.revoke(timeout=0)
        has_landed = cache.all()
        cache[::-4096] = 2
        with contextlib.suppress(railcast.GoneError):
            batch.wait(PATIENCE)
            assert has_landed if writes else not ours.any()


def test_a_fetch_that_outlasts_a_withdrawal_is_told_so(pair):
    for number in range(20):
        ours = np.ones(LARGE, np.uint8)
        version, fetching = pair[0].publish("w", number, ours), pair[1].ifetch("w", number)
        time.sleep(number % 10 * 3e-4)
        with contextlib.suppress(railcast.DeadlineError):
            version.withdraw(timeout=0)
        ours[::-4096] = 2
        try:
            assert fetching.wait(PATIENCE).arrays.max() == 1
        except railcast.Error as error:
            assert "withdrew" in str(error) or "does not publish" in str(error)


def test_a_frozen_receiver_that_wakes_gets_no_later_bytes_and_pins_nothing(with_child):
    node, child = with_child(
        """
        node.recv(0, "offered")
        receiving = node.irecv(0, "x")
        os.kill(os.getpid(), signal.SIGSTOP)
        try:
            print("wrong" if receiving.wait().max() != 1 else "right")
        except railcast.PeerLostError:
            print("right")
        """,
        peer_timeout=1,
    )
    ours = np.ones(256 << 20, np.uint8)
    sending = node.isend(1, "x", ours)
    node.send(1, "offered", b"")
    with contextlib.suppress(railcast.PeerLostError):
        sending.wait(PATIENCE)
    ours[:] = 2
    freed, deadline = weakref.ref(ours), time.monotonic() + PATIENCE
    del ours
    while freed() is not None:
        assert time.monotonic() < deadline, "the array is still in memory"
        time.sleep(0.05)
    child.send_signal(signal.SIGCONT)
    assert child.stdout.readline() == "right\n"
