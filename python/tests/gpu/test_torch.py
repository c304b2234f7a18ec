"""PyTorch's CUDA tensors. On the test driver, a CPU tensor poses as one."""

import ctypes
import types

import numpy as np
import program
import pytest
import torch
from conftest import PATIENCE

import railcast

provider = program.provider

needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# About a fifth of a second.
LONG_KERNEL = 300_000_000


def carry(pair, value, out=None):
    sending = pair[0].isend(1, "x", value)
    received = pair[1].recv(0, "x", out, PATIENCE)
    sending.wait(PATIENCE)
    return received


class Impostor(torch.Tensor):
    is_cpu, is_cuda = False, True

    def get_device(self):
        return 0

    @classmethod
    def over(cls, array, count):
        memory = (ctypes.c_float * count).from_address(array.base.value)
        return torch.frombuffer(memory, dtype=torch.float32).as_subclass(cls)


def test_a_tensor_that_says_it_is_on_a_gpu_follows_the_current_stream(pair, monkeypatch):
    stream = program.Stream()
    current = types.SimpleNamespace(cuda_stream=stream.raw.value)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: current)
    values = np.arange(60_000, dtype=np.float32).reshape(200, 300)
    array = program.Array(stream, np.ones((300, 200), np.float32))
    tensor = Impostor.over(array, values.size).view(300, 200).T
    with stream.held():
        array.fill(0)
        send, receive = pair[0].isend(1, "x", values), pair[1].irecv(0, "x", tensor)
        assert not receive.done()
    receive.wait(PATIENCE)
    send.wait(PATIENCE)
    assert tensor._version > 0 and np.array_equal(array.whole().T, values)
    assert np.array_equal(carry(pair, tensor, np.zeros_like(values)), values)


@needs_a_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [3, 3000])
def test_tensors_of_any_layout_arrive(pair, dtype, rows):
    whole = torch.rand(rows, 300, device="cuda").to(dtype)
    for sent in whole, whole.T, whole[:, 5:200:3]:
        assert torch.equal(carry(pair, sent), sent)
        out = pair[1].alloc(sent.shape, dtype, device="cuda")
        assert torch.equal(carry(pair, sent, out), sent)
        assert torch.equal(carry(pair, sent.cpu(), torch.zeros_like(sent)), sent)


@needs_a_gpu
def test_calls_follow_slow_kernels_on_the_current_stream(pair):
    source, out = torch.zeros(2, 1 << 22, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(LONG_KERNEL)
        source.fill_(1)
        send = pair[0].isend(1, "x", source)
        assert not torch.cuda.current_stream().query()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2 * LONG_KERNEL)
        out.fill_(2)
        pair[1].recv(0, "x", out, PATIENCE)
    send.wait(PATIENCE)
    torch.cuda.synchronize()
    assert (out == 1).all()


@needs_a_gpu
def test_a_storage_that_is_freed_meanwhile_harms_no_other_tensor(pair):
    out = torch.zeros(1 << 20, device="cuda")
    receive = pair[1].irecv(0, "x", out)
    out.untyped_storage().resize_(0)
    other = torch.zeros(1 << 20, device="cuda")
    pair[0].send(1, "x", torch.ones(1 << 20), PATIENCE)
    with pytest.raises(railcast.InvalidError, match="freed or moved"):
        receive.wait(PATIENCE)
    assert not other.any()


@needs_a_gpu
def test_a_tensor_cannot_grow_until_the_call_is_over(pair):
    out = torch.zeros(1 << 20, device="cuda")
    receive = pair[1].irecv(0, "x", out)
    with pytest.raises(RuntimeError, match="not resizable"):
        out[:].resize_(1 << 21)
    pair[0].send(1, "x", torch.ones(1 << 20), PATIENCE)
    assert receive.wait(PATIENCE).resize_(1 << 21)[: 1 << 20].all()


@needs_a_gpu
def test_a_model_is_broadcast_and_fetched_in_place(job):
    nodes, models = job(3), [torch.nn.Linear(2048, 2048, device="cuda") for _ in range(3)]
    ours = nodes[1].group([0, 1]).ibroadcast(models[1].state_dict(), 0)
    nodes[0].group([0, 1]).broadcast(models[0].state_dict(), 0, PATIENCE)
    ours.wait(PATIENCE)
    with nodes[0].publish("policy", 1, models[0].state_dict()):
        nodes[2].fetch("policy", timeout=PATIENCE, out=models[2].state_dict())
    assert all(torch.equal(each.weight, models[0].weight) for each in models)
