"""State trees: what comes is what was sent, in one call, with nothing pickled."""

import functools
import itertools
import math
import random
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import PATIENCE

import railcast

NUMBERS = itertools.count(1)


def by_send(pair, tree, out=None):
    receive = pair[1].irecv(0, "state", out)
    pair[0].send(1, "state", tree, PATIENCE)
    return receive.wait(PATIENCE)


def by_broadcast(pair, tree, out=None):
    sending = pair[0].ibroadcast(tree)
    came = pair[1].broadcast(out, 0, PATIENCE)
    sending.wait(PATIENCE)
    return came


def by_version(pair, tree, out=None):
    with pair[0].publish("state", next(NUMBERS), tree) as version:
        return pair[1].fetch("state", version.number, PATIENCE, out=out).arrays


each_way = pytest.mark.parametrize("carry", [by_send, by_broadcast, by_version])


def assert_same(came, sent):
    if isinstance(sent, dict):
        assert isinstance(came, Counter) == isinstance(sent, Counter)
        assert isinstance(came, dict) and list(came) == list(sent)
        came, sent = list(came.values()), list(sent.values())
    assert type(came) is type(sent)
    if isinstance(sent, list | tuple):
        for pair in zip(came, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, torch.Tensor):
        assert came.dtype == sent.dtype and came.shape == sent.shape
        assert torch.equal(*(it.contiguous().reshape(-1).view(torch.uint8) for it in (came, sent)))
    elif isinstance(sent, np.ndarray):
        np.testing.assert_array_equal(came, sent, strict=True)
    elif type(sent) is int:
        assert came == sent
    else:
        assert repr(came) == repr(sent)


class Trainer:
    def __init__(self, seed, steps):
        torch.manual_seed(seed)
        self.model = torch.nn.Sequential(torch.nn.Linear(200, 300), torch.nn.Dropout())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.1)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, 10)
        for _ in range(steps):
            self.step()

    def step(self):
        self.optimizer.zero_grad()
        self.model(torch.randn(4, 200)).square().sum().backward()
        self.optimizer.step()
        self.scheduler.step()

    def state(self):
        parts = {
            name: getattr(self, name).state_dict() for name in ("model", "optimizer", "scheduler")
        }
        return {**parts, "rng": (torch.get_rng_state(), random.getstate(), np.random.get_state())}


@each_way
@pytest.mark.parametrize("steps", [None, 0, 1])
def test_training_goes_on_from_a_state_that_has_travelled(pair, carry, steps):
    """With `steps`, it fills the state of a trainer that has taken so many."""
    restored = Trainer(1, steps or 0)
    out = None if steps is None else restored.state()
    trainer = Trainer(0, 3)
    state = carry(pair, trainer.state(), out)
    assert out is None or state is out
    assert_same(state, trainer.state())
    for name in "model", "optimizer", "scheduler":
        getattr(restored, name).load_state_dict(state[name])
    for it in trainer, restored:
        torch.set_rng_state(state["rng"][0].clone())
        it.step()
    assert_same(restored.state(), trainer.state())


@each_way
def test_values_keep_their_types_and_keys_stay_apart(pair, carry):
    packed = torch.arange(6, dtype=torch.uint8).view(2, 3).view(torch.float4_e2m1fn_x2)
    values = [
        None,
        True,
        0,
        -(10**5000),
        0.1,
        -0.0,
        math.nan,
        -math.inf,
        1j,
        "",
        "é\0\udc80",
        b"\xff",
    ]
    tree = {
        "values": values,
        "empty": ([], (), {}, b"", np.zeros((0, 3))),
        "keys": {0: np.ones(1), "0": np.zeros(1), "a/b": np.ones(2), "a": {"b": np.zeros(2)}},
        "layer._extra_state": None,
        "milestones": Counter([2, 6, 6]),
        7: {"array": "dict", "": packed},
    }
    for sent in tree, values, ("lone",), 3, {"only": None}:
        assert_same(carry(pair, sent), sent)


@each_way
def test_a_destination_keeps_its_arrays_and_takes_the_rest(pair, carry):
    sent = {"w": np.ones(9), "meta": {"lr": 0.5, "blob": b"longer"}, "extra": np.arange(2)}
    out = {"w": np.zeros(9), "meta": {"lr": 0.0, "blob": b""}, "extra": None}
    ours = out["w"]
    assert carry(pair, sent, out) is out and out["w"] is ours
    assert_same(out, sent)


@each_way
def test_lists_and_numbered_dicts_grow_to_what_was_sent(pair, carry):
    sent = {"state": {0: {"m": np.ones(2)}, 1: {"m": np.ones(3)}}, "history": [np.ones(1)] * 2}
    out = {"state": {0: {"m": np.zeros(2)}}, "history": [np.zeros(1)]}
    assert_same(carry(pair, sent, out), sent)
    assert_same(carry(pair, sent["history"], []), sent["history"])


@each_way
def test_a_branch_that_is_in_two_places_gets_both_its_values(pair, carry):
    shared = {"step": 0, "w": np.zeros(2)}
    sent = {name: {"step": step, "w": np.ones(2)} for step, name in enumerate("xy", 1)}
    assert_same(carry(pair, sent, {"x": shared, "y": shared}), sent)


def test_a_destination_with_no_place_for_what_was_sent_is_refused(pair):
    both = np.zeros(2, "<f4")
    with pair[0].publish("state", 1, {"a": np.ones(2, "f"), "b": np.ones(2, "f")}):
        for out in 5, {"a": both, "b": both.view(">f4")}:
            with pytest.raises(railcast.MismatchError):
                pair[1].fetch("state", 1, PATIENCE, out=out)


def test_a_tree_that_does_not_fit_stays_for_the_next_receive(pair):
    sent = {"a": [np.ones(3)], "b": 1}
    pair[0].send(1, "state", sent)
    for out in {"a": [np.zeros(4)], "b": 0}, {"a": [np.zeros(3)], "c": 0}, np.zeros(3):
        with pytest.raises(railcast.MismatchError):
            pair[1].recv(0, "state", out, PATIENCE)
    assert_same(pair[1].recv(0, "state", timeout=PATIENCE), sent)


def test_a_fetch_takes_only_the_branches_that_it_has(pair):
    sent = {"model": {"a": np.ones(2), "b": np.ones(3)}, "optimizer": [np.ones(4)], "step": 7}
    out = by_version(pair, sent, {"model": {"b": np.zeros(3)}, "step": None})
    assert_same(out, {"model": {"b": np.ones(3)}, "step": 7})


def test_publishers_trees_are_merged_and_must_agree_where_they_meet(job):
    nodes = job(3)
    for number, steps in (1, (7, 7)), (2, (7, 8)):
        for rank, step in enumerate(steps):
            state = {"layers": {rank: np.full(2, rank)}, "step": step}
            nodes[rank].publish("state", number, state, ranks=[0, 1])
    expected = {"layers": {0: np.full(2, 0), 1: np.full(2, 1)}, "step": 7}
    assert_same(nodes[2].fetch("state", 1, PATIENCE).arrays, expected)
    with pytest.raises(railcast.MismatchError, match="different values for 'step'"):
        nodes[2].fetch("state", 2, PATIENCE)


def nested(depth):
    return [nested(depth - 1)] if depth else np.ones(1)


def test_what_cannot_travel_is_refused_by_its_path(pair):
    assert_same(by_send(pair, nested(64)), nested(64))
    circle = []
    circle += [circle, circle]
    vast = functools.reduce(lambda half, _: [half, half], range(40), 0)
    for tree, why in [
        (nested(65), "more than 64 levels"),
        (circle, "contains itself"),
        (vast, "branches and leaves"),
        ({"a": [{1, 2}]}, r"'a\[0\]': a set"),
        ({"a": {(1, 2): 0}}, r"key \(1, 2\) in 'a'"),
        ({"a": [np.ones(1)], "a[0]": np.ones(1)}, "two arrays have the path"),
    ]:
        with pytest.raises(railcast.InvalidError, match=why):
            pair[0].send(1, "state", tree)
