"""Real Ray actors pass tensors through the transport."""

import gc
import os
import re
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import ray
import torch

import railcast
import railcast.integrations.ray as plugin

plugin.register()
PATIENCE = 60


def samples():
    tied = torch.arange(1 << 20, dtype=torch.float32)
    return {
        "large": tied,
        "tied": tied,
        "view": tied.view(1024, 1024).T[::2],
        "expanded": torch.tensor([1, 2]).expand(3, 2),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 3),
        "bf16": torch.linspace(0, 1, 1001).bfloat16(),
        "complex": torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        "trained": torch.ones(3, requires_grad=True) * 2,
    }


def are_samples(got):
    expected = samples()
    return got.keys() == expected.keys() and all(
        got[name].dtype == it.dtype and torch.equal(got[name], it) for name, it in expected.items()
    )


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@ray.remote(num_cpus=0, enable_tensor_transport=True)
class Actor:
    @ray.method(tensor_transport="railcast")
    def samples(self):
        return samples()

    @ray.method(tensor_transport="railcast")
    def ones(self, count):
        tensor = torch.ones(count)
        self.storage = weakref.ref(tensor.untyped_storage())
        return tensor

    @ray.method(tensor_transport="railcast")
    def partly_sparse(self):
        tensor = torch.ones(1000)
        self.storage = weakref.ref(tensor.untyped_storage())
        return [tensor, torch.eye(3).to_sparse()]

    @ray.method(tensor_transport="railcast")
    def echo(self, value):
        return value

    def check(self, got):
        return are_samples(got)

    def total(self, tensor):
        return tensor.sum().item()

    def held(self):
        return len(plugin.node().stats()["regions"]), self.storage() is not None

    def received(self):
        return sum(peer["bytes_received"] for peer in plugin.node().stats()["peers"])

    def pid(self):
        return os.getpid()


@pytest.fixture(scope="module")
def actors():
    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=100 << 20)
    yield Actor.remote(), Actor.remote()
    ray.shutdown()


def test_actors_and_the_driver_get_tensors_through_railcast(actors):
    source, reader = actors
    before = ray.get(reader.received.remote())
    result = source.samples.remote()
    assert ray.get(reader.check.remote(result), timeout=PATIENCE)
    assert ray.get(reader.received.remote()) - before > 4 << 20
    got = ray.get(result, timeout=PATIENCE)
    assert are_samples(got)
    assert got["large"].untyped_storage().resizable()
    assert are_samples(ray.get(reader.echo.remote(result), timeout=PATIENCE))


@pytest.mark.parametrize("value", ["no tensor", [torch.empty(0)]])
def test_a_result_may_have_no_bytes_to_move(actors, value):
    assert repr(ray.get(actors[0].echo.remote(value), timeout=PATIENCE)) == repr(value)


def test_the_driver_puts_tensors_and_reads_into_its_own(actors):
    put = ray.put(torch.ones(1000), _tensor_transport="railcast")
    assert ray.get(actors[1].total.remote(put), timeout=PATIENCE) == 1000
    result, own = actors[0].ones.remote(1000), torch.zeros(1000)
    ray.experimental.set_target_for_ref(result, [own])
    assert ray.get(result, timeout=PATIENCE).data_ptr() == own.data_ptr()
    assert own.all()


def test_memory_returns_when_references_go(actors):
    source, reader = actors
    result = source.ones.remote(1 << 22)
    assert ray.get(reader.total.remote(result), timeout=PATIENCE) == 1 << 22
    regions, is_alive = ray.get(source.held.remote())
    assert regions >= 1 and is_alive
    del result
    eventually(lambda: ray.get(source.held.remote()) == (0, False))


def test_a_result_that_is_refused_gives_its_readers_the_reason_and_is_freed(actors):
    source, reader = actors
    result = source.partly_sparse.remote()
    with pytest.raises(ray.exceptions.RayTaskError, match="no sparse"):
        ray.get(reader.echo.remote(result), timeout=PATIENCE)
    with pytest.raises(Exception, match="no sparse"):
        ray.get(result, timeout=PATIENCE)
    del result
    gc.collect()
    eventually(lambda: ray.get(source.held.remote()) == (0, False))


def test_a_dead_source_gives_its_reader_an_error_and_leaves_it_alive(actors):
    source, reader = Actor.remote(), actors[1]
    result, pid = source.ones.remote(1 << 22), ray.get(source.pid.remote())
    ray.wait([result], timeout=PATIENCE, fetch_local=False)
    os.kill(pid, signal.SIGSTOP)
    reading = reader.total.remote(result)
    assert not ray.wait([reading], timeout=0.5)[0]
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(ray.exceptions.RayTaskError, match="PeerLostError"):
        ray.get(reading, timeout=PATIENCE)
    assert ray.get(reader.check.remote(actors[0].samples.remote()), timeout=PATIENCE)


def test_a_read_can_time_out_and_can_be_aborted(actors):
    source = actors[0]
    result, pid = source.ones.remote(1 << 22), ray.get(source.pid.remote())
    ray.wait([result], timeout=PATIENCE, fetch_local=False)
    transport = plugin.util.get_tensor_transport_manager(plugin.NAME)
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(result, timeout=0.1)
        threading.Timer(0.5, transport.abort_transport, [result.hex(), None]).start()
        with pytest.raises(railcast.Error, match="Ray has aborted"):
            ray.get(result, timeout=PATIENCE)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert ray.get(result, timeout=PATIENCE).all()


def test_the_manuals_program_runs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/integrations/ray.md").read_text()
    (tmp_path / "program.py").write_text(re.search("```python\n(.*?)```", page, re.DOTALL)[1])
    output = subprocess.check_output([sys.executable, tmp_path / "program.py"], text=True)
    assert "1048576.0" in output
