"""Arrays whose memory is freed, shrunk or moved: before a call, and while railcast has them."""

import contextlib
import mmap
import weakref

import numpy as np
import pytest
import torch
from conftest import PATIENCE
from test_arrays import carry

import railcast

# The allocator unmaps this much when it is freed, so a late use would be a segmentation fault.
LARGE = 9 << 20


class Wrapper:
    def __init__(self, tensor, export=lambda tensor, **options: tensor.__dlpack__(**options)):
        self.__dlpack__ = lambda **options: export(tensor, **options)
        self.__dlpack_device__ = tensor.__dlpack_device__


def opaque(tensor):
    return Wrapper(tensor, lambda tensor, **_: torch.utils.dlpack.to_dlpack(tensor))


VIEWS = {
    "whole": lambda flat: flat,
    "offset": lambda flat: flat[4000:],
    "strided": lambda flat: flat.view(80, 100).T[3:, ::2],
    "last element": lambda flat: flat[-1],
    "parameter": lambda flat: torch.nn.Parameter(flat[4000:]),
    "staged": lambda flat: flat.view(torch.complex64)[5:].conj(),
    "dlpack": lambda flat: Wrapper(flat[4000:]),
    "dlpack of bfloat16": lambda flat: Wrapper(flat.view(torch.bfloat16)),
}


def assert_refused_everywhere(pair, array):
    node, other = pair
    handle = other.expose(np.zeros(8, np.uint8), writable=True).handle
    alone = node.group([0])
    for call in [
        lambda: node.send(1, "x", array, PATIENCE),
        lambda: node.irecv(1, "x", array),
        lambda: node.expose(array),
        lambda: node.expose(array, writable=True),
        lambda: node.write_pages(handle, [(0, 0, 4)], array, PATIENCE),
        lambda: node.read_pages(handle, [(0, 0, 4)], array, PATIENCE),
        lambda: node.write_pages(handle, [], np.zeros(1), PATIENCE, notify=("x", array)),
    ]:
        with pytest.raises(railcast.UnsupportedError, match="freed"):
            call()
    named = {"fine": np.zeros(3), "layer.weight": array}
    for call in [
        lambda: alone.ibroadcast(named, 0),
        lambda: node.ibroadcast(named, 1),
        lambda: node.publish("policy", 1, named),
    ]:
        with pytest.raises(railcast.UnsupportedError, match=r"'layer\.weight'.*freed"):
            call()


@pytest.mark.parametrize("bytes_left", [0, 31996])
def test_a_view_of_a_freed_or_shrunk_storage_is_refused(pair, bytes_left):
    for name, make_view in VIEWS.items():
        flat = torch.ones(8000)
        view = make_view(flat)
        # The strided view stops a row short of the end.
        flat.untyped_storage().resize_(max(bytes_left - 400 * (name == "strided"), 0))
        assert_refused_everywhere(pair, view)


def test_a_capsule_of_a_freed_storage_is_refused(pair):
    for dtype in torch.float32, torch.bfloat16:
        flat = torch.ones(8000, dtype=dtype)
        offset = opaque(flat[4000:])
        assert carry(pair, offset).tolist() == [1] * 4000
        flat.untyped_storage().resize_(0)
        for producer in offset, opaque(flat):
            with pytest.raises(railcast.UnsupportedError, match=r"freed|no memory"):
                pair[0].send(1, "x", producer, PATIENCE)


def test_a_numpy_view_of_memory_that_has_gone_is_refused(pair):
    base = np.ones(LARGE, np.uint8)
    view = base[5000:]
    base.resize(10, refcheck=False)
    assert_refused_everywhere(pair, view)

    for end in mmap.mmap.close, lambda mapping: mapping.resize(4096):
        mapping = mmap.mmap(-1, LARGE, mmap.MAP_PRIVATE)
        view = np.ndarray(LARGE, np.uint8, mapping)
        end(mapping)
        assert_refused_everywhere(pair, view)

    tensor = torch.ones(LARGE)
    view = tensor.numpy()
    tensor.share_memory_()
    assert_refused_everywhere(pair, view)


def test_a_view_travels_if_it_fits_what_is_left_or_its_storage_is_back(pair):
    flat = torch.arange(8000.0)
    front, back, empty = flat[:10], flat[4000:], flat[7000:7000]
    flat.untyped_storage().resize_(40)
    assert carry(pair, front).tolist() == list(range(10))
    assert carry(pair, empty).shape == (0,)
    flat.untyped_storage().resize_(32000)
    assert carry(pair, torch.ones(4000), back).all()


def free(tensor):
    tensor.untyped_storage().resize_(0)


MOVES = {
    "freed": (torch.ones, free),
    "grown": (torch.ones, lambda tensor: tensor.resize_(2 * LARGE)),
    "shared": (torch.ones, torch.Tensor.share_memory_),
    "borrowed": (lambda n: torch.from_numpy(np.ones(n, "f4")), torch.Tensor.share_memory_),
    "shared and freed": (lambda n: torch.ones(n).share_memory_(), free),
}


@pytest.mark.parametrize("move", MOVES)
def test_a_source_that_is_freed_or_moved_meanwhile_arrives_as_it_was(with_child, move):
    node, child = with_child("""
        node.recv(0, "go")
        arrays = [node.recv(0, "x"), node.broadcast(None), node.fetch("policy").arrays]
        print(*(bool((array == 1).all()) for array in arrays))
    """)
    make, move = MOVES[move]
    sent, spread, published = make(LARGE), make(LARGE), make(LARGE)
    operations = [node.isend(1, "x", sent), node.ibroadcast(Wrapper(spread[1:]))]
    node.publish("policy", 1, published)
    for tensor in sent, spread, published:
        move(tensor)
    node.send(1, "go", b"")
    assert child.stdout.readline() == "True True True\n"
    for operation in operations:
        operation.wait(PATIENCE)


@pytest.mark.parametrize("move", MOVES)
def test_a_destination_that_is_freed_or_moved_meanwhile_is_an_error(with_child, move):
    node, child = with_child(f"""
        twos = np.full({LARGE}, 2, np.float32)
        node.send(0, "handle", node.expose(twos).handle)
        handle = node.recv(0, "handle")
        node.send(0, "x", twos)
        node.broadcast(twos, root=1)
        node.write_pages(handle, [(0, 0, twos.nbytes)], twos, notify=("written", b""))
        node.recv(0, "done")
    """)
    make, move = MOVES[move]
    tensors = [make(LARGE) for _ in range(4)]
    handle, region = (
        node.recv(1, "handle", timeout=PATIENCE),
        node.expose(tensors[0], writable=True),
    )
    operations = [
        node.irecv(1, "x", tensors[1]),
        node.ibroadcast(tensors[2], root=1),
        node.iread_pages(handle, [(0, 0, 4 * LARGE)], tensors[3]),
    ]
    for tensor in tensors:
        move(tensor)
    bystanders = [torch.ones(LARGE) for _ in tensors]
    node.send(1, "handle", region.handle)
    node.recv(1, "written", timeout=PATIENCE)
    for end in [region.revoke, *(operation.wait for operation in operations)]:
        with pytest.raises(railcast.InvalidError, match="freed or moved"):
            end(PATIENCE)
    assert all((bystander == 1).all() for bystander in bystanders)
    node.send(1, "done", b"")
    assert child.wait(PATIENCE) == 0


def test_a_staged_destination_that_is_freed_meanwhile_is_an_error(pair):
    out = torch.zeros(LARGE, dtype=torch.complex64)
    receiving = pair[1].irecv(0, "x", out[5:].conj())
    free(out)
    pair[0].send(1, "x", torch.ones(LARGE - 5, dtype=torch.complex64), PATIENCE)
    with pytest.raises(railcast.InvalidError, match="freed"):
        receiving.wait(PATIENCE)


GROWTHS = {
    "resize_": lambda tensor: tensor.resize_(2 * LARGE),
    "out": lambda tensor: torch.zeros(2 * LARGE, out=tensor[:0]),
    "unbound": lambda tensor: torch.UntypedStorage.resize_(tensor.untyped_storage(), 8 * LARGE),
}


@pytest.mark.parametrize("growth", GROWTHS)
def test_a_shared_tensor_cannot_grow_until_the_call_is_over(pair, growth):
    """CUDA tensors take the same path, since PyTorch counts them as shared."""
    sent, out = torch.ones(LARGE).share_memory_(), torch.zeros(LARGE).share_memory_()

    def assert_refused(tensor):
        with pytest.raises(RuntimeError, match="not resizable"):
            GROWTHS[growth](tensor[:])

    receiving = pair[1].irecv(0, "x", out)
    assert_refused(out)
    with pair[0].expose(sent):
        pair[0].send(1, "x", sent, PATIENCE)
        assert_refused(sent)
    assert receiving.wait(PATIENCE).all()
    # PyTorch itself crashes in growing shared memory, so only the flag can be checked here.
    assert sent.untyped_storage().resizable() and out.untyped_storage().resizable()


def test_a_shared_tensor_that_could_not_be_resized_stays_so(pair):
    tensor = torch.ones(50000).share_memory_()
    tensor.numpy()
    with pair[0].expose(tensor), pytest.raises(RuntimeError, match="not resizable"):
        free(tensor)
    assert not tensor.untyped_storage().resizable()


def resident_mib():
    with open("/proc/self/statm") as statm:
        return int(statm.read().split()[1]) * mmap.PAGESIZE >> 20


def test_storages_are_freed_and_allocated_again_as_fsdp_does(pair):
    sent, out = torch.ones(LARGE), torch.ones(LARGE)
    for step in range(14):
        if step == 2:
            before = resident_mib()
        sending = pair[0].isend(1, "x", sent.fill_(step))
        if step % 2:
            free(sent)
        assert (pair[1].recv(0, "x", out, PATIENCE) == step).all()
        sending.wait(PATIENCE)
        for tensor in sent, out:
            free(tensor)
            tensor.untyped_storage().resize_(4 * LARGE)
    assert resident_mib() - before < 150


def test_a_tensor_in_use_behaves_as_ever(pair):
    shared, plain = torch.ones(50000).share_memory_(), torch.ones(50000)
    address = plain.data_ptr()
    with pair[0].expose(shared), pair[0].expose(plain), pair[0].expose(plain[5:]):
        assert shared.is_shared() and not plain.is_shared()
        assert plain.add_(1).data_ptr() == address and plain.untyped_storage().resizable()

    # Its memory is freed when, and only when, neither has it.
    backing = np.ones(50000)
    tensor, alive = torch.from_numpy(backing), weakref.ref(backing)
    del backing
    receiving = pair[1].irecv(0, "x", tensor)
    tensor.share_memory_()
    assert alive() is not None
    receiving.cancel()
    assert alive() is None


def resizable_arrays():
    """Each with a call that would free its memory."""
    base = np.ones(LARGE, np.uint8)
    yield base[5:], lambda: base.resize(3, refcheck=False)
    whole = np.ones(LARGE, np.uint8)
    yield whole, lambda: whole.resize(3, refcheck=False)
    growing = bytearray(LARGE)
    yield growing, growing.clear
    under = bytearray(LARGE)
    yield np.ndarray(LARGE, np.uint8, under), under.clear
    mapping = mmap.mmap(-1, LARGE)
    yield mapping, mapping.close
    mapping = mmap.mmap(-1, LARGE)
    yield np.ndarray(LARGE, np.uint8, mapping), mapping.close


@pytest.mark.parametrize("use", ["send", "recv", "broadcast", "write_pages", "expose", "publish"])
def test_other_arrays_cannot_be_resized_or_closed_until_the_call_is_over(pair, use):
    node, other = pair
    for number, (array, release) in enumerate(resizable_arrays()):
        with contextlib.ExitStack() as ending:
            if use == "send":
                ending.callback(node.isend(1, "x", array).wait, PATIENCE)
                ending.callback(other.recv, 0, "x", timeout=PATIENCE)
            elif use == "recv":
                ending.callback(node.irecv(1, "x", array).wait, PATIENCE)
                ending.callback(other.send, 0, "x", np.ones(len(array), np.uint8), PATIENCE)
            elif use == "broadcast":
                ending.callback(node.ibroadcast(array).wait, PATIENCE)
                ending.callback(other.broadcast, None, timeout=PATIENCE)
            elif use == "write_pages":
                region = other.expose(np.zeros(len(array), np.uint8), writable=True)
                node.write_pages(region.handle, [(0, 0, len(array))], array, PATIENCE)
                region.revoke(PATIENCE)
                release()
                continue
            elif use == "expose":
                handle = ending.enter_context(node.expose(array)).handle
                other.read_pages(handle, [(0, 0, 1 << 20)], np.zeros(1 << 20, np.uint8), PATIENCE)
            else:
                ending.enter_context(node.publish("policy", number, array))
                other.fetch("policy", number, PATIENCE).withdraw(PATIENCE)
            with pytest.raises((ValueError, BufferError), match=r"resize|re-sized|exported"):
                release()
        release()
