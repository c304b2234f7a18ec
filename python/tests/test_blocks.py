"""Regions of many arrays, read and written by block number."""

import asyncio
import contextlib
import functools
import os
import random
import signal
import time
import tracemalloc

import numpy as np
import pytest
import torch
from conftest import PATIENCE, received, sent

import railcast

BLOCK = (16, 8, 64)


def cache(arrays=4, blocks=40, block=BLOCK):
    return [torch.rand(blocks, *block).bfloat16() for _ in range(arrays)]


def copies(arrays):
    return [array.clone() for array in arrays]


def are_equal(ours, theirs):
    return all(torch.equal(a, b) for a, b in zip(ours, theirs, strict=True))


@pytest.mark.parametrize("writable", [False, True])
def test_one_call_reads_half_the_heads_of_every_layer_and_notifies_once(pair, writable):
    prefill, decode = pair
    theirs, ours = cache(48), cache(48, block=(16, 4, 64))
    expected, remote, local = copies(ours), [7, 3, 39, 4, 5, 6], [0, 1, 9, 30, 31, 32]
    for array, source in zip(expected, theirs, strict=True):
        array[local] = source[remote][:, :, 4:8]
    handle = prefill.expose(theirs, writable=writable).handle
    arguments = {"remote": remote, "out": ours, "local": local, "part": np.s_[:, 4:8]}
    assert decode.read_blocks(handle, **arguments, notify=("done", b"42"), timeout=PATIENCE) is ours
    assert are_equal(ours, expected)
    assert prefill.recv(1, "done", timeout=PATIENCE) == b"42"
    assert received(decode) < 1.05 * 48 * len(remote) * ours[0][0].nbytes
    with pytest.raises(railcast.DeadlineError):
        prefill.recv(1, "done", timeout=0.05)


def test_two_ranks_write_their_heads_into_the_same_blocks(job):
    decode, *prefills = job(3)
    whole, halves = cache(), [cache(block=(16, 4, 64)) for _ in prefills]
    expected = copies(whole)
    for array, *heads in zip(expected, *halves, strict=True):
        array[10:30] = torch.cat(heads, dim=2)[:20]
    parts = [np.s_[..., :4, :], np.s_[:, -4:]]
    with decode.expose(whole, writable=True) as region:
        writes = [
            node.iwrite_blocks(
                region.handle, range(10, 30), half, torch.arange(20), part=part, notify=("in", b"")
            )
            for node, half, part in zip(prefills, halves, parts, strict=True)
        ]
        for node in prefills:
            decode.recv(node.rank, "in", timeout=PATIENCE)
        assert are_equal(whole, expected)
        for write in writes:
            write.wait(PATIENCE)


def any_view(rng, shape, dtype):
    """Random values with that shape in any order of axes, with gaps, and the memory around them."""
    order = rng.sample(range(len(shape)), len(shape))
    steps = [rng.choice([1, 1, 1, 2, -1]) for _ in shape]
    padded = [shape[axis] * abs(steps[axis]) for axis in order]
    values = np.random.default_rng(rng.getrandbits(32)).integers(250, size=padded).astype(dtype)
    cut = tuple(slice(None, None, step) for step in steps)
    return values, lambda memory: memory.transpose(np.argsort(order))[cut]


def any_index(rng, size):
    start, stop = sorted(rng.choices(range(-size, size + 2), k=2))
    return rng.choice([slice(None), slice(start, stop), slice(None, None, 2), rng.randrange(size)])


def test_any_blocks_strides_and_parts_agree_with_numpy(pair):
    owner, user = pair
    for seed in range(120):
        rng = random.Random(seed)
        block = [rng.choice([1, 3, 8, 33, 64]) for _ in range(rng.randrange(4))]
        part = tuple(any_index(rng, size) for size in block[: rng.randrange(len(block) + 1)])
        dtypes = rng.choices(["u1", "f2", "f4", "f8"], k=rng.randrange(1, 4))
        theirs = [any_view(rng, [9, *block], dtype) for dtype in dtypes]
        ours = [any_view(rng, [7, *np.empty(block)[part].shape], dtype) for dtype in dtypes]
        count, is_write = rng.randrange(8), rng.random() < 0.5
        remote, local = rng.sample(range(9), count), rng.sample(range(7), count)

        expected = [[memory.copy() for memory, _ in side] for side in (theirs, ours)]
        for there, here, (_, their_view), (_, our_view) in zip(
            *expected, theirs, ours, strict=True
        ):
            there, here = their_view(there)[(slice(None), *part)], our_view(here)
            if is_write:
                there[remote] = here[local]
            else:
                here[local] = there[remote]
        views = [[view(memory) for memory, view in side] for side in (theirs, ours)]
        with owner.expose(views[0], writable=is_write or rng.random() < 0.3) as region:
            move = user.write_blocks if is_write else user.read_blocks
            move(region.handle, remote, views[1], local, PATIENCE, part=part)
        for side, wanted in zip((theirs, ours), expected, strict=True):
            assert all(np.array_equal(a, b) for (a, _), b in zip(side, wanted, strict=True)), seed


@pytest.mark.parametrize("pooled", [False, True])
def test_layers_may_be_interleaved_views_of_one_allocation(pair, pooled):
    theirs, ours = ((it.alloc if pooled else np.zeros)((20, 3, 2, 4096), np.int32) for it in pair)
    theirs[:] = np.arange(theirs.size).reshape(theirs.shape)

    def layers(whole):
        return [whole[:, layer, half] for layer in range(3) for half in range(2)]

    with pair[0].expose(layers(theirs), writable=True) as region:
        pair[1].read_blocks(region.handle, [4, 2], layers(ours), [0, 19], PATIENCE)
    assert np.array_equal(ours[[0, 19]], theirs[[4, 2]]) and not ours[1:19].any()


def test_one_array_needs_no_list_and_takes_pages_too(pair):
    theirs, ours = np.arange(12).reshape(4, 3), np.zeros((2, 3), int)
    handle = pair[0].expose(theirs).handle
    assert pair[1].read_blocks(handle, [3, 3], ours, [0, 1], PATIENCE) is ours
    pair[1].read_pages(handle, [(0, 8, 8)], ours, PATIENCE)
    assert ours.tolist() == [[1, 10, 11], [9, 10, 11]]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"remote": [0, 40]}, "array 0 of the region .* no block 40"),
        ({"local": [0, 40]}, "array 0 of the call .* no block 40"),
        ({"local": [0, -1]}, "`local` must be"),
        ({"remote": [0, 1.5]}, "`remote` must be"),
        ({"remote": np.array([True, False])}, "`remote` must be"),
        ({"local": [0]}, "`remote` has 2 blocks, and `local` has 1"),
        ({"local": [5, 5]}, "blocks [01] and [01] would both be put in block 5"),
        ({"out": lambda it: it[:3]}, "arrays is 4 in the region, and 3 in the call"),
        ({"out": lambda it: [*it[:3], it[0]]}, "arrays 0 and 3 .* share memory"),
        ({"out": lambda it: [*it[:3], it[3].view(torch.float16)]}, "array 3 is f16.* bf16"),
        ({"out": lambda it: [array.transpose(1, 2) for array in it]}, r"\[8, 16, 64\] here"),
        ({"part": np.s_[:, 4:8]}, r"the part is bf16\[16, 4, 64\]"),
        ({"part": np.s_[:, :, :, :]}, "too many indices"),
        ({"part": np.s_[:, 8]}, "cannot have 8 for dimension 1"),
        ({"remote": [0, [1]]}, "`remote` must be"),
        ({"notify": b"done"}, "`notify` must be"),
        ({"part": np.s_[::-1]}, "slices that go forward"),
        ({"part": np.s_[:, [0, 1]]}, "cannot have"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused_before_anything_moves(pair, change, why):
    handle, ours = pair[0].expose(cache()).handle, cache()
    before, arguments = copies(ours), {"remote": [0, 1], "local": [0, 1], "out": list} | change
    arguments["out"] = arguments["out"](ours)
    with pytest.raises(railcast.InvalidError, match=why):
        pair[1].read_blocks(handle, **arguments)
    assert are_equal(ours, before)


def test_what_a_region_cannot_do_is_refused(pair):
    owner, user = pair
    arrays = cache()
    with pytest.raises(railcast.InvalidError, match="at least one array"):
        owner.expose([])
    with pytest.raises(railcast.InvalidError, match="share memory"):
        owner.expose([arrays[0][:30], arrays[0][20:]], writable=True)
    with owner.expose(arrays) as region:
        with pytest.raises(railcast.InvalidError, match="read-only"):
            user.write_blocks(region.handle, [0], cache(), [0])
        with pytest.raises(railcast.InvalidError, match="one contiguous array"):
            user.read_pages(region.handle, [(0, 0, 8)], np.zeros(8))
    with pytest.raises(railcast.GoneError):
        user.read_blocks(region.handle, [0], cache(), [0], PATIENCE)


def test_a_batch_is_described_in_the_sum_of_its_blocks_and_arrays(pair):
    theirs, ours = (list(np.full((500, 2000), value, np.uint8)) for value in (1, 0))
    handle, blocks = pair[0].expose(theirs).handle, np.random.default_rng(0).permutation(2000)
    tracemalloc.start()
    pair[1].read_blocks(handle, blocks, ours, blocks[::-1], PATIENCE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.all(ours) and sent(pair[1]) < 20_000 and peak < 1_000_000


def test_autograd_hears_of_blocks_that_are_written(pair):
    arrays, weight = cache(2), torch.ones(1, requires_grad=True)
    with pair[0].expose(arrays, writable=True) as region:
        loss = (arrays[1] * weight).sum()
        pair[1].write_blocks(region.handle, [0], cache(2), [0], PATIENCE, notify=("in", b""))
        pair[0].recv(1, "in", timeout=PATIENCE)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_arrays_are_the_callers_again_once_a_batch_is_given_up(with_child):
    node, child = with_child("""
        arrays = [np.full((64, 1 << 16), 1, np.uint8) for _ in range(4)]
        node.send(0, "handle", node.expose(arrays, writable=True).handle)
        node.recv(0, "written")
        node.send(0, "values", np.unique([array[32:] for array in arrays]))
        node.close()
    """)
    handle = node.recv(1, "handle", timeout=PATIENCE)
    out, source = ([np.full((32, 1 << 16), 2, np.uint8) for _ in range(4)] for _ in range(2))
    child.send_signal(signal.SIGSTOP)
    read = node.iread_blocks(handle, range(32), out, range(32), notify=("read", b""))
    write = node.iwrite_blocks(handle, range(32, 64), source, range(32), notify=("written", b""))
    read.cancel()
    write.cancel()
    for array in out + source:
        array[:] = 3
    child.send_signal(signal.SIGCONT)
    assert node.recv(1, "values", timeout=PATIENCE).tolist() == [2]
    time.sleep(0.1)
    assert all((array == 3).all() for array in out)


def test_a_read_notifies_exactly_if_it_succeeds(pair):
    """Or else the owner would use the blocks again, and a retry would get another request's."""
    owner, user = pair
    handle, out = owner.expose(cache()).handle, cache()
    succeeded = []
    for turn in range(300):
        note, timeout = ("done", np.array(turn)), PATIENCE if turn == 299 else turn % 100 * 1e-5
        with contextlib.suppress(railcast.DeadlineError):
            user.read_blocks(handle, range(40), out, range(40), timeout, notify=note)
            succeeded.append(turn)
    assert [owner.recv(1, "done", timeout=PATIENCE) for _ in succeeded] == succeeded
    assert len(succeeded) < 300


def test_a_read_does_not_wait_for_its_notification_to_be_received(pair):
    handle, note = pair[0].expose(cache()).handle, bytes(100_000)
    pair[1].read_blocks(handle, [0], cache(), [0], PATIENCE, notify=("done", note))
    assert pair[0].recv(1, "done", timeout=PATIENCE) == note


@pytest.fixture
def read_then(with_child):
    """`read_then(act)` starts a read. It notifies, and `act` follows, in the loop's next turn."""
    node, owner = with_child("""
        node.send(0, "handle", node.expose(np.ones((2, 8))).handle)
        while True:
            node.send(0, "freed", node.recv(0, "done"))
    """)
    handle = node.recv(1, "handle", timeout=PATIENCE)

    def hold_up_the_loop(act):
        owner.send_signal(signal.SIGCONT)
        node.recv(1, "freed", timeout=PATIENCE)
        act()

    def start(act):
        owner.send_signal(signal.SIGSTOP)
        os.waitpid(owner.pid, os.WUNTRACED)
        asyncio.get_running_loop().call_soon(hold_up_the_loop, act)
        return node.iread_blocks(handle, [0, 1], np.zeros((2, 8)), [0, 1], notify=("done", b""))

    return start


def test_an_asyncio_timeout_returns_a_read_that_has_notified(read_then):
    async def main():
        async with asyncio.timeout(None) as limit:
            out = await read_then(functools.partial(limit.reschedule, 0))
        await asyncio.sleep(0.01)
        assert limit.expired() and out.all()

    asyncio.run(main())


def test_a_cancelled_task_gets_a_read_that_has_notified_and_is_cancelled_afterwards(read_then):
    reads = []

    async def work():
        reads.append(await read_then(asyncio.current_task().cancel))
        await asyncio.sleep(PATIENCE)

    async def main():
        with pytest.raises(asyncio.CancelledError):
            await asyncio.create_task(work())
        unstarted = asyncio.create_task(read_then(lambda: unstarted.cancel()))
        reads.append(await unstarted)

    asyncio.run(main())
    assert [out.all() for out in reads] == [True, True]
