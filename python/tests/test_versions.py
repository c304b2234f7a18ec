"""Publishing and fetching whole arrays: lifetimes, snapshots, relays and failures."""

import subprocess
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import PATIENCE, found, received, sent
from test_processes import freeze
from test_sharing import PAGE, model

import railcast

LARGE = 48 << 20


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(1, 256, size, np.uint8)


def test_versions_are_served_until_withdrawn(pair):
    publisher, fetcher = pair
    waiting = fetcher.ifetch("policy", 1)
    with publisher.publish("policy", 1, {"w": torch.ones(50000), "n": np.arange(3)}):
        with waiting.wait(PATIENCE) as first:
            assert first.number == 1 and first.arrays["w"].sum() == 50000
            assert not first.arrays["n"].flags.writeable
        publisher.publish("policy", 2, np.full(9, 2))
    assert first.arrays["n"].tolist() == [0, 1, 2]
    latest = fetcher.fetch("policy", timeout=PATIENCE)
    assert (latest.number, latest.arrays.tolist()) == (2, [2] * 9)
    with pytest.raises(railcast.GoneError):
        fetcher.fetch("policy", 1, PATIENCE)


@pytest.mark.parametrize("pooled", [False, True])
def test_a_fetch_fills_arrays_that_are_then_the_callers_again(job, pooled):
    nodes, weights = job(3), {"w": torch.rand(600, 500), "b": np.arange(7)}
    w = nodes[1].alloc((600, 500), torch.float32) if pooled else torch.zeros(500, 600).T
    out = {"b": np.zeros(7, int), "w": w}
    with nodes[0].publish("policy", 3, weights):
        with pytest.raises(railcast.MismatchError, match='"w"'):
            nodes[1].fetch("policy", timeout=PATIENCE, out={**out, "w": torch.zeros(300000)})
        assert not out["b"].any()
        filling, plain = nodes[1].ifetch("policy", out=out), nodes[1].ifetch("policy")
        version = filling.wait(PATIENCE)
        assert version.number == 3 and version.arrays is out and torch.equal(w, weights["w"])
        w.zero_()
        version.withdraw()
        for other in plain.wait(PATIENCE), nodes[2].fetch("policy", timeout=PATIENCE):
            assert torch.equal(other.arrays["w"], weights["w"])
        assert not w.any()


def test_a_fetch_that_is_given_up_writes_no_more_and_can_be_repeated(pair):
    weights, out = np.ones(32 << 20, np.uint8), np.zeros(32 << 20, np.uint8)
    with pair[0].publish("policy", 1, weights):
        for turn in range(8):
            fetch = pair[1].ifetch("policy", out=out)
            time.sleep(0.001 * turn)
            fetch.cancel()
            out[:] = 9
            assert pair[1].fetch("policy", timeout=PATIENCE, out=np.zeros_like(out)).arrays.all()
            assert (out == 9).all()


def test_a_fetch_into_the_arrays_that_publish_the_version_leaves_them_or_is_refused(pair):
    whole = torch.arange(200_000.0)
    ours = {"a": whole[:100_000], "b": whole[100_000:]}
    with pair[0].publish("policy", 1, ours):
        pair[0].fetch("policy", timeout=PATIENCE, out=ours)
        with pytest.raises(railcast.InvalidError, match="shares memory with the version"):
            pair[0].fetch("policy", timeout=PATIENCE, out={"a": ours["b"], "b": ours["a"]})
        assert torch.equal(whole, torch.arange(200_000.0))


def test_a_fetch_into_arrays_that_relay_the_version_never_reads_what_it_has_written(pair):
    whole = torch.arange(200_000.0)
    weights = {"a": whole[:100_000], "b": whole[100_000:]}
    with pair[0].publish("policy", 1, weights), pair[1].fetch("policy", 1, PATIENCE) as held:
        ours = held.arrays
        pair[1].fetch("policy", timeout=PATIENCE, out={"a": ours["b"], "b": ours["a"]})
        assert torch.equal(torch.cat([ours["b"], ours["a"]]), whole)


def test_a_fetch_into_tied_weights_needs_equal_values(pair):
    tied, untied, ours = model(tied=True), model(tied=False), model(tied=True)
    with pair[0].publish("policy", 1, tied.state_dict()):
        pair[1].fetch("policy", timeout=PATIENCE, out=ours.state_dict())
    assert torch.equal(ours[2].weight, tied[0].weight)
    with pair[0].publish("policy", 2, untied.state_dict()), pytest.raises(railcast.MismatchError):
        pair[1].fetch("policy", 2, PATIENCE, out=ours.state_dict())


def test_of_versions_that_nobody_holds_the_latest_two_are_kept(pair):
    publisher, fetcher = pair
    held, arrays = publisher.publish("w", 0, np.zeros(PAGE)), []
    for number in range(1, 9):
        array = np.full(PAGE, number)
        arrays.append(weakref.ref(array))
        publisher.publish("w", number, array)
    del array
    assert [array() is not None for array in arrays] == [False] * 6 + [True] * 2
    assert [fetcher.fetch("w", n, PATIENCE).arrays[0] for n in (0, 7, 8)] == [0, 7, 8]
    with pytest.raises(railcast.GoneError):
        fetcher.fetch("w", 6, PATIENCE)
    held.withdraw(PATIENCE)


def test_a_publisher_that_fetches_gets_arrays_of_its_own(pair):
    weights = np.ones(PAGE)
    with pair[0].publish("w", 1, weights):
        fetched = pair[0].fetch("w", timeout=PATIENCE)
    weights[:] = 2
    assert (fetched.arrays == 1).all()
    with pytest.raises(railcast.GoneError):
        pair[1].fetch("w", 1, PATIENCE)


def test_a_fetch_fails_when_nobody_is_left_to_publish(job):
    nodes = job(3)
    fetching = nodes[2].ifetch("never")
    nodes[0].close(PATIENCE)
    time.sleep(0.05)
    assert not fetching.done()
    nodes[1].close(PATIENCE)
    with pytest.raises(railcast.PeerLostError):
        fetching.wait(PATIENCE)


def test_a_fetch_after_a_version_waits_for_a_later_one_and_gets_the_latest(pair):
    publisher, fetcher = pair
    publisher.publish("w", 1, np.full(3, 1))
    current = fetcher.fetch("w", timeout=PATIENCE, after=None)
    with pytest.raises(railcast.DeadlineError) as raised:
        fetcher.fetch("w", timeout=0.05, after=current, out=np.zeros(3, int))
    assert not raised.value.out_is_incomplete and not raised.value.goes_on
    waiting = fetcher.ifetch("w", after=current)
    publisher.publish("w", 5, np.full(3, 5))
    assert waiting.wait(PATIENCE).number == 5
    publisher.publish("w", 6, np.full(3, 6))
    assert fetcher.fetch("w", timeout=PATIENCE, after=1).arrays[0] == 6
    with pytest.raises(railcast.InvalidError, match="not both"):
        fetcher.fetch("w", 6, after=1)


@pytest.mark.parametrize("how", [{"copy": True}, {"delta": True}, {"dtype": np.float32}])
def test_a_snapshot_lets_training_go_on(pair, how):
    weights = {"w": np.ones(300_000, np.float32), "n": np.arange(3)}
    with pair[0].publish("w", 1, weights, **how):
        weights["w"] += 1
        weights["n"] += 1
        fetched = pair[1].fetch("w", timeout=PATIENCE).arrays
    assert (fetched["w"] == 1).all() and fetched["n"].tolist() == [0, 1, 2]


@pytest.mark.parametrize("wanted", ["whole", "columns", "cast"])
def test_arrays_that_change_under_a_version_are_an_error_that_says_what_was_written(pair, wanted):
    weights = torch.ones(4000, 3000)
    out = torch.zeros(4000, 3000, dtype=torch.bfloat16 if wanted == "cast" else None)
    ours = railcast.Shard(out[:, 1000:], (0, 1000)) if wanted == "columns" else out
    with pair[0].publish("w", 1, weights):
        weights[-1, -1] = 2
        with pytest.raises(railcast.Error, match=r"checksum.*`out` is incomplete") as raised:
            pair[1].fetch("w", timeout=PATIENCE, out=ours)
    assert raised.value.out_is_incomplete and out.max() == 1


def test_a_relay_whose_arrays_were_changed_is_passed_over(job):
    nodes, weights, out = job(3), noise(3 << 20), np.zeros(3 << 20, np.uint8)
    with nodes[0].publish("w", 1, weights), nodes[1].fetch("w", timeout=PATIENCE, out=out):
        out[1 << 20] += 1
        assert np.array_equal(nodes[2].fetch("w", timeout=PATIENCE).arrays, weights)


def test_a_crowd_takes_one_copy_from_the_publisher(job):
    nodes, weights = job(5), noise(LARGE)
    fetches = [node.ifetch("w", out=np.zeros_like(weights)) for node in nodes[1:]]
    with nodes[0].publish("w", 1, weights):
        versions = [fetch.wait(PATIENCE) for fetch in fetches]
    assert all(np.array_equal(version.arrays, weights) for version in versions)
    assert sent(nodes[0]) < 1.05 * LARGE


def test_filling_arrays_withdraws_the_older_version_that_they_serve(job):
    nodes, out = job(3), np.zeros(1 << 20, np.uint8)
    with nodes[0].publish("w", 1, noise(1 << 20, 1)), nodes[0].publish("w", 2, noise(1 << 20, 2)):
        versions = [nodes[1].fetch("w", number, PATIENCE, out=out) for number in (1, 2)]
        before = sent(nodes[1])
        assert np.array_equal(nodes[2].fetch("w", 1, PATIENCE).arrays, noise(1 << 20, 1))
        assert sent(nodes[1]) < before + 10_000
        versions[0].withdraw(PATIENCE)
        assert np.array_equal(nodes[2].fetch("w", 2, PATIENCE).arrays, noise(1 << 20, 2))
        assert received(nodes[2], 1) >= 1 << 20


RELAY = """
    version = node.fetch("w")
    print("whole")
    time.sleep(600)
"""


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_reader_whose_relay_fails_goes_on_with_what_it_lacks(with_child, fault):
    publisher, relay = with_child(RELAY, elastic=True, peer_timeout=2 * PATIENCE)
    settings = {name: relay.settings[name] for name in ("addr", "provider", "peer_timeout")}
    weights = noise(4 * LARGE)
    with railcast.join_late(**settings) as reader:
        version = publisher.publish("w", 1, weights)
        assert relay.stdout.readline() == "whole\n"
        fetch = reader.ifetch("w")
        while received(reader, 1) < LARGE // 2:
            pass
        relay.kill() if fault == "killed" else freeze(relay)
        assert np.array_equal(fetch.wait(PATIENCE).arrays, weights)
        assert received(reader, 0) < weights.nbytes - LARGE // 4
        version.withdraw(PATIENCE)
        relay.kill()


def test_a_fetch_that_waits_follows_its_name_to_another_publisher(job):
    nodes = job(3)
    with nodes[0].publish("w", 1, np.full(3, 1)):
        nodes[2].fetch("w", timeout=PATIENCE)
    fetch = nodes[2].ifetch("w")
    nodes[1].publish("w", 2, np.full(3, 2))
    assert fetch.wait(PATIENCE).number == 2


def test_two_versions_are_not_fetched_into_one_array_at_once(pair):
    out = np.zeros(LARGE, np.uint8)
    with (
        pair[0].publish("w", 1, np.full_like(out, 1)),
        pair[0].publish("w", 2, np.full_like(out, 2)),
    ):
        pair[1].fetch("w", 1, PATIENCE)
        first, second = (pair[1].ifetch("w", number, out=out) for number in (1, 2))
        with pytest.raises(railcast.InvalidError, match="being filled with another version"):
            second.wait(PATIENCE)
        assert (first.wait(PATIENCE).arrays == 1).all()


@pytest.mark.parametrize("other_ranks", [None, [1, 2]])
@pytest.mark.parametrize("is_other_first", [False, True])
def test_publishers_that_disagree_on_their_lowest_rank_are_told_so(
    job, other_ranks, is_other_first
):
    nodes, why = job(3), r"different `ranks`; rank 1 .* starts with 0, .* starts with 1"

    def publish(rank, ranks):
        return nodes[rank].publish("policy", 1, {f"layer {rank}": np.ones(4)}, ranks=ranks)

    other = publish(1, other_ranks) if is_other_first else None
    version = publish(0, [0, 1])
    if other is None:
        nodes[0].send(1, "published", b"")
        nodes[1].recv(0, "published", timeout=PATIENCE)
        with pytest.raises(railcast.MismatchError, match=why):
            publish(1, other_ranks)
    for part in filter(None, [version, other]):
        with pytest.raises(railcast.MismatchError, match=why):
            part.ready(PATIENCE)
    with pytest.raises(railcast.MismatchError, match=why):
        nodes[2].fetch("policy", 1, timeout=PATIENCE)


@pytest.mark.parametrize(
    "fate", ["os.kill(os.getpid(), 9)", "os.kill(os.getpid(), signal.SIGSTOP)", "1 / 0"]
)
def test_fetches_fail_if_the_trainer_is_lost_before_it_has_published(provider, fate):
    settings, first = found(3, provider=provider, peer_timeout=2)
    code = f"""import os, signal, railcast
node = railcast.join(rank=2, **{settings!r})
{fate}"""
    with subprocess.Popen([sys.executable, "-c", code]) as trainer, ThreadPoolExecutor() as threads:
        try:
            joining = threads.submit(first)
            second = railcast.join(rank=1, **settings)
            nodes = joining.result(), second
            for fetch in [node.ifetch("policy") for node in nodes]:
                with pytest.raises(railcast.PeerLostError, match=r"rank 2 .* about to publish"):
                    fetch.wait(PATIENCE)
        finally:
            trainer.kill()
    # The survivors can go on.
    fetch = nodes[0].ifetch("policy")
    nodes[1].publish("policy", 1, {"w": np.ones(3)})
    assert fetch.wait(PATIENCE).number == 1
    for node in nodes:
        node.iclose()
