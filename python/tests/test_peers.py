"""Nodes with no job, and ranks that return."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import PATIENCE

import railcast


@pytest.fixture
def start(provider):
    nodes = []

    def start(**settings):
        nodes.append(railcast.start(provider=provider, **settings))
        return nodes[-1]

    yield start
    for node in nodes:
        node.iclose()


def test_one_side_connects_and_the_other_hears_of_it_and_of_its_leaving(start):
    a, b = start(), start()
    peer, back = a.connect(b.address(), PATIENCE), b.next_arrival(PATIENCE)
    a.send(peer, "state", {"step": 3, "w": np.arange(4)})
    a.disconnect(peer, PATIENCE)
    assert b.next_departure(PATIENCE) == back
    assert b.recv(back, "state", timeout=PATIENCE)["w"].tolist() == [0, 1, 2, 3]
    with pytest.raises(railcast.PeerLostError) as raised:
        a.send(peer, "x", b"")
    assert raised.value.peer == peer


def test_start_ignores_a_launcher(start, monkeypatch):
    torchrun = {"RANK": "3", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    ours = {"RAILCAST_RANK": "1", "RAILCAST_WORLD_SIZE": "2", "RAILCAST_ADDR": "127.0.0.1:1"}
    for name, value in {**torchrun, **ours, "RAILCAST_ELASTIC": "1"}.items():
        monkeypatch.setenv(name, value)
    node = start()
    assert (node.rank, node.world_size, node.listening_at) == (0, 1, None)


def test_a_host_and_port_can_be_awaited_and_given_up(start):
    a, b = start(), start(addr="127.0.0.1:0")

    async def meet():
        return await asyncio.gather(a.iconnect(b.listening_at), b.inext_arrival())

    peer, _ = asyncio.run(meet())
    assert a.connect(b.listen("localhost:0"), PATIENCE) == peer
    assert a.connect(b.listening_at.encode(), PATIENCE) == peer
    b.close(PATIENCE)
    with pytest.raises(railcast.DeadlineError):
        a.connect(b.listening_at, timeout=0.1)
    with pytest.raises(railcast.PeerLostError):
        a.connect(b.address(), PATIENCE)


@pytest.mark.parametrize("address", ["no port", "host:0", b"", b"garbage", 7100, None])
def test_what_is_no_address_is_refused(address):
    with railcast.start() as node, pytest.raises(railcast.InvalidError):
        node.connect(address)


def test_a_version_of_a_restarted_trainer_comes_after_any_of_the_old(start):
    replica, version = start(), None
    for step in (9, 8):
        trainer = start()
        trainer.connect(replica.address(), PATIENCE)
        trainer.publish("policy", step, {"w": np.array([step])})
        version = replica.fetch("policy", after=version, timeout=PATIENCE)
        assert (version.number, version.arrays["w"][0]) == (step, step)
        trainer.close(PATIENCE)
        replica.next_departure(PATIENCE)


def test_listening_beyond_loopback_needs_a_token():
    with railcast.start() as node, pytest.raises(railcast.InvalidError, match="RAILCAST_TOKEN"):
        node.listen("0.0.0.0:0")


def test_handles_reach_a_region_and_a_group(start):
    root, *others = start(), start(), start()
    cache = np.arange(64.0).reshape(8, 8)
    with root.expose([cache]) as region:
        for node in others:
            out = np.zeros((1, 8))
            node.read_blocks(region.handle, remote=[3], out=[out], local=[0], timeout=PATIENCE)
            assert np.array_equal(out[0], cache[3])
    group = root.group([root.rank, *(root.next_arrival(PATIENCE) for _ in others)])
    receiving = [
        node.group(group.handle).ibroadcast(None, node.connect(region.handle, PATIENCE))
        for node in others
    ]
    group.broadcast(cache, root.rank, PATIENCE)
    assert all(np.array_equal(it.wait(PATIENCE), cache) for it in receiving)


def test_each_rank_of_a_training_job_is_killed_and_restored_from_a_live_one(provider):
    example = Path(__file__).parents[2] / "examples/elastic_training.py"
    environment = {**os.environ, "RAILCAST_PROVIDER": provider}
    output = subprocess.check_output(
        [sys.executable, example], env=environment, text=True, timeout=PATIENCE
    )
    assert output.count("goes on from step") == output.count("undisturbed") == 3


def test_a_fetch_fails_when_its_trainer_goes_before_publishing(job, start):
    replica, _ = job(2)
    for _ in range(2):
        trainer = start()
        peer = replica.connect(trainer.address(), PATIENCE)
        fetch = replica.ifetch("policy")
        assert not fetch.done()
        trainer.close(PATIENCE)
        for attempt in fetch, replica.ifetch("policy"):
            with pytest.raises(railcast.PeerLostError) as raised:
                attempt.wait(PATIENCE)
            assert raised.value.peer == peer

    trainer = start()
    replica.connect(trainer.address(), PATIENCE)
    fetch = replica.ifetch("policy")
    trainer.publish("policy", 1, np.ones(3))
    assert fetch.wait(PATIENCE).number == 1


@pytest.mark.parametrize("client_comes", ["before", "after"])
@pytest.mark.parametrize("caller", ["replica", "trainer"])
def test_another_peer_hides_no_loss_of_the_trainer(start, caller, client_comes):
    replica, trainer, client = start(), start(), start()
    if caller == "replica":
        peer = replica.connect(trainer.address(), PATIENCE)
    else:
        trainer.connect(replica.address(), PATIENCE)
        peer = replica.next_arrival(PATIENCE)
    trainer.publish("policy", 1, np.ones(3))
    version = replica.fetch("policy", timeout=PATIENCE)
    if client_comes == "before":
        client.connect(replica.address(), PATIENCE)
    trainer.close(PATIENCE)
    client.connect(replica.address(), PATIENCE)
    with pytest.raises(railcast.PeerLostError) as raised:
        replica.fetch("policy", after=version, timeout=PATIENCE)
    assert raised.value.peer == peer


def test_a_versions_origin_tells_a_restarted_trainer_from_the_old(start):
    origins = []
    for _ in range(2):
        trainer, replicas = start(), [start(), start()]
        versions = [trainer.publish("policy", 1, np.ones(3))]
        for replica in replicas:
            replica.connect(trainer.address(), PATIENCE)
            versions.append(replica.fetch("policy", timeout=PATIENCE))
        origins += {version.origin for version in versions}
    assert len(origins) == len(set(origins)) == 2


@pytest.mark.parametrize("disconnects", [True, False])
def test_close_reports_a_lost_tensor_unless_its_peer_was_disconnected(with_child, disconnects):
    node, child = with_child("node.send(0, 'up', 1); time.sleep(100)")
    node.recv(1, "up", timeout=PATIENCE)
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    node.send(1, "request", b"x")
    child.kill()
    with pytest.raises(railcast.PeerLostError):
        node.recv(1, "done", timeout=PATIENCE)
    if disconnects:
        node.disconnect(1, PATIENCE)
    with contextlib.nullcontext() if disconnects else pytest.raises(railcast.PeerLostError):
        node.close(PATIENCE)
