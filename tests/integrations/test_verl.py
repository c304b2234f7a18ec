"""verl's registry builds the engine, which is then called as verl's manager and workers call it."""

import contextlib
import functools
import os
import signal

import checkpoint
import pytest
import torch
from remote import RemoteError, spawn, together
from safetensors.torch import load_file
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.utils.import_utils import import_external_libs

import_external_libs("railcast.integrations.verl")


@functools.cache
def weights():
    return load_file(f"{checkpoint.folder()}/model.safetensors")


def expected():
    return [(name, checkpoint.digest(weight)) for name, weight in weights().items()]


class Worker:
    def __init__(self, **keywords):
        # The embedding is larger than a bucket.
        self.engine = CheckpointEngineRegistry.new("railcast", bucket_size=32 << 20, **keywords)

    def execute(self, method, **keywords):
        return getattr(self.engine, method)(**keywords)

    async def send(self, fails_at=None):
        def generate():
            scratch = torch.empty(
                max(it.numel() for it in weights().values()), dtype=torch.bfloat16
            )
            for self.yielded, (name, weight) in enumerate(weights().items(), 1):
                assert self.yielded != fails_at
                yield name, scratch[: weight.numel()].view(weight.shape).copy_(weight)

        await self.engine.send_weights(generate(), global_steps=1)
        return self.yielded

    async def receive(self, fails_at=None, dies_at=None):
        digests = []
        async for name, weight in self.engine.receive_weights(global_steps=1):
            digests.append((name, checkpoint.digest(weight)))
            assert len(digests) != fails_at
            if len(digests) == dies_at:
                os.kill(os.getpid(), signal.SIGKILL)
        return digests


@pytest.fixture(scope="module")
def workers():
    with contextlib.ExitStack() as stack:
        actors = [functools.partial(Worker, is_master=rank == 0) for rank in range(2)]
        yield [stack.enter_context(spawn(make)) for make in [*actors, Worker, Worker]]


def connect(actors, rollouts):
    metadata = [worker.execute("prepare") for worker in actors + rollouts]
    engine = CheckpointEngineRegistry.get("railcast")
    sides = engine.build_topology(len(actors), len(rollouts), metadata)
    calls = []
    for side, arguments in zip([actors, rollouts], sides, strict=True):
        assert all(len(values) == len(side) for values in arguments.values())
        for rank, worker in enumerate(side):
            own = {name: values[rank] for name, values in arguments.items()}
            calls.append(functools.partial(worker.execute, "init_process_group", **own))
    assert not any(together(*calls))


def update(actors, rollouts):
    connect(actors, rollouts)
    results = together(*[it.send for it in actors], *[it.receive for it in rollouts])
    assert results == [len(weights())] * len(actors) + [expected()] * len(rollouts)
    assert not any(
        together(*(functools.partial(it.execute, "finalize") for it in actors + rollouts))
    )


def test_a_real_model_moves_from_one_process_to_two_and_then_among_other_workers(workers):
    update(workers[:1], workers[2:])
    update(workers[:2], workers[3:])


def test_an_actor_that_fails_hangs_no_rollout_worker(workers):
    connect(workers[:1], workers[2:])
    sent, *received = together(lambda: workers[0].send(100), *[it.receive for it in workers[2:]])
    assert isinstance(sent, RemoteError)
    assert all("PeerLostError" in str(error) for error in received)
    update(workers[:1], workers[2:])


def test_a_rollout_worker_that_never_begins_hangs_nobody(workers):
    actor, _, steady, _ = workers
    with spawn(functools.partial(Worker, begin_timeout=1)) as absent:
        connect([actor], [steady, absent])
        sent, received = together(actor.send, steady.receive)
    assert "IncompleteError" in str(sent)
    assert received == expected()


@pytest.mark.parametrize("how", ["fails_at", "dies_at"])
def test_a_rollout_worker_that_is_lost_costs_the_other_nothing(workers, how):
    actor, _, steady, doomed = workers
    connect([actor], [steady, doomed])
    sent, received, _ = together(actor.send, steady.receive, lambda: doomed.receive(**{how: 50}))
    assert "IncompleteError" in str(sent)
    assert received == expected()
    update([actor], [steady])
