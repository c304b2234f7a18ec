"""Arrays on a GPU, from a producer that has nothing but DLPack."""

import os
import shutil
import subprocess
import time

import numpy as np
import program
import pytest
from conftest import PATIENCE
from program import Array

import railcast

provider = program.provider

MIB = 1 << 20
# Sizes that travel in a frame, in one slot, and in more slots than a peer can have.
SIZES = [100, 100_000, 20 * MIB]


@pytest.fixture
def stream():
    yield program.Stream()
    program.set_delay(200)
    program.free_unused()


def full(stream, size, byte):
    return Array(stream, np.full(size, byte, np.uint8))


def on_host(received):
    return received.cpu().numpy() if hasattr(received, "cpu") else received


@pytest.mark.parametrize("rows", [0, 6, 3000])
@pytest.mark.parametrize(
    "view",
    [lambda it: it, lambda it: it.T, lambda it: it[::-2, 3:9], lambda it: it[1:, 5]],
    ids=["whole", "transposed", "flipped", "column"],
)
def test_any_view_is_sent_and_filled_and_its_gaps_are_untouched(pair, stream, rows, view):
    values = np.arange(rows * 24, dtype=np.float32).reshape(rows, 24)
    source, out = Array(stream, values, view), Array(stream, np.full_like(values, -1), view)
    sends = [pair[0].isend(1, "x", source) for _ in range(2)]
    assert pair[1].recv(0, "x", out, PATIENCE) is out
    np.testing.assert_array_equal(on_host(pair[1].recv(0, "x", timeout=PATIENCE)), view(values))
    for send in sends:
        send.wait(PATIENCE)
    expected = np.full_like(values, -1)
    view(expected)[...] = view(values)
    np.testing.assert_array_equal(out.whole(), expected)


@pytest.mark.parametrize("dtype", [np.bool_, np.int16, np.uint64, np.float16, np.complex64])
def test_element_types_are_those_of_numpy_also_without_dlpack_versions(pair, stream, dtype):
    class Unversioned(Array):
        def __dlpack__(self, stream=None):
            return super().__dlpack__(stream)

    values = np.arange(5).astype(dtype)
    for source in Array(stream, values), Unversioned(stream, values):
        pair[0].send(1, "x", source, PATIENCE)
        np.testing.assert_array_equal(pair[1].recv(0, "x", np.zeros(5, dtype), PATIENCE), values)


def test_stats_say_which_way_the_bytes_went(pair, stream):
    send = pair[0].isend(1, "x", full(stream, MIB, 1))
    out = pair[1].recv(0, "x", full(stream, MIB, 0), PATIENCE)
    send.wait(PATIENCE)
    assert out.whole().all()
    expected = ("ipc", MIB) if os.environ["RAILCAST_CUDA_IPC"] == "True" else ("staged", 0)
    for node in pair:
        peer = node.stats()["peers"][0]
        assert (peer["device_path"], peer["direct_bytes"]) == expected


@pytest.mark.skipif(not shutil.which("railcast"), reason="needs the command")
def test_doctor_counts_only_the_ranks_whose_bytes_took_a_direct_path():
    doctor = "RAILCAST_CUDA_IPC=$((RAILCAST_RANK != 2)) exec railcast doctor"
    for ranks, direct in (2, "2 of 2"), (3, "2 of 3"):
        command = ["railcast", "launch", "-n", str(ranks), "--", "sh", "-c", doctor]
        said = subprocess.check_output(command, text=True, timeout=PATIENCE)
        assert f"{direct} ranks moved a pattern by a direct path" in said
        assert ("CUDA IPC is passed over: rank 2 has not set it" in said) == (ranks == 3)


def test_bad_arrays_are_refused_with_the_cause(pair, stream):
    with pytest.raises(railcast.InvalidError, match="read-only"):
        pair[1].irecv(0, "x", Array(stream, np.zeros(3), flags=1))
    with pytest.raises(railcast.UnsupportedError, match="complex128"):
        pair[0].send(1, "x", Array(stream, np.zeros(3, np.complex128)))
    with pytest.raises(railcast.InvalidError, match="host memory"):
        pair[0].register(full(stream, 3, 0))
    with pytest.raises(railcast.InvalidError, match="needs a PyTorch dtype"):
        pair[0].alloc(3, device="cuda:0")
    astray, host = full(stream, 8, 0), np.zeros(8, np.uint8)
    astray.base = program.c_void_p(host.ctypes.data)
    with pytest.raises(railcast.InvalidError, match="is not memory of cuda:0"):
        pair[0].send(1, "x", astray)


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("busy", ["sender", "receiver"])
def test_calls_follow_the_producers_stream_and_do_not_wait_for_it(pair, stream, size, busy):
    source, out = full(stream, size, 2), full(stream, size, 1)
    with stream.held():
        if busy == "sender":
            source.fill(3)
            out = np.zeros(size, np.uint8)
        else:
            out.fill(1)
            source = np.full(size, 3, np.uint8)
        send, receive = pair[0].isend(1, "x", source), pair[1].irecv(0, "x", out)
        time.sleep(0.1)
        assert not receive.done()
    receive.wait(PATIENCE)
    send.wait(PATIENCE)
    assert ((out if busy == "sender" else out.whole()) == 3).all()


def test_a_receive_that_is_given_up_writes_no_more_and_loses_nothing(pair, stream):
    values = np.random.default_rng(1).integers(0, 256, 8 * MIB, np.uint8)
    for turn in range(12):
        out = full(stream, values.size, 0)
        program.set_delay(30_000)
        send, receive = pair[0].isend(1, "x", values), pair[1].irecv(0, "x", out)
        time.sleep(0.003 * turn)
        receive.cancel()
        program.set_delay(0)
        out.fill(9)
        again = pair[1].recv(0, "x", full(stream, values.size, 0) if turn % 2 else None, PATIENCE)
        assert np.array_equal(again.whole() if turn % 2 else again, values)
        send.wait(PATIENCE)
        assert (out.whole() == 9).all(), "a copy landed after its array was handed back"


def test_an_array_that_was_given_up_is_filled_by_the_next_call(pair, stream):
    values, out = np.ones(8 * MIB, np.uint8), full(stream, 8 * MIB, 0)
    with pair[0].publish("policy", 1, values):
        for turn in range(8):
            send = pair[0].isend(1, "x", values)
            for start in (
                lambda: pair[1].irecv(0, "x", out),
                lambda: pair[1].ifetch("policy", out=out),
            ):
                given_up = start()
                time.sleep(0.001 * turn)
                given_up.cancel()
                out.fill(9)
                start().wait(PATIENCE)
                assert (out.whole() == 1).all()
            send.wait(PATIENCE)


@pytest.mark.parametrize("size", SIZES)
def test_a_send_that_is_given_up_delivers_the_bytes_that_it_had(pair, stream, size):
    source = full(stream, size, 0)
    program.set_delay(20_000)
    source.fill(1)
    send = pair[0].isend(1, "x", source)
    send.cancel()
    program.set_delay(0)
    source.fill(2)
    stream.synchronize()
    assert (pair[1].recv(0, "x", np.zeros(size, np.uint8), PATIENCE) == 1).all()
    send.wait(PATIENCE)


def test_a_broadcast_fills_gpus_and_hosts_and_checks_tied_arrays(job, stream):
    def state(byte):
        return {str(size): full(stream, size, byte) for size in SIZES}

    nodes, states = job(4), [state(7), state(0), state(0), None]
    for each in states[:2]:
        each["tied"] = each["100000"]
    states[2]["tied"] = np.zeros(100_000, np.uint8)
    started = [node.ibroadcast(ours) for node, ours in zip(nodes, states, strict=True)]
    for operation in started:
        for array in operation.wait(PATIENCE).values():
            assert ((array.whole() if isinstance(array, Array) else on_host(array)) == 7).all()

    untied = {**states[0], "tied": full(stream, 100_000, 8)}
    started = [nodes[0].ibroadcast(untied), nodes[2].ibroadcast(), nodes[3].ibroadcast()]
    with pytest.raises(railcast.MismatchError, match="tied"):
        nodes[1].broadcast(states[1], timeout=PATIENCE)


def test_weights_that_are_tied_at_both_ends_take_no_host_memory(with_child, stream):
    node, child = with_child(f"""
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        import program
        weights = program.Array(program.Stream(), np.broadcast_to(np.uint8(0), 400 << 20))
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        before = peak()
        node.broadcast({{"embedding": weights, "head": weights}})
        grown = peak() - before
        print(weights.whole().all(), grown >> 10)
        node.close()
    """)
    weights = full(stream, 400 * MIB, 1)
    node.broadcast({"embedding": weights, "head": weights}, timeout=PATIENCE)
    is_right, mib = child.stdout.readline().split()
    assert is_right == "True" and int(mib) <= 256


def test_a_version_goes_from_one_gpu_to_another(pair, stream):
    weights = {str(size): full(stream, size, 0) for size in SIZES}
    out = {str(size): full(stream, size, 0) for size in SIZES}
    program.set_delay(5_000)
    for array in weights.values():
        array.fill(5)
    with pair[0].publish("policy", 1, weights):
        program.set_delay(0)
        assert pair[1].fetch("policy", timeout=PATIENCE, out=out).number == 1
    assert all((array.whole() == 5).all() for array in out.values())


def test_pages_are_written_and_read(pair, stream):
    page = 1 << 16
    values = np.repeat(np.arange(4, dtype=np.uint8), page)
    source, cache, out = Array(stream, values), full(stream, 4 * page, 9), full(stream, 2 * page, 9)
    with pair[1].expose(cache, writable=True) as region:
        pages, flag = [(page, 3 * page, page), (2 * page, 0, page)], full(stream, 1, 0)
        program.set_delay(20_000)
        flag.fill(1)
        pair[0].write_pages(region.handle, pages, source, PATIENCE, notify=("done", flag))
        assert pair[1].recv(0, "done", np.zeros(1, np.uint8), PATIENCE) == 1
        assert np.array_equal(cache.whole(), np.repeat([2, 9, 9, 1], page))
        pair[0].read_pages(region.handle, [(page, 3 * page, page)], out, PATIENCE)
    assert np.array_equal(out.whole(), np.repeat([9, 1], page))


def test_slices_of_blocks_are_read_and_written(pair, stream):
    values = np.arange(3 * 10 * 16 * 8 * 64, dtype=np.int32).reshape(3, 10, 16, 8, 64)
    theirs = [Array(stream, layer) for layer in values]
    ours = [Array(stream, np.zeros((4, 16, 4, 64), np.int32)) for _ in values]
    with pair[1].expose(theirs, writable=True) as region:
        pair[0].read_blocks(region.handle, [7, 3], ours, [0, 2], PATIENCE, part=np.s_[:, 4:])
        pair[0].write_blocks(region.handle, [1, 9], ours, [2, 1], PATIENCE, part=np.s_[:, :4])
    for layer, here, there in zip(values.copy(), ours, theirs, strict=True):
        assert np.array_equal(here.whole()[[0, 2]], layer[[7, 3], :, 4:])
        layer[1, :, :4], layer[9, :, :4] = layer[3, :, 4:], 0
        assert np.array_equal(there.whole(), layer)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_never_calls_cuda(pair, stream):
    """The test driver aborts on any call in a child."""
    out = full(stream, MIB, 0)
    receive = pair[1].irecv(0, "x", out)
    if (child := os.fork()) == 0:
        del receive
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    pair[0].send(1, "x", np.ones(MIB, np.uint8), PATIENCE)
    assert (receive.wait(PATIENCE).whole() == 1).all()
