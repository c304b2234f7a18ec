"""Barriers, reductions and exchanges, against NumPy and PyTorch."""

import asyncio
import functools
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from conftest import PATIENCE, eventually

import railcast

UFUNCS = {
    "sum": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def results(operations):
    return [operation.wait(PATIENCE) for operation in list(operations)]


def failures(operations, kind):
    errors = []
    for operation in list(operations):
        with pytest.raises(kind) as raised:
            operation.wait(PATIENCE)
        errors.append(str(raised.value))
    return errors


@pytest.mark.parametrize("size", [1, 2, 5])
def test_reductions_agree_with_numpy_on_any_type_length_and_stride(job, size):
    nodes, die = job(size), random.Random(size)
    for seed in range(60):
        dtype = np.dtype(die.choice("?bBhHiIlLfd"))
        op = die.choice([*UFUNCS][: 4 if dtype.kind == "f" else None])
        share, stride = die.choice([0, 1, 7, 3001, 70_001]), die.choice([1, 1, 2, -1])
        values = np.random.default_rng(seed).normal(0, 50, (size, size * share * abs(stride)))
        whole = (values if dtype.kind == "f" else values.astype(np.int64) // 20).astype(dtype)
        arrays = [row[::stride] for row in whole]
        expected = functools.reduce(UFUNCS[op], arrays).copy().reshape(size, share)

        pairs = list(zip(nodes, arrays, strict=True))
        gathered = results(node.iall_gather(array) for node, array in pairs)
        assert all(np.array_equal(it, arrays) for it in gathered)
        parts = results(node.ireduce_scatter(it.reshape(size, share), op=op) for node, it in pairs)
        assert np.array_equal(parts, expected) and parts[0].dtype == dtype
        results(node.iall_reduce(array, op) for node, array in pairs)
        assert all(np.array_equal(array, expected.ravel()) for array in arrays)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("count", [1000, 3_000_001])
def test_halves_are_averaged_in_float32_and_rounded_once(job, dtype, count):
    nodes = job(3)
    tensors = [torch.randn(count).to(dtype) for _ in nodes]
    expected = (functools.reduce(torch.add, [it.float() for it in tensors]) / 3).to(dtype)
    results(node.iall_reduce(it, "avg") for node, it in zip(nodes, tensors, strict=True))
    assert all(torch.equal(tensor, expected) for tensor in tensors)


def test_unusual_elements(pair):
    for op, ours, theirs, expected in [
        ("max", [np.nan, 1.0], [1.0, np.nan], [np.nan, np.nan]),
        ("avg", [-3, 3], [0, 0], [-1, 1]),
        ("sum", np.complex64([1 + 2j]), np.complex64([3j]), [1 + 5j]),
        ("sum", np.array([1, 2], ">i4"), np.array([3, 4], "<i4"), [4, 6]),
    ]:
        arrays = [np.array(ours), np.array(theirs)]
        results(node.iall_reduce(it, op) for node, it in zip(pair, arrays, strict=True))
        assert all(np.array_equal(it, expected, equal_nan=True) for it in arrays)


def test_all_to_all_brings_new_arrays_or_fills_ours_and_names_a_misfit(job):
    nodes = job(3)

    def between(source, target):
        return torch.full([source * 700_001, 2 - target], 3 * source + target, dtype=torch.int8)

    def start(node, out=None):
        return node.iall_to_all([between(node.rank, to) for to in range(3)], out)

    outs = [[torch.zeros_like(between(source, to)) for source in range(3)] for to in range(3)]
    results(map(start, nodes, outs))
    for got in results(map(start, nodes)), outs:
        assert all(got[to][at].equal(between(at, to)) for to in range(3) for at in range(3))
    outs[0][1] = torch.zeros(5)
    ours, *theirs = map(start, nodes, outs)
    assert (
        "rank 1 sends i8[700001, 2], but rank 0 expects f32[5]" in failures([ours], ValueError)[0]
    )
    assert "rank 0 failed" in failures(theirs[:1], railcast.Error)[0]


def test_a_collective_goes_on_with_nobody_waiting(pair):
    arrays = [np.ones(1 << 22), np.ones(1 << 22)]
    started = [node.iall_reduce(array) for node, array in zip(pair, arrays, strict=True)]
    eventually(lambda: all((array == 2).all() for array in arrays))
    assert asyncio.run(asyncio.wait_for(started[0], PATIENCE)) is arrays[0]


def test_a_barrier_waits_for_the_last_and_shows_in_the_status(job):
    *early, late = job(3)
    barriers = [node.ibarrier() for node in early]
    eventually(lambda: any(it["key"] == "collective" for it in early[0].stats()["waiting"]))
    time.sleep(0.05)
    assert not any(barrier.done() for barrier in barriers)
    results([*barriers, late.ibarrier()])


def test_bad_calls_fail_every_member_and_later_ones_match(job):
    first, *others = nodes = job(3)
    started = [first.ibarrier(), *(node.iall_reduce(np.ones(100_000)) for node in others)]
    for why in failures(started, railcast.MismatchError):
        assert "barrier" in why and "all_reduce by sum of f64[100000]" in why

    for array, op, why in ("text", "sum", "not an array"), (np.ones(1), "mean", "not one of"):
        with pytest.raises(railcast.InvalidError, match=why):
            first.all_reduce(array, op)
        told = failures((node.iall_reduce(np.ones(1)) for node in others), railcast.Error)
        assert all("rank 0 failed" in it and why in it for it in told)

    with pytest.raises(railcast.DeadlineError, match="barrier"):
        first.barrier(timeout=0.01)
    told = failures((node.ibarrier() for node in others), railcast.Error)
    assert all("given the collective up" in it for it in told)
    assert [it[0] for it in results(node.iall_reduce(np.ones(1)) for node in nodes)] == [3] * 3


def test_an_array_is_left_alone_once_its_collective_is_given_up(pair):
    for delay in 0, 0.002, 0.01:
        ours, theirs = np.ones(1 << 23), np.ones(1 << 23)
        other = pair[1].iall_reduce(theirs)
        reduction = pair[0].iall_reduce(ours)
        time.sleep(delay)
        reduction.cancel()
        ours[:] = 7
        with ThreadPoolExecutor(1) as thread:
            has_failed = thread.submit(other.wait, PATIENCE).exception()
        assert (ours == 7).all() and (has_failed or (theirs == 2).all())


def test_survivors_hear_of_a_loss_and_go_on_in_a_new_group(job):
    *survivors, lost = job(5)
    started = [node.iall_reduce(np.ones(1 << 20)) for node in survivors]
    lost.close(PATIENCE)
    assert all(why.startswith("rank 4 ") for why in failures(started, railcast.PeerLostError))
    groups = [node.group(range(4)) for node in survivors]
    assert all((it == 4).all() for it in results(it.iall_reduce(np.ones(1 << 20)) for it in groups))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_member_is_killed_or_frozen_in_the_middle(with_child, how):
    code = "while True: node.all_reduce(np.ones(1 << 22))"
    node, child = with_child(code, peer_timeout=2)
    node.all_reduce(np.ones(1 << 22), timeout=PATIENCE)
    reduction = node.iall_reduce(np.ones(1 << 22))
    child.send_signal(how)
    with pytest.raises(railcast.PeerLostError, match="all_reduce"):
        assert (reduction.wait(PATIENCE) == 2).all()
        node.all_reduce(np.ones(1 << 22), timeout=PATIENCE)


def test_nodes_with_no_job_agree_on_the_order_of_a_group(provider):
    nodes = [railcast.start(provider=provider) for _ in range(3)]
    groups = [
        node.group([node.rank, *(node.connect(it.address()) for it in nodes if it is not node)])
        for node in nodes
    ]
    first, *others = results(it.iall_gather(np.int64(at)) for at, it in enumerate(groups))
    assert sorted(first) == [0, 1, 2] and all((it == first).all() for it in others)


@pytest.mark.parametrize("size", [1, 100_000])
def test_an_average_of_integers_does_not_wrap_around(job, size):
    nodes = job(3)
    for dtype, value in (np.int8, -100), (np.uint8, 200), (np.int64, 2**62), (np.uint64, 2**64 - 1):
        averages = results(node.iall_reduce(np.full(size, value, dtype), "avg") for node in nodes)
        assert all((it == value).all() for it in averages)


@pytest.mark.parametrize("size", [1, 1_000_000])
def test_out_may_overlap_the_input_anywhere(job, size):
    nodes = job(3)

    def run(start):
        arrays = [np.arange(3.0).repeat(size).reshape(3, size) + 10 * rank for rank in range(3)]
        results(map(start, nodes, arrays))
        assert all((it == it[:, :1]).all() for it in arrays)
        return [it[:, 0].tolist() for it in arrays]

    assert run(lambda node, a: node.iall_to_all([*a], [*a])) == [
        [0, 10, 20],
        [1, 11, 21],
        [2, 12, 22],
    ]
    assert run(lambda node, a: node.iall_gather(a[1], a)) == [[1, 11, 21]] * 3
    assert [it[1] for it in run(lambda node, a: node.ireduce_scatter(a, a[1]))] == [30, 33, 36]
