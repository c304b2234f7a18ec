"""Receives from any peer, and sends to oneself."""

import numpy as np
import pytest
from conftest import PATIENCE

import railcast


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_receive_from_any_peer_keeps_each_ones_order_and_loses_nothing(job, size):
    node, *others = job(3)
    with pytest.raises(TimeoutError, match='recv "x"'):
        node.recv_any([0, 1, 2], "x", 0.01)
    # Nobody waits for it, and yet it takes a large array off its sender.
    first = node.irecv_any([0, 1, 2], "x")
    others[1].send(0, "x", np.full(size, -1), PATIENCE)
    peer, array = first.wait(PATIENCE)
    assert (peer, array[0]) == (2, -1)

    # More than a sender has credit for.
    count = 9000 if size == 3 else 10
    sends = [it.isend(0, "x", np.full(size, n)) for n in range(count) for it in (node, *others)]
    came = {0: [], 1: [], 2: []}
    for _ in sends:
        peer, array = node.recv_any(came, "x", PATIENCE)
        came[peer].append(array[-1])
    assert list(came.values()) == [list(range(count))] * 3


def test_a_receive_from_any_peer_passes_over_one_that_has_left_but_not_one_that_is_lost(
    job, with_child
):
    node, first, second = job(3)
    first.send(0, "hello", np.ones(1))
    first.close()
    receive = node.irecv_any([1, 2], "x")
    second.send(0, "x", np.ones(1))
    assert receive.wait(PATIENCE)[0] == 2
    second.close()
    with pytest.raises(railcast.PeerLostError, match="has left"):
        node.recv_any([1, 2], "x", PATIENCE)

    node, child = with_child("node.send(0, 'up', np.ones(1)); time.sleep(100)", peer_timeout=2)
    node.recv(1, "up", timeout=PATIENCE)
    child.kill()
    with pytest.raises(railcast.PeerLostError, match="rank 1"):
        node.recv_any([0, 1], "x", PATIENCE)


def test_a_send_to_oneself_is_a_copy_that_ends_with_its_step(pair):
    node, array = pair[0], np.arange(100_000)
    node.send(0, "x", array[::2])
    node.send(0, "x", {"tree": 1})
    node.send(0, "x", array, step=1)
    array[:] = 0
    np.testing.assert_array_equal(
        node.recv(0, "x", np.empty(50_000, int)), np.arange(0, 100_000, 2)
    )
    assert node.recv(0, "x") == {"tree": 1}
    node.close_step(1)
    assert not node.stats()["unread"] and 0 not in [it["rank"] for it in node.stats()["peers"]]
