"""Programs that name the back end, and never import railcast."""

import contextlib
import functools
import os
import signal
import tempfile
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from remote import spawn, together

SIZE = 3


class Rank:
    def __init__(self, rank, store, backend):
        dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=SIZE)

    def run(self, function, *arguments):
        return function(dist.get_rank(), *arguments)


@contextlib.contextmanager
def job(backend="railcast"):
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        start = functools.partial(spawn, Rank, RAILCAST_PEER_TIMEOUT="3")
        yield [stack.enter_context(start(rank, f"{folder}/store", backend)) for rank in range(SIZE)]


@pytest.fixture(scope="module")
def ranks():
    with job("cpu:railcast,cuda:gloo") as ranks:
        yield ranks


def attempt(ranks, *call):
    return together(*(functools.partial(rank.run, *call) for rank in ranks))


def run(ranks, *call):
    results = attempt(ranks, *call)
    for error in filter(lambda it: isinstance(it, Exception), results):
        raise error
    return results


def every_call(rank, backend):
    group, results = dist.new_group(backend=backend), []

    def ours(count):
        # Not contiguous, where Gloo can take that.
        values = torch.arange(2.0 * count)[::2] + 100 * rank
        return values if backend == "railcast" else values.contiguous()

    for count, is_async in (3, False), (3, True), (300_000, False), (300_000, True):

        def call(function, *arguments, out, is_async=is_async, **keywords):
            work = function(*arguments, group=group, async_op=is_async, **keywords)
            assert work is None or work.wait()
            results.append([(it.double() * torch.arange(len(it))).sum().item() for it in out])

        def many(count=count):
            return [ours(count) for _ in range(SIZE)]

        call(dist.all_reduce, it := ours(count), dist.ReduceOp.MAX, out=[it])
        call(dist.broadcast, it := ours(count), 1, out=[it])
        call(dist.reduce, it := ours(count), 2, out=[it] if rank == 2 else [])
        call(dist.all_gather, outs := many(), ours(count), out=outs)
        call(dist.all_gather_single, it := ours(count * SIZE), ours(count), out=[it])
        call(dist.reduce_scatter_single, it := ours(count // SIZE), ours(count), out=[it])
        call(dist.all_to_all_single, it := ours(count), ours(count), out=[it])
        call(dist.gather, ours(count), outs := many() if rank == 1 else [], 1, out=outs)
        call(dist.scatter, it := ours(count), many() if rank == 1 else None, 1, out=[it])
        call(dist.barrier, out=[])
        after, before, it = (rank + 1) % SIZE, (rank - 1) % SIZE, ours(count)
        for work in dist.isend(ours(count), after, group, 7), dist.irecv(it, before, group, 7):
            work.wait()
        results.append(it.sum().item())
        pair = (
            dist.P2POp(dist.isend, it + 1, after, group),
            dist.P2POp(dist.irecv, it, before, group),
        )
        for work in dist.batch_isend_irecv([*pair]):
            work.wait()
        results.append(it.sum().item())
    dist.all_gather_object(objects := [None] * SIZE, {"rank": rank}, group)
    dist.destroy_process_group(group)
    return results, objects


def test_every_call_gives_what_gloo_gives(ranks):
    assert run(ranks, every_call, "railcast") == run(ranks, every_call, "gloo")


def subgroups(rank):
    gathered = []
    for members in [0, 2], [2, 0, 1]:
        group = dist.new_group(members, sort_ranks=False)
        if rank in members:
            dist.all_gather_single(
                out := torch.zeros(len(members)), torch.full([1], 1.0 * rank), group
            )
            gathered.append(out.tolist())
    return gathered


def test_subgroups_keep_their_order(ranks):
    assert run(ranks, subgroups) == [[[0, 2], [2, 0, 1]], [[2, 0, 1]], [[0, 2], [2, 0, 1]]]


def any_source(rank):
    dist.isend(torch.tensor([rank]), 0).wait()
    got = torch.full([SIZE], -1)
    if rank == 0:
        work = dist.irecv(got[:1], 0)
        while not work.is_completed():
            time.sleep(0.001)
        assert [dist.recv(out) for out in got[1:].split(1)] == got[1:].tolist()
    return sorted(got.tolist())


def test_a_rank_receives_from_itself_and_from_any(ranks):
    assert run(ranks, any_source)[0] == [0, 1, 2]


def mistakes(rank):
    with pytest.raises(RuntimeError, match=r"f32\[1\].*f32\[2\]|f32\[2\].*f32\[1\]"):
        dist.all_reduce(torch.ones(1 + (rank == 0)), async_op=True).get_future().wait()
    group = dist.new_group(timeout=timedelta(seconds=1))
    if rank == 0:
        for is_async in False, True:
            with pytest.raises(RuntimeError, match="timed out"):
                dist.all_reduce(torch.ones(1), group=group, async_op=is_async).wait()
    dist.all_reduce(total := torch.ones(1))
    return total.item()


def test_a_disagreement_and_a_timeout_raise(ranks):
    assert run(ranks, mistakes) == [SIZE] * SIZE


def other_calls(rank):
    ones, results = torch.ones(100_000), []
    for call, words in [
        (lambda: dist.broadcast(ones, 0) if rank == 0 else dist.all_reduce(ones), "broadcast of"),
        (lambda: dist.broadcast(ones[: 1 + rank], 0, async_op=True).wait(), r"float32\[1\]"),
        (lambda: dist.reduce(ones, rank), "reduce by sum .* to rank"),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()
        dist.broadcast(total := torch.full([1], 1.0 + rank), 1)
        dist.all_reduce(total)
        results.append(total.item())
    return results


def test_calls_of_different_kinds_raise_on_all_and_later_ones_match(ranks):
    assert run(ranks, other_calls) == [[2 * SIZE] * 3] * SIZE


def short_wait(rank):
    group, ones = dist.new_group(), torch.ones(1)
    if rank == 0:
        with pytest.raises(RuntimeError, match="timed out"):
            dist.all_reduce(ones, group=group, async_op=True).wait(timedelta(milliseconds=1))
    dist.barrier()
    if rank != 0:
        with pytest.raises(RuntimeError, match="rank 0 failed"):
            dist.all_reduce(ones, group=group)
    dist.barrier()
    return ones.item()


def test_a_wait_that_times_out_ends_its_operation(ranks):
    assert run(ranks, short_wait) == [1] * SIZE


def train(rank, backend, wrapper):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    group = dist.new_group(backend=backend)
    model = torch.nn.Sequential(torch.nn.Linear(64, 700), torch.nn.Tanh(), torch.nn.Linear(700, 1))
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, process_group=group)
    else:
        fully_shard(model, mesh=DeviceMesh.from_group(group, "cpu"))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    torch.manual_seed(1 + rank)
    for inputs in torch.randn(20, 32, 64):
        loss = (model(inputs) - inputs[:, :1]).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_a_model_trains_with_the_losses_that_it_has_on_gloo(ranks, wrapper):
    ours, theirs = (torch.tensor(run(ranks, train, it, wrapper)) for it in ("railcast", "gloo"))
    torch.testing.assert_close(ours, theirs)
    assert ours[:, -1].mean() < ours[:, 0].mean() / 2


def train_until_lost(rank, how):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(700, 700))
    for step in range(10):
        if (rank, step) == (1, 3):
            os.kill(os.getpid(), how)
        model(torch.ones(700)).sum().backward()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_the_others_raise_when_a_rank_is_killed_or_frozen(how):
    with job() as (first, victim, last):

        def survive():
            errors = attempt([first, last], train_until_lost, how)
            victim.kill()
            return errors

        errors, _ = together(survive, lambda: victim.run(train_until_lost, how))
        assert all("railcast: rank 1 " in str(error) for error in errors)
