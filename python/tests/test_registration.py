"""Arrays that stay registered: unasked when they are sent again, and by `register`.

Only a fabric registers anything, so the counts are checked over tcp and the bytes over both.
"""

import mmap
import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest
import torch
from conftest import PATIENCE
from test_processes import freeze

import railcast

SIZE = 1 << 20
WORDS = 16 << 20

ECHO_SUMS = """
    while (how := node.recv(0, "how")) != b"end":
        if how == b"send":
            arrays = {"": node.recv(0, "x")}
        elif how == b"broadcast":
            arrays = node.broadcast()
        else:
            with node.fetch("policy", int(how)) as version:
                arrays = version.arrays
        total = sum(int(np.asarray(array).sum()) for array in arrays.values())
        node.send(0, "sum", np.array(total))
"""

SEND_FOR_EVER = f"""
    words = np.arange(1, {WORDS} + 1, dtype=np.uint32)
    while True:
        node.send(0, "x", words)
"""

SEND_STRIDED_FOR_EVER = f"""
    words = np.arange(1, {WORDS} + 1, dtype=np.uint32).repeat(2)[::2]
    while True:
        node.send(0, "x", words)
"""


class Sender:
    """Rank 0, whose peer in another process answers with the sum of what it got."""

    def __init__(self, node, provider):
        self.node, self.has_nic, self.version = node, provider == "tcp", 0

    def count(self, arrays, how="send"):
        """Sends arrays that must arrive as they are, and returns how many registrations it took."""
        node, before = self.node, self.node.stats()["registrations"]
        expected = sum(int(it.sum()) for it in ([arrays] if how == "send" else arrays.values()))
        self.version += 1
        node.send(1, "how", (str(self.version) if how == "publish" else how).encode())
        if how == "publish":
            with node.publish("policy", self.version, arrays):
                assert node.recv(1, "sum", timeout=PATIENCE) == expected
        else:
            if how == "send":
                node.send(1, "x", arrays, PATIENCE)
            else:
                node.broadcast(arrays, timeout=PATIENCE)
            assert node.recv(1, "sum", timeout=PATIENCE) == expected
        return node.stats()["registrations"] - before

    def pins(self, arrays, how="send", times=1):
        assert self.count(arrays, how) == times * self.has_nic

    def reuses(self, arrays, how="send"):
        assert self.count(arrays, how) == 0


@pytest.fixture
def sender(with_child, provider):
    node, _ = with_child("sys.modules['torch'] = None\nif True:" + ECHO_SUMS)
    return Sender(node, provider)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(1e-3)


def ones(kind, size=SIZE):
    return np.ones(size, np.uint8) if kind == "numpy" else torch.ones(size, dtype=torch.uint8)


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data_ptr()


def bounced(node):
    return node.stats()["bounced_bytes"]


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_an_array_and_its_views_are_pinned_once_and_let_go_when_it_is_freed(sender, kind):
    array = ones(kind)
    sender.pins(array[5000:])
    for view in array, array[: SIZE // 2], array.reshape(16, -1):
        array += 1
        sender.reuses(view)
    assert sender.node.stats()["registered_bytes"] == SIZE * sender.has_nic
    alive = weakref.ref(array)
    del array, view
    assert alive() is None
    wait_until(lambda: sender.node.stats()["registered_bytes"] == 0)


def test_a_state_dict_is_pinned_once_for_broadcasts_and_versions(sender):
    model = torch.nn.Sequential(*(torch.nn.Linear(size, 64, bias=False) for size in (1000, 4000)))
    for step, how in enumerate(["broadcast", "broadcast", "publish", "publish"]):
        for weight in model.state_dict().values():
            weight.fill_(step)
        sender.pins(model.state_dict(), how, times=0 if step else 2)


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_an_array_at_the_address_of_a_freed_one_is_pinned_anew(sender, kind):
    addresses = []
    for turn in range(40):
        array = ones(kind, 50_000)
        array += turn
        addresses.append(address(array))
        sender.pins(array)
        del array
    assert len(set(addresses)) < len(addresses), "no address was reused"


def test_a_storage_that_is_freed_and_allocated_again_is_pinned_anew(sender):
    tensor = ones("torch")
    for step in range(5):
        sender.pins(tensor.fill_(step))
        sender.reuses(tensor)
        tensor.untyped_storage().resize_(0)
        tensor.untyped_storage().resize_(SIZE)
    wait_until(lambda: sender.node.stats()["registered_bytes"] == 0)


def test_a_tensor_that_has_been_sent_can_be_cloned_lazily_and_shared(sender):
    tensor = ones("torch")
    sender.pins(tensor)
    clone = tensor._lazy_clone()
    sender.pins(tensor.add_(1))
    sender.reuses(clone.add_(2))
    assert not tensor.is_shared() and tensor.share_memory_().is_shared()
    sender.pins(tensor)
    assert tensor.max() == 2 and clone.max() == 3


def test_a_numpy_array_that_has_been_sent_can_be_resized_and_is_pinned_anew(sender):
    array = ones("numpy")
    for size in SIZE // 2, 8 * SIZE, SIZE:
        sender.pins(array)
        array.resize(size, refcheck=False)
    sender.pins(array)
    array.sort()
    sender.reuses(array)
    array.__setstate__(np.full(SIZE, 3, np.uint8).__reduce__()[2])
    sender.pins(array)


def test_memory_whose_end_cannot_be_seen_is_pinned_at_each_call_unless_registered(sender):
    mapping = mmap.mmap(-1, SIZE)
    for array in np.frombuffer(mapping, np.uint8), torch.from_numpy(ones("numpy")):
        sender.pins(array)
        sender.pins(array)
        with sender.node.register(array):
            assert sender.node.stats()["registered_bytes"] == SIZE * sender.has_nic
            sender.reuses(array)
            sender.reuses(array[5000:])
        assert sender.node.stats()["registered_bytes"] == 0


@pytest.mark.parametrize("kind", ["numpy", "torch"])
def test_a_received_array_is_pinned_once_and_anew_when_its_pages_are_remapped(pair, provider, kind):
    def pins_to_return(array):
        before = pair[1].stats()["registrations"]
        sending = pair[1].isend(0, "x", array)
        assert (pair[0].recv(1, "x", timeout=PATIENCE) == array).all()
        sending.wait(PATIENCE)
        return pair[1].stats()["registrations"] - before

    for _ in range(3):
        sending = pair[0].isend(1, "x", ones(kind))
        received = pair[1].recv(0, "x", timeout=PATIENCE)
        sending.wait(PATIENCE)
        assert [pins_to_return(received) for _ in range(2)] == [provider == "tcp", 0]
        if (child := os.fork()) == 0:
            del received
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        received += 1
        assert [pins_to_return(received) for _ in range(2)] == [provider == "tcp", 0]
        del received


def test_a_registration_keeps_its_arrays_until_it_is_closed_or_dropped(pair):
    node = pair[0]
    for end in lambda held: held[0].close(), list.clear:
        array = ones("numpy")
        held = [node.register({"a": array, "tied": array, "none": array[:0]})]
        with pytest.raises(ValueError, match="resize"):
            array.resize(3, refcheck=False)
        alive = weakref.ref(array)
        del array
        assert alive() is not None
        end(held)
        assert alive() is None and node.stats()["registered_bytes"] == 0

    with pytest.raises(railcast.InvalidError, match="'swapped': only an array in host memory"):
        node.register({"swapped": np.zeros(SIZE, ">u4")})
    node.close(PATIENCE)
    with pytest.raises(railcast.ClosedError):
        node.register(ones("numpy"))


@pytest.mark.parametrize("kind", ["numpy", "torch", "pooled"])
def test_a_registered_array_is_filled_with_no_bounce(with_child, provider, kind):
    node, child = with_child(f"""
        ours = np.zeros({SIZE}, np.uint8)
        node.send(0, "handle", node.expose(ours).handle)
        handle = node.recv(0, "handle")
        while True:
            ours[:] = node.recv(0, "value")
            node.send(0, "x", ours)
            node.broadcast({{"a": ours[:{SIZE // 2}], "b": ours[{SIZE // 2}:]}}, root=1)
            node.recv(0, "write")
            node.write_pages(handle, [(0, 0, {SIZE})], ours, notify=("written", b""))
    """)
    whole = node.alloc(SIZE + 6, np.uint8) if kind == "pooled" else ones(kind, SIZE + 6)
    whole[:] = 1
    out = whole[3:-3]
    handle = node.recv(1, "handle", timeout=PATIENCE)
    node.send(1, "handle", node.expose(out, writable=True).handle)

    def write():
        node.send(1, "write", b"")
        node.recv(1, "written", timeout=PATIENCE)

    def bounced_by_each_way(value):
        node.send(1, "value", np.uint8(value))
        for fill in [
            lambda: node.recv(1, "x", out, PATIENCE),
            lambda: node.broadcast({"a": out[: SIZE // 2], "b": out[SIZE // 2 :]}, 1, PATIENCE),
            lambda: node.read_pages(handle, [(0, 0, SIZE)], out, PATIENCE),
            write,
        ]:
            out[:], before = 0, bounced(node)
            fill()
            assert (out == value).all() and (whole[:3] == 1).all() and (whole[-3:] == 1).all()
            yield bounced(node) - before

    with node.register(whole):
        assert list(bounced_by_each_way(7)) == [0] * 4
        before = node.stats()["registrations"]
        assert list(bounced_by_each_way(8)) == [0] * 4
        assert node.stats()["registrations"] == before
    assert list(bounced_by_each_way(9)) == [SIZE * (provider == "tcp")] * 4
    assert child.poll() is None


def test_relays_fill_registered_arrays_in_place_and_pass_on_none_of_their_later_edits(job):
    root, *others = job(4)
    sent = np.arange(1, WORDS // 4 + 1, dtype=np.uint32)
    outs = [np.zeros_like(sent) for _ in others]
    registrations = [node.register(out) for node, out in zip(others, outs, strict=True)]
    for gives_up in False, True:
        operations = [node.ibroadcast(out) for node, out in zip(others, outs, strict=True)]
        sending = root.ibroadcast(sent)
        if gives_up:
            for operation, out in zip(operations[:2], outs, strict=False):
                wait_until(lambda out=out: out[0])
                operation.cancel()
                out[:] = 0xDEAD
            assert np.array_equal(operations[2].wait(PATIENCE), sent)
            sending.wait(PATIENCE)
            assert all((out == 0xDEAD).all() for out in outs[:2])
        else:
            assert all(np.array_equal(it.wait(PATIENCE), sent) for it in operations)
            sending.wait(PATIENCE)
            assert [bounced(node) for node in others] == [0] * 3
            for out in outs:
                out[:] = 0
    for registration in registrations:
        registration.close()


def start_receiving(node, out):
    """A receive into `out`, of which the first bytes have come."""
    out[:] = 0
    receiving, deadline = node.irecv(1, "x", out), time.monotonic() + PATIENCE
    while not out[0]:
        assert time.monotonic() < deadline
    return receiving


def freeze_in_mid_transfer(node, child, out):
    """A receive into `out` whose sender is frozen. Over tcp it has reads in flight."""
    for _ in range(20):
        receiving = start_receiving(node, out)
        freeze(child)
        time.sleep(0.1)
        if not receiving.done():
            return receiving
        child.send_signal(signal.SIGCONT)
    raise AssertionError("every transfer was over too soon")


def test_a_registered_array_is_quiet_once_its_receive_is_given_up(with_child):
    node, _ = with_child(SEND_FOR_EVER)
    expected, out = np.arange(1, WORDS + 1, dtype=np.uint32), np.zeros(WORDS, np.uint32)
    with node.register(out):
        for turn in range(4):
            receiving = start_receiving(node, out)
            if turn % 2:
                receiving.cancel()
            del receiving
            out[::-1] = 0xDEAD
            assert np.array_equal(node.recv(1, "x", timeout=PATIENCE), expected)
            assert (out == 0xDEAD).all()


@pytest.mark.parametrize("provider", ["tcp"])
@pytest.mark.parametrize("give_up", [lambda held: held[0].cancel(), list.clear])
def test_giving_up_waits_without_the_gil_for_a_sender_that_wakes(with_child, give_up):
    node, child = with_child(SEND_FOR_EVER, peer_timeout=PATIENCE)
    out = np.zeros(WORDS, np.uint32)
    with node.register(out):
        held = [freeze_in_mid_transfer(node, child, out)]
        waking, start = threading.Timer(0.5, child.send_signal, [signal.SIGCONT]), time.monotonic()
        waking.start()
        give_up(held)
        assert 0.5 <= time.monotonic() - start < PATIENCE / 2
        out[::-1] = 0xDEAD
        received = node.recv(1, "x", timeout=PATIENCE)
        assert np.array_equal(received, np.arange(1, WORDS + 1)) and (out == 0xDEAD).all()


@pytest.mark.parametrize("fate", ["killed", "frozen", "frozen and given up"])
def test_a_lost_sender_holds_a_registered_array_no_longer_than_the_peer_timeout(
    with_child, provider, fate
):
    # A neighbour reads a contiguous array with no help, so freezing its sender would stop nothing.
    sender = SEND_FOR_EVER if provider == "tcp" else SEND_STRIDED_FOR_EVER
    node, child = with_child(sender, peer_timeout=2)
    out = np.zeros(WORDS, np.uint32)
    with node.register(out):
        receiving, start = freeze_in_mid_transfer(node, child, out), time.monotonic()
        if fate == "killed":
            child.kill()
        if fate == "frozen and given up":
            with pytest.raises(railcast.DeadlineError):
                receiving.wait(0)
        else:
            with pytest.raises(railcast.PeerLostError):
                receiving.wait(PATIENCE)
        assert time.monotonic() - start < 2 + 3
        out[::-1] = 0xDEAD
        child.send_signal(signal.SIGCONT)
        time.sleep(0.5)
        assert (out == 0xDEAD).all()


@pytest.mark.parametrize("provider", ["tcp"])
def test_closing_the_node_ends_the_wait_for_a_frozen_sender(with_child):
    node, child = with_child(SEND_FOR_EVER, peer_timeout=2)
    out = np.zeros(WORDS, np.uint32)
    registration = node.register(out)
    receiving = freeze_in_mid_transfer(node, child, out)
    node.iclose()
    with pytest.raises(railcast.ClosedError):
        receiving.wait(PATIENCE)
    out[::-1] = 0xDEAD
    child.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    assert (out == 0xDEAD).all()
    registration.close()
