"""Filling a tensor is a write in place, and autograd hears of it."""

import contextlib
import signal
import threading
import time

import numpy as np
import pytest
import torch
from conftest import PATIENCE
from test_arrays import OnlyDLPack, carry
from test_processes import freeze

import railcast


def forward(tensor):
    """A loss whose gradient depends on the tensor's values."""
    return (tensor * torch.ones_like(tensor, requires_grad=True)).abs().sum()


def assert_stale(loss):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def destinations(node, size):
    """Each is a tensor that a forward pass uses, and the array that is filled."""
    yield (plain := torch.ones(size)), plain
    yield (parameter := torch.nn.Parameter(torch.ones(size))), parameter
    yield (base := torch.ones(size + 7)), base[7:]
    yield (base := torch.ones(size + 7))[:3], base[7:]
    yield (norm := torch.nn.LayerNorm(size)).weight, norm.state_dict()["weight"]
    yield (pooled := node.alloc(size, torch.float32)), pooled
    yield (wrapped := torch.ones(size)), OnlyDLPack(wrapped)
    yield (viewed := torch.ones(size)), viewed.numpy()


@pytest.mark.parametrize("size", [4, 50000])
@pytest.mark.parametrize("way", ["recv", "broadcast", "read_pages"])
def test_backward_raises_after_a_fill(with_child, way, size):
    node, _ = with_child(f"""
        twos = np.full({size}, 2, np.float32)
        node.send(0, "handle", node.expose(twos).handle)
        while node.recv(0, "go"):
            if {way!r} == "recv":
                node.send(0, "x", twos)
            elif {way!r} == "broadcast":
                node.broadcast({{"w": twos}}, root=1)
    """)
    handle = node.recv(1, "handle", timeout=PATIENCE)
    start = {
        "recv": lambda out: node.irecv(1, "x", out),
        "broadcast": lambda out: node.ibroadcast({"w": out}, root=1),
        "read_pages": lambda out: node.iread_pages(handle, [(0, 0, 4 * size)], out),
    }[way]
    for used, out in destinations(node, size):
        before = forward(used)
        filling = start(out)
        assert_stale(before)
        meanwhile = forward(used)
        node.send(1, "go", b"!")
        filling.wait(PATIENCE)
        assert_stale(meanwhile)
        # No mark comes late, when the operation is collected.
        after = forward(used)
        del filling
        after.backward()
    node.send(1, "go", b"")


def test_strided_and_staged_tensors_are_marked(pair):
    lazy = torch.ones(6, dtype=torch.complex64).conj()
    for out in torch.ones(6, 4).T, lazy, lazy.imag:
        for mode in contextlib.nullcontext, torch.no_grad, torch.inference_mode:
            loss = forward(out)
            with mode():
                carry(pair, torch.ones(out.shape, dtype=out.dtype), out)
            assert_stale(loss)


@pytest.mark.parametrize("end", ["cancel", "timeout", "drop", "death"])
def test_a_fill_that_fails_halfway_is_marked(with_child, end):
    size = 16 << 20
    node, child = with_child(f"node.send(0, 'x', np.ones({size}, 'f4'))", peer_timeout=3)
    out = torch.zeros(size)
    receiving, deadline = node.irecv(1, "x", out), time.monotonic() + PATIENCE
    while not (out[0] or out[size // 64]) and time.monotonic() < deadline:
        pass
    freeze(child)
    loss = forward(out[:9])
    if end == "cancel":
        receiving.cancel()
    elif end == "drop":
        del receiving
    else:
        if end == "death":
            child.send_signal(signal.SIGKILL)
        # It succeeds if the last byte came before the sender was frozen.
        with contextlib.suppress(railcast.Error):
            receiving.wait(0 if end == "timeout" else PATIENCE)
    assert_stale(loss)


def test_a_forward_pass_in_the_handler_of_a_timeout_is_good(pair):
    out = torch.ones(4)
    try:
        pair[1].recv(0, "x", out, timeout=0)
    except TimeoutError:
        loss = forward(out)
    loss.backward()


@pytest.mark.parametrize("news", ["notification", "notification on a thread", "pipe"])
def test_each_write_to_an_exposed_tensor_is_marked(with_child, news):
    node, child = with_child("""
        while handle := node.recv(0, "handle"):
            node.read_pages(handle, [(0, 0, 8)], np.zeros(2, "f4"), notify=("read", b""))
            node.recv(0, "go")
            node.write_pages(handle, [(0, 0, 8)], np.ones(2, "f4"), notify=("written", b""))
            print("written")
    """)
    passed = []

    def train():
        for used, array in destinations(node, 1024):
            with node.expose(array, writable=True) as region:
                only_read, written = forward(used), forward(used)
                node.send(1, "handle", region.handle)
                node.recv(1, "read", timeout=PATIENCE)
                only_read.backward()
                node.send(1, "go", b"")
                if news == "pipe":
                    child.stdout.readline()
                else:
                    node.recv(1, "written", timeout=PATIENCE)
                assert_stale(written)
                forward(used).backward()
        passed.append(True)

    if news == "notification on a thread":
        (trainer := threading.Thread(target=train)).start()
        trainer.join()
    else:
        train()
    assert passed


def test_inference_tensors_are_filled(pair):
    with torch.inference_mode():
        outs = [torch.zeros(6), torch.zeros(12)[::2], pair[1].alloc(6, torch.float32)]
        outs.append(torch.zeros(6, dtype=torch.complex64).conj().imag)
    for value, mode in (1, contextlib.nullcontext), (2, torch.inference_mode):
        for out in outs:
            with mode():
                assert carry(pair, np.full(6, value, np.float32), out).tolist() == [value] * 6
    pair[1].expose(outs[0], writable=True).revoke(PATIENCE)


def test_sources_are_not_marked(pair):
    node, other = pair
    for used, array in destinations(node, 50000):
        loss = forward(used)
        carry(pair, array)
        spreading = node.ibroadcast(array)
        other.broadcast(None, timeout=PATIENCE)
        spreading.wait(PATIENCE)
        node.publish(str(time.monotonic_ns()), 1, array).withdraw(PATIENCE)
        node.expose(array).revoke(PATIENCE)
        with other.expose(np.zeros(9), writable=True) as region:
            node.write_pages(region.handle, [(0, 0, 8)], array, PATIENCE)
        loss.backward()
