"""torchft's own test of a transport, and replicas that its real manager restores."""

import os
import signal
import unittest
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torchft
from remote import spawn, together
from torchft.checkpointing.transport_test import make_state_dict, run_multi_recovery_test
from torchft.coordination import LighthouseServer

import railcast
from railcast.integrations.torchft import Transport

PATIENCE = timedelta(seconds=60)
CPU = torch.device("cpu")


@pytest.mark.parametrize("provider", ["shm", "tcp"])
@pytest.mark.parametrize("in_place", [False, True])
def test_torchfts_own_test_of_recovery(provider, in_place):
    own = (lambda: make_state_dict(CPU)) if in_place else None
    run_multi_recovery_test(unittest.TestCase(), lambda *_: Transport(own, provider=provider), CPU)


def test_what_fits_is_filled_in_place_and_all_else_is_new():
    def state(value, rows):
        tied = torch.full([1 << 20], value)
        return {
            "tied": [tied, tied.detach()],
            "view": tied[8:16],
            "expanded": torch.full([2], value).expand(3, 2),
            "unusual": [
                torch.tensor([value + 1j], dtype=torch.complex128).conj(),
                tied[:4].to_sparse(),
            ],
            "resized": torch.full([rows], value),
            "parameter": torch.nn.Parameter(torch.full([3], value)),
            "object": SimpleNamespace(tensor=torch.full([2], value), text=str(value)),
        }

    sent, own = {**state(1.0, 4), "more": torch.ones(2, 3).T}, state(0.0, 5)
    source, target = Transport(), Transport(lambda: own)
    # A step that fails to commit is sent again, and its state may have changed.
    for value in 1.0, 2.0:
        sent["tied"][0].fill_(value)
        source.send_checkpoint([1], 7, sent, PATIENCE)
        got = target.recv_checkpoint(0, source.metadata(), 7, PATIENCE)
        source.disallow_checkpoint()
        assert repr(got) == repr(sent) and (own["tied"][1] == value).all()
    assert got["parameter"].data_ptr() == own["parameter"].data_ptr()
    assert own["resized"].tolist() == [0] * 5
    assert source.node.stats()["regions"] == source.node.stats()["versions"] == []


def test_no_other_step_is_taken_for_the_one_asked_for():
    source, target = Transport(), Transport()
    source.send_checkpoint([1], 7, {"step": 7}, PATIENCE)
    with pytest.raises(TimeoutError):
        target.recv_checkpoint(0, source.metadata(), 8, timedelta(seconds=0.2))
    results = together(
        lambda: target.recv_checkpoint(0, source.metadata(), 8, PATIENCE),
        lambda: source.send_checkpoint([1], 8, {"step": 8}, PATIENCE),
    )
    assert results == [{"step": 8}, None]


def test_a_source_that_dies_is_an_error_before_the_timeout():
    with spawn(Transport) as source:
        metadata, target = source.metadata(), Transport()
        target.node.connect(bytes.fromhex(metadata.split()[1]))
        os.kill(source.pid, signal.SIGKILL)
        with pytest.raises(railcast.PeerLostError):
            target.recv_checkpoint(0, metadata, 1, PATIENCE)


def test_a_replica_that_is_left_with_two_states_neither_commits_nor_serves():
    own = {"w": torch.zeros(4)}
    source, target = Transport(), Transport(lambda: own)

    def recover(is_cut_off):
        source.send_checkpoint([1], 1, {"w": torch.ones(4)}, PATIENCE)
        if is_cut_off:
            source._offer[1].revoke()
        target.recv_checkpoint(0, source.metadata(), 1, PATIENCE)

    with pytest.raises(railcast.GoneError):
        recover(is_cut_off=True)
    target.disallow_checkpoint()
    for step in target.disallow_checkpoint, lambda: target.send_checkpoint([0], 1, own, PATIENCE):
        with pytest.raises(railcast.Error, match="two states"):
            step()
    recover(is_cut_off=False)
    target.disallow_checkpoint()
    target.disallow_checkpoint()


class Replica:
    def __init__(self, name, lighthouse, in_place):
        torch.manual_seed(ord(name))
        self.model = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 1))
        self.adam = torch.optim.AdamW(self.model.parameters())
        self.store = dist.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
        self.transport = Transport(self.state if in_place else None)
        self.manager = torchft.Manager(
            pg=torchft.ProcessGroupGloo(timeout=PATIENCE),
            state_dict=self.state,
            load_state_dict=self.load,
            checkpoint_transport=self.transport,
            min_replica_size=1,
            replica_id=name,
            rank=0,
            world_size=1,
            store_addr="localhost",
            store_port=self.store.port,
            lighthouse_addr=lighthouse,
        )
        self.wrapped = torchft.DistributedDataParallel(self.manager, self.model)
        self.optimizer = torchft.Optimizer(self.manager, self.adam)

    def state(self):
        return {"model": self.model.state_dict(), "adam": self.adam.state_dict()}

    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.adam.load_state_dict(state["adam"])

    def train(self, until):
        while self.manager.current_step() < until:
            self.optimizer.zero_grad()
            self.wrapped(torch.randn(4, 600)).square().mean().backward()
            self.optimizer.step()
        return [weight.tolist() for weight in self.model.parameters()]

    def received(self):
        return sum(peer["bytes_received"] for peer in self.transport.node.stats()["peers"])


@pytest.mark.parametrize("in_place", [False, True])
def test_a_manager_restores_a_replica_that_was_killed(in_place):
    lighthouse = LighthouseServer(bind="[::]:0", min_replicas=2, heartbeat_timeout_ms=2000)
    with spawn(Replica, "a", lighthouse.address(), in_place) as survivor:
        for name, until in ("b", 3), ("c", 6):
            with spawn(Replica, name, lighthouse.address(), in_place) as other:
                ours, theirs = together(
                    *(lambda it=it, n=until: it.train(n) for it in (survivor, other))
                )
                assert isinstance(ours, list) and ours == theirs
                received = other.received()
    # The weights, and both of AdamW's moments.
    assert received > 3 * 4 * 600 * 600
    lighthouse.shutdown()
