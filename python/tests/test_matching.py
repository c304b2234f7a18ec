"""Which broadcast a call means: steps, repeats after a timeout, and groups."""

import functools
import gc
import time

import numpy as np
import pytest
import torch
from conftest import PATIENCE, interrupted_just_before

import railcast


def time_out(call):
    with pytest.raises(railcast.DeadlineError):
        call()


def test_steps_match_in_any_order_and_apart_from_calls_without_one(pair):
    sends = [pair[0].ibroadcast(np.array(step), step=step) for step in (0, 9, 4)]
    sends.append(pair[0].ibroadcast(np.array(-1)))
    assert [pair[1].broadcast(timeout=PATIENCE, step=s) for s in (4, None, 0, 9)] == [4, -1, 0, 9]
    for sending in sends:
        sending.wait(PATIENCE)
    for node in pair:
        with pytest.raises(railcast.InvalidError, match="step 9"):
            node.broadcast(np.array(0), step=9)


@pytest.mark.parametrize("matching", [{"step": 5}, {"resume": True}])
@pytest.mark.parametrize("first_is_own", [False, True])
@pytest.mark.parametrize("repeat_is_own", [False, True])
@pytest.mark.parametrize("root_is_first", [False, True])
def test_a_repeat_resumes(job, matching, first_is_own, repeat_is_own, root_is_first):
    root, node, other = job(3)
    weights = {"w": torch.arange(60000.0).reshape(200, 300), "b": b"bias"}
    first, second = ({"w": np.zeros(60000, "f4"), "b": bytearray(4)} for _ in range(2))
    for _ in range(2):
        time_out(lambda: node.broadcast(first if first_is_own else None, timeout=0.01, **matching))
    receiving = other.ibroadcast(**matching)
    if root_is_first:
        root.broadcast(weights, timeout=PATIENCE, **matching)
    repeat = node.ibroadcast(second if repeat_is_own else None, **matching)
    if not root_is_first:
        root.broadcast(weights, timeout=PATIENCE, **matching)
    got = repeat.wait(PATIENCE)
    assert got["b"] == b"bias" and not first["w"].any()
    if repeat_is_own:
        assert got is second and (second["w"] == np.arange(60000)).all()
    else:
        assert torch.equal(got["w"], weights["w"])
    assert torch.equal(receiving.wait(PATIENCE)["w"], weights["w"])


@pytest.mark.parametrize("matching", [{"step": 5}, {"resume": True}])
def test_a_root_that_repeats_sends_once_what_it_first_gave(pair, matching):
    ours = np.ones(50000)
    for _ in range(2):
        time_out(lambda: pair[0].broadcast(ours, timeout=0.01, **matching))
        ours[:] = 2
    assert (pair[1].broadcast(timeout=PATIENCE, **matching) == 1).all()
    assert pair[0].broadcast(ours, timeout=PATIENCE, **matching) is ours
    sending = pair[0].ibroadcast(np.array(3))
    assert pair[1].broadcast(timeout=PATIENCE) == 3
    sending.wait(PATIENCE)


def test_a_repeat_into_arrays_that_do_not_fit_is_a_mismatch(pair):
    tied = np.zeros(3)
    for step, ours in enumerate([{"a": np.zeros(4), "b": tied}, {"a": tied, "b": tied}]):
        time_out(lambda step=step: pair[1].broadcast(timeout=0, step=step))
        pair[0].broadcast({"a": np.ones(3), "b": np.arange(3.0)}, timeout=PATIENCE, step=step)
        with pytest.raises(railcast.MismatchError):
            pair[1].broadcast(ours, timeout=PATIENCE, step=step)


@pytest.mark.parametrize("late", [0, 1])
def test_without_a_step_the_next_call_is_refused_until_it_says_what_it_means(pair, late):
    def call(rank, value, **options):
        return pair[rank].ibroadcast(np.array(value) if rank == 0 else None, **options)

    time_out(lambda: call(1 - late, 10).wait(0.01))
    for _ in range(2):
        with pytest.raises(railcast.InvalidError, match=r"resume=True.*skip_broadcast.*step="):
            call(1 - late, 10).wait(PATIENCE)
    assert call(late, 10).wait(PATIENCE) == 10
    assert pair[1 - late].skip_broadcast() and not pair[1 - late].skip_broadcast()
    calls = [call(0, 11), call(1, 0)]
    assert [each.wait(PATIENCE) for each in calls] == [11, 11]


@pytest.mark.parametrize("own", [False, True])
def test_a_broadcast_that_ends_with_an_interrupt_can_be_resumed(pair, own):
    ours = np.zeros(50000) if own else None
    with interrupted_just_before(lambda: pair[0].broadcast(np.ones(50000), timeout=PATIENCE)):
        pair[1].broadcast(ours, timeout=PATIENCE)
    with pytest.raises(railcast.InvalidError, match="given up"):
        pair[1].broadcast(ours)
    if own:
        ours[:] = 7
    assert (pair[1].broadcast(ours, timeout=PATIENCE, resume=True) == 1).all()


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("afterwards", ["drop", "wait", "drop a repeat"])
def test_nothing_that_becomes_of_a_skipped_operation_undoes_the_skip(pair, resume, afterwards):
    root, node = pair
    first = root.ibroadcast(np.array(1))
    time_out(functools.partial(first.wait, 0.01))
    if afterwards == "drop a repeat":
        root.ibroadcast(np.array(1), resume=True)
    else:
        assert root.skip_broadcast()
    if afterwards == "wait":
        time_out(functools.partial(first.wait, 0.01))
    del first
    gc.collect()
    sends = [root.ibroadcast(np.array(value), resume=resume) for value in (2, 3)]
    assert [node.broadcast(timeout=PATIENCE) for _ in range(3)] == [1, 2, 3]
    for sending in sends:
        sending.wait(PATIENCE)


def test_only_the_latest_steps_that_were_given_up_are_kept(pair):
    for step in range(5):
        time_out(lambda step=step: pair[1].broadcast(timeout=0, step=step))
        pair[0].broadcast(np.array(step), timeout=PATIENCE, step=step)
    with pytest.raises(railcast.InvalidError, match="step 1"):
        pair[1].broadcast(step=1)
    assert [pair[1].broadcast(timeout=PATIENCE, step=step) for step in (2, 3, 4)] == [2, 3, 4]


def test_ending_a_step_ends_its_broadcast(job):
    nodes = job(3)
    sending, receiving = nodes[0].ibroadcast(np.ones(50000), step=1), nodes[1].ibroadcast(step=1)
    nodes[2].abort_step(1, "not me")
    assert receiving.wait(PATIENCE).all()
    with pytest.raises(railcast.IncompleteError, match="not me"):
        sending.wait(PATIENCE)

    receiving = nodes[1].ibroadcast(step=2)
    nodes[0].abort_step(2, "overflow")
    for call in (
        receiving.wait,
        nodes[2].ibroadcast(step=2).wait,
        nodes[0].ibroadcast(b"", step=2).wait,
    ):
        with pytest.raises(railcast.StepEndedError, match="overflow"):
            call(PATIENCE)


def test_groups_with_different_names_are_independent(pair):
    names = [None, "", "actor", "critic"]
    sends = [pair[0].group([0, 1], name).ibroadcast(np.array(n), 0) for n, name in enumerate(names)]
    for n, name in reversed(list(enumerate(names))):
        assert pair[1].group([1, 0], name=name).broadcast(None, 0, PATIENCE) == n
    for sending in sends:
        sending.wait(PATIENCE)


def test_a_version_that_is_only_held_keeps_no_wait_spinning(pair):
    def work_of_a_wait():
        before = time.thread_time()
        time_out(lambda: pair[0].recv(1, "never", timeout=0.04))
        return time.thread_time() - before

    with pair[0].publish("w", 1, np.ones(50000)):
        assert min(work_of_a_wait() for _ in range(10)) < 0.005
