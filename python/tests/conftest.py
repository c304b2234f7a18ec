"""Jobs for tests: real nodes on loopback, in this process or in children that can be signalled."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import railcast
from railcast import _native

# Far beyond what anything here takes, so that a hang fails one test.
PATIENCE = 60

# A shell starts its background jobs with this signal ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def found(world_size, **settings):
    """Starts to join as rank 0, on a free port. Returns the others' settings, and the join."""
    listener = socket.create_server(("127.0.0.1", 0))
    settings = {
        "world_size": world_size,
        "addr": f"127.0.0.1:{listener.getsockname()[1]}",
        "join_timeout": PATIENCE,
        **settings,
    }
    ours = {name: str(value) for name, value in {**settings, "rank": 0}.items()}
    return settings, lambda: railcast.Node(_native.join(ours, "join", listener.detach()))


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def received(node, peer=None):
    """The bytes that have come from a peer, or from all."""
    peers = node.stats()["peers"]
    return sum(it["bytes_received"] for it in peers if peer in (None, it["rank"]))


def sent(node):
    return sum(peer["bytes_sent"] for peer in node.stats()["peers"])


@contextlib.contextmanager
def interrupted_just_before(act):
    """Expects Ctrl-C in the block, which another thread sends a moment before it calls `act`."""

    def interrupt():
        time.sleep(0.055)
        signal.raise_signal(signal.SIGINT)
        return act()

    with ThreadPoolExecutor(1) as thread:
        acting = thread.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            yield
        acting.result()


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in [name for name in os.environ if name.startswith("RAILCAST_")]:
        if name != "RAILCAST_LIBFABRIC":
            monkeypatch.delenv(name)


@pytest.fixture(params=["shm", "tcp"])
def provider(request):
    return request.param


@pytest.fixture
def job(provider):
    """`job(n)` is a list of n nodes, all in this process."""
    nodes = []

    def start(world_size, **settings):
        settings, first = found(world_size, provider=provider, **settings)
        start.settings = settings
        with ThreadPoolExecutor(world_size) as threads:
            joins = [threads.submit(first)]
            joins += [
                threads.submit(railcast.join, rank=r, **settings) for r in range(1, world_size)
            ]
            nodes.extend(join.result() for join in joins)
        return nodes[-world_size:]

    yield start
    for node in nodes:
        node.iclose()


@pytest.fixture
def pair(job):
    return job(2)


@pytest.fixture
def with_child(provider):
    """`with_child(code)` gives rank 0, and a process that runs `code` with rank 1 as `node`."""
    with contextlib.ExitStack() as cleanup:

        def start(code, **settings):
            settings, first = found(2, provider=provider, **settings)
            prologue = "import os, signal, sys, time\nimport numpy as np\nimport railcast\n"
            prologue += f"node = railcast.join(rank=1, **{settings!r})\n"
            command = [sys.executable, "-u", "-c", prologue + textwrap.dedent(code)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            child = cleanup.enter_context(subprocess.Popen(command, **pipes))
            cleanup.callback(child.kill)
            node = first()
            cleanup.callback(node.iclose)
            child.settings = settings
            return node, child

        yield start
