"""Settings, late joiners, and torch.distributed."""

import signal
import socket
import subprocess
import sys
from datetime import timedelta

import numpy as np
import pytest
from conftest import PATIENCE, found

import railcast


def test_a_job_of_one_needs_no_settings():
    with railcast.join(rank=None, peer_timeout=timedelta(seconds=5)) as node:
        weights = {"w": np.ones(2)}
        assert (node.rank, node.world_size, node.ranks()) == (0, 1, [0])
        assert node.broadcast(weights) is weights


def test_a_bad_setting_is_refused_by_name():
    for name, value in {
        "provider": "pigeon",
        "rank": -1,
        "peer_timeout": "soon",
        "port": 1,
    }.items():
        with pytest.raises(ValueError, match=f"(?i){name}"):
            railcast.join(**{name: value})


def test_the_report_names_the_provider(pair, provider):
    assert [rail["provider"] for rail in pair[0].report()["rails"]] == [provider]


def test_a_join_that_times_out_names_the_missing():
    with pytest.raises(TimeoutError) as timed_out:
        found(3, join_timeout=0.2)[1]()
    assert timed_out.value.missing == [1, 2]


def test_a_signal_interrupts_a_join():
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with socket.create_server(("127.0.0.1", 0)) as mute, pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            railcast.join(rank=1, world_size=2, addr=f"127.0.0.1:{mute.getsockname()[1]}")
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_process_joins_late():
    settings, first = found(1, elastic=True)
    with first() as node, railcast.join_late(addr=settings["addr"]) as late:
        assert node.next_arrival(PATIENCE) == late.rank == 1
        late.send(0, "x", b"hello")
        assert node.recv(1, "x", timeout=PATIENCE) == b"hello"


def test_nodes_connect_with_no_rank_0():
    a, b = (railcast.join(rank=rank, elastic=True, provider="tcp", nics=["lo"]) for rank in (3, 5))
    with a, b:
        assert (a.connect(b.address()), b.connect(a.address())) == (5, 3)
        a.send(5, "x", b"hello")
        assert b.recv(3, "x", timeout=PATIENCE) == b"hello"


def test_a_torch_group_joins_with_no_settings(tmp_path, monkeypatch):
    program = f"""if True:
        import os, torch, torch.distributed as dist, railcast
        rank = int(os.environ["RAILCAST_RANK"])
        for name in [name for name in os.environ if name.startswith("RAILCAST_")]:
            del os.environ[name]
        dist.init_process_group("gloo", "file://{tmp_path}/store", rank=1 - rank, world_size=2)
        with railcast.join_torch() as node:
            assert node.rank == dist.get_rank()
            assert node.broadcast(torch.full((2,), node.rank), root=1).tolist() == [1, 1]
            loader = torch.utils.data.DataLoader(node.alloc(4, torch.int8), num_workers=1)
            assert [int(item) for item in loader] == [0] * 4
        dist.destroy_process_group()
    """
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = ["railcast", "launch", "-n", "2", "--", sys.executable, "-c", program]
    subprocess.run(launch, check=True, timeout=2 * PATIENCE)


def test_joining_through_torch_says_what_is_wrong():
    with pytest.raises(railcast.JoinError, match="init_process_group"):
        railcast.join_torch()
    with pytest.raises(ValueError, match="decides addr"):
        railcast.join_torch(addr="127.0.0.1:1")
