"""Feeds, as Python adds to them. `tests/jobs/feed` has each mode's guarantee."""

import asyncio
import itertools
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import PATIENCE
from torch.utils.data import DataLoader, IterableDataset

import railcast
from railcast import feed as feeds

on_shm = pytest.mark.parametrize("provider", ["shm"])


def numbered(split):
    """Three batches, all in one buffer."""
    data = np.empty((100, 100), np.int64)
    for index in range(3):
        data[:] = split * 10 + index
        yield {"x": data.T, "y": torch.tensor(split * 10 + index)}


def numbers(batches):
    found = []
    for batch in batches:
        assert (np.asarray(batch["x"]) == batch["y"].item()).all()
        found.append(batch["y"].item())
    return sorted(found)


def everything(splits):
    return [split * 10 + index for split in range(splits) for index in range(3)]


@pytest.fixture
def served(pair):
    """A trainer's handle on a feed of four splits."""
    pair[0].feed("data", [0]).serve(range(4), numbered)
    return pair[1].feed("data", [0])


def test_trainers_share_a_job_and_batches_arrive_as_they_were_yielded(job):
    handles = [node.feed("data", [0, 1]) for node in job(3)]
    for handle in handles[:2]:
        handle.serve(range(9), numbered)
    readers = [h.read(PATIENCE, job="a", sharding=" Dynamic", target="any") for h in handles[1:]]
    first = readers[0].next(PATIENCE)
    assert (type(first["x"]), type(first["y"])) == (np.ndarray, torch.Tensor)
    assert (readers[0].split, readers[0].epoch) == (first["y"].item() // 10, 0)

    async def drain(reader):
        return [batch async for batch in reader]

    assert numbers([first, *asyncio.run(drain(readers[1])), *readers[0]]) == everything(9)
    assert (readers[0].cut_short, readers[0].skipped) == ([], 0)


@on_shm
def test_a_timeout_or_interrupt_loses_nothing(pair):
    gate = threading.Event()

    def late(split):
        gate.wait(PATIENCE)
        yield np.arange(split)

    pair[0].feed("data", [0]).serve([1, 2], late)
    with pair[1].feed("data", [0]).read(PATIENCE) as reader:
        with pytest.raises(TimeoutError):
            reader.next(timeout=0.01)
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            next(reader)
        gate.set()
        assert [batch.tolist() for batch in reader] == [[0], [0, 1]]
    with pytest.raises(railcast.ClosedError):
        next(reader)


@on_shm
def test_an_exception_reaches_the_trainer(pair):
    def broken(split):
        yield np.zeros(1)
        raise FileNotFoundError(split)

    cases = {
        r"(?s)FileNotFoundError: a\.tar.*in broken": broken,
        "a set is not an array": lambda split: [{1, 2}],
        "must yield its batches": lambda split: np.zeros((2, 2)),
    }
    for message, function in cases.items():
        pair[0].feed(message, [0]).serve(["a.tar"], function)
        reader = pair[1].feed(message, [0]).read(PATIENCE)
        with pytest.raises(feeds.SplitFailedError, match=message) as failure:
            list(reader)
        assert (failure.value.worker, failure.value.split, reader.cut_short) == (0, 0, [0])


@pytest.mark.parametrize("provider", ["tcp"])
def test_each_refusal_has_its_own_exception(pair, served):
    pair[0].feed("endless", [0]).serve([0], numbered, endless=True)
    endless = pair[1].feed("endless", [0])
    first = endless.read(PATIENCE, job="taken", coordinated=(0, 2))
    for error, options in [
        (feeds.NoLocalWorkerError, dict(target="local")),
        (feeds.NoLocalShardError, dict(target="local", sharding="static")),
        (feeds.LocalCoordinatedError, dict(target="local", job="a", coordinated=(0, 2))),
        (feeds.CacheWithoutJobError, dict(cache=1e9)),
        (feeds.CacheWithEpochsError, dict(cache=99, job="a", epochs=2)),
        (feeds.CacheCoordinatedError, dict(cache=99, job="a", coordinated=(0, 2))),
        (feeds.CoordinatedWithoutJobError, dict(coordinated=(0, 2))),
        (feeds.ConsumerOutOfRangeError, dict(job="a", coordinated=(2, 2))),
        (feeds.ConsumerOutOfRangeError, dict(job="a", coordinated=(-1, 2))),
        (feeds.ConsumerTakenError, dict(job="taken", coordinated=(0, 2))),
        (feeds.OptionsDifferError, dict(job="taken")),
        (feeds.BatchExceedsCacheError, dict(job="small", cache=99)),
        (railcast.InvalidError, dict(sharding="sideways")),
        (railcast.InvalidError, dict(epochs=-1)),
        (railcast.InvalidError, dict(cache="1GB")),
        (railcast.InvalidError, dict(job_name="a")),
    ]:
        with pytest.raises(ValueError) as refusal:
            endless.read(PATIENCE, **options).next(PATIENCE)
        assert refusal.type is error
    first.close()
    with pytest.raises(feeds.CacheOfFiniteFeedError):
        served.read(PATIENCE, job="a", cache=99)
    with pytest.raises(feeds.FeedsDifferError):
        served.serve(range(5), numbered).ready(PATIENCE)
    with pytest.raises(railcast.UnsupportedError):
        endless.serve("data/*.tar", numbered)


@on_shm
def test_a_trainer_that_writes_to_its_batches_spoils_no_cache(job):
    (node,) = job(1)
    feed = node.feed("data", [0])
    with feed.serve([0], numbered, endless=True):
        for _ in range(2):
            batches = list(itertools.islice(feed.read(PATIENCE, job="a", cache=1 << 24), 3))
            assert numbers(batches) == everything(1)
            batches[0]["x"][:] = -1
    with pytest.raises(feeds.WorkerStoppedError):
        while True:
            feed.read(PATIENCE)


@on_shm
def test_a_worker_exits_cleanly_while_its_function_runs_and_its_trainer_goes_on(with_child):
    node, child = with_child(
        """
        def spin(split):
            yield {"x": np.array(split * 10), "y": np.array(split * 10)}
            while True:
                time.sleep(0)

        node.feed("data", [1, 0]).serve(range(4), spin)
        input()
        """
    )
    feed = node.feed("data", [1, 0])
    worker = feed.serve(range(4), numbered)
    reader = feed.read(PATIENCE, sharding="static")
    assert numbers(itertools.islice(reader, 7)) == [0, 10, 11, 12, 30, 31, 32]
    child.communicate("\n", PATIENCE)
    assert (child.returncode, list(reader), reader.cut_short) == (0, [], [0, 2])
    worker.leave(PATIENCE)


@on_shm
def test_a_dataset_makes_a_pass_for_each_loop(served):
    dataset = served.dataset(job="train", sharding="dynamic")
    assert isinstance(dataset, IterableDataset)
    loader = DataLoader(dataset, batch_size=None)
    assert isinstance(next(iter(loader))["x"], torch.Tensor)
    assert numbers(loader) == numbers(loader) == everything(4)
    assert dataset.reader.cut_short == []


@on_shm
def test_a_dataset_that_is_made_again_makes_a_new_pass(pair, served):
    for _ in range(2):
        dataset = pair[1].feed("data", [0]).dataset(PATIENCE, job="train")
        assert isinstance(dataset, feeds.Dataset) and numbers(dataset) == everything(4)


@on_shm
def test_a_dataset_times_out(pair, served):
    with pytest.raises(TimeoutError):
        iter(pair[1].feed("unserved", [0]).dataset(0.01))
    # The other consumer never comes.
    with pytest.raises(TimeoutError):
        list(served.dataset(0.2, job="train", coordinated=(0, 2)))


@on_shm
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_loader_with_processes_is_told_to_do_without(served, start):
    dataset = served.dataset()
    running = iter(dataset)
    with pytest.raises(railcast.InvalidError, match="num_workers=0"):
        next(iter(DataLoader(dataset, num_workers=1, multiprocessing_context=start)))
    assert numbers(running) == everything(4)


def test_the_example_learns():
    example = Path(__file__).parents[2] / "examples" / "feed.py"
    command = ["railcast", "launch", "-n", "4", "--", sys.executable, example]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    scores = re.findall(r"epoch 2: 96 batches, ([\d.]+)% right", output)
    assert len(scores) == 2 and all(float(score) > 95 for score in scores), output


def test_a_program_may_use_any_key_and_step_beside_a_feed(pair):
    feeds = [node.feed("f", [0]) for node in pair]
    worker = feeds[0].serve(range(2), lambda split: (np.array(split) for _ in range(50)))
    with feeds[1].read(timeout=PATIENCE) as reader:
        batches = [reader.next(PATIENCE)]
        in_use = {(w["key"], w["step"]) for node in pair for w in node.stats()["waiting"]}
        assert in_use
        for key, step in in_use:
            pair[0].send(1, key, b"ours", step=step)
            assert pair[1].recv(0, key, timeout=PATIENCE, step=step) == b"ours"
        for _, step in in_use:
            pair[0].abort_step(step, "ours")
        batches.extend(reader)
    assert [int(batch) for batch in batches] == [0] * 50 + [1] * 50
    worker.stop()
