"""Peers that freeze, die, fork and exit, and arrays that must stay quiet."""

import os
import signal
import time

import numpy as np
import pytest
from conftest import PATIENCE

WORDS = 4 << 20


def freeze(child):
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)


def destinations(node):
    """An ordinary array, a pooled one, and slices of one: of whole pages, and not."""
    yield (whole := np.zeros(WORDS, np.uint32)), whole
    yield (whole := node.alloc(WORDS, np.uint32)), whole
    for margin in 1 << 14, 3:
        whole = node.alloc(WORDS + 2 * margin, np.uint32)
        yield whole, whole[margin:-margin]


def test_an_array_is_quiet_after_a_timeout_in_mid_transfer(with_child):
    node, child = with_child(
        f"""
        words = node.alloc({WORDS}, np.uint32)
        words[:] = np.arange(1, {WORDS} + 1)
        while True:
            node.send(0, "x", words)
        """,
        peer_timeout=PATIENCE,
    )
    expected = np.arange(1, WORDS + 1, dtype=np.uint32)
    for whole, out in destinations(node):
        receiving, deadline = node.irecv(1, "x", out), time.monotonic() + PATIENCE
        while not out[0] and not out[WORDS // 64] and time.monotonic() < deadline:
            pass
        freeze(child)
        receiving.cancel()
        whole[:] = 0xDEAD
        child.send_signal(signal.SIGCONT)
        # The transfer went on elsewhere, and the caller's edits did not reach it.
        assert np.array_equal(node.recv(1, "x", timeout=PATIENCE), expected)
        assert (whole == 0xDEAD).all()
        assert np.array_equal(node.recv(1, "x", out, PATIENCE), expected)


def test_a_broadcast_that_is_given_up_goes_on_elsewhere(pair):
    root, node = pair
    for whole, out in destinations(node):
        whole[:] = 5
        with pytest.raises(TimeoutError):
            node.broadcast(out, timeout=0)
        assert node.skip_broadcast() and (whole == 5).all()
        whole[:] = 6
        root.broadcast(np.ones(WORDS, np.uint32), timeout=PATIENCE)
        assert (whole == 6).all()
        # What is sent from it now is what the caller sees.
        sending = node.isend(0, "x", whole)
        assert (root.recv(1, "x", timeout=PATIENCE) == 6).all()
        sending.wait(PATIENCE)


def test_a_relay_that_gives_up_passes_on_none_of_its_later_edits(job):
    root, *relays, last = job(4)
    sent = np.arange(1, WORDS + 1, dtype=np.uint32)
    for outs in zip(*map(destinations, relays), strict=True):
        relaying = [node.ibroadcast(out) for node, (_, out) in zip(relays, outs, strict=True)]
        receiving, sending = last.ibroadcast(), root.ibroadcast(sent)
        deadline = time.monotonic() + PATIENCE
        for operation, (whole, out) in zip(relaying, outs, strict=True):
            while not (out[0] or operation.done()) and time.monotonic() < deadline:
                time.sleep(1e-4)
            operation.cancel()
            whole[:] = 0xDEAD
        assert np.array_equal(receiving.wait(PATIENCE), sent)
        sending.wait(PATIENCE)
        assert all((whole == 0xDEAD).all() for whole, _ in outs)
        for node in relays:
            node.skip_broadcast()


def test_a_region_follows_its_array_when_a_receive_into_that_is_given_up(pair):
    owner, user = pair
    cache = owner.alloc(1 << 18, np.uint8)
    handle = owner.expose(cache).handle
    owner.irecv(1, "x", cache, request_id=owner.request_id()).cancel()
    cache[:] = 3
    assert (user.read_pages(handle, [(0, 0, 1 << 18)], np.zeros_like(cache), PATIENCE) == 3).all()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_peer_is_named(with_child, fate):
    node, child = with_child("node.send(0, 'up', b''); time.sleep(600)", peer_timeout=1)
    node.recv(1, "up", timeout=PATIENCE)
    child.send_signal(fate)
    with pytest.raises(ConnectionError, match="rank 1") as lost:
        node.recv(1, "x", np.zeros(4), PATIENCE)
    assert lost.value.peer == 1


def test_ctrl_c_interrupts_a_wait(with_child):
    node, child = with_child("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        out = np.zeros(50000)
        try:
            print("waiting")
            node.recv(0, "x", out)
        except KeyboardInterrupt:
            print("interrupted")
        print(node.recv(0, "x").sum(), out.sum())
    """)
    assert child.stdout.readline() == "waiting\n"
    time.sleep(0.1)
    child.send_signal(signal.SIGINT)
    assert child.stdout.readline() == "interrupted\n"
    node.send(1, "x", np.ones(50000), PATIENCE)
    assert child.stdout.readline() == "50000.0 0.0\n"


def test_exit_without_close_delivers_what_was_sent(with_child):
    node, child = with_child("""
        import threading
        threading.Thread(target=node.recv, args=(0, "never"), daemon=True).start()
        pending = node.irecv(0, "never", node.alloc(1 << 20)), node.isend(0, "big", np.ones(50000))
        node.expose(np.zeros(9), writable=True)
        node.publish("weights", 1, np.zeros(9))
        node.send(0, "last", np.arange(3))
    """)
    assert child.wait(PATIENCE) == 0
    assert node.recv(1, "last", timeout=PATIENCE).tolist() == [0, 1, 2]


def test_a_forked_child_neither_uses_the_node_nor_disturbs_it(with_child):
    node, child = with_child(f"""
        pooled, received, out = node.alloc(1 << 20), node.recv(0, "first"), node.alloc({WORDS})
        pooled[:] = 1
        receiving = node.irecv(0, "second", out)
        for _ in range(3):
            if (pid := os.fork()) == 0:
                assert pooled.all() and received.all()
                pooled[:] = received[:] = out[:] = 0
                for use in receiving.wait, lambda: node.send(0, "x", pooled), lambda: node.alloc(1):
                    try:
                        use()
                        os._exit(3)
                    except railcast.ClosedError:
                        pass
                sys.exit(0)
            print(os.waitpid(pid, 0)[1])
        print(pooled.all(), received.all(), receiving.wait().all())
    """)
    node.send(1, "first", np.ones(50000), PATIENCE)
    node.send(1, "second", np.ones(WORDS, np.float32), PATIENCE)
    assert child.stdout.read().split() == ["0", "0", "0", "True", "True", "True"]
    assert child.wait(PATIENCE) == 0
