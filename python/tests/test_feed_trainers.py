"""Trainers that are interrupted, break off, restart or die."""

import asyncio
import contextlib
import gc
import itertools
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from conftest import PATIENCE, eventually, found

import railcast
from railcast import feed as feeds


def counting(length):
    """A function whose splits have `length` batches, numbered through the feed."""
    return lambda split: (np.array(split * length + index) for index in range(length))


class Interrupts:
    """Raises KeyboardInterrupt once each time it is armed, from a signal every 200 µs."""

    is_armed = False
    count = 0

    def __enter__(self):
        # Or else an interrupt could land in the destructor of what an earlier test has left.
        gc.collect()
        self.previous = signal.signal(signal.SIGALRM, self.handle)
        signal.setitimer(signal.ITIMER_REAL, 2e-4, 2e-4)
        return self

    def __exit__(self, *exception):
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, self.previous)

    def handle(self, *details):
        if self.is_armed:
            self.is_armed, self.count = False, self.count + 1
            raise KeyboardInterrupt


@pytest.mark.parametrize("way", ["next", "for", "dataset"])
def test_interrupts_lose_no_batch_while_batches_flow(with_child, way):
    node, _ = with_child(
        """
        node.feed("data", [1]).serve([0, 1000], lambda n: map(np.array, range(n, n + 1000)))
        input()
        """
    )
    feed, options = node.feed("data", [1]), dict(job="a", sharding="dynamic")
    source = iter(feed.dataset(**options)) if way == "dataset" else feed.read(PATIENCE, **options)
    seen, is_over = [], False
    with Interrupts() as interrupts:
        while not is_over:
            try:
                interrupts.is_armed = True
                if way == "next":
                    batch = source.next()
                    is_over = batch is None
                    seen += [] if is_over else [batch]
                else:
                    for batch in source:
                        seen += [batch]
                    is_over = True
                interrupts.is_armed = False
            except KeyboardInterrupt:
                pass
    assert interrupts.count > 0 and [int(batch) for batch in seen] == list(range(2000))


def test_a_batch_that_comes_just_after_an_interrupt_goes_to_the_next_call(pair):
    gate = threading.Event()

    def late(split):
        gate.wait(PATIENCE)
        yield np.array(split)

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        gate.set()

    pair[0].feed("data", [0]).serve([7], late)
    reader = pair[1].feed("data", [0]).read(PATIENCE)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.06, interrupt).start()
        next(reader)
    assert [int(batch) for batch in reader] == [7]


def test_cancelled_tasks_lose_no_batch(pair):
    pair[0].feed("data", [0]).serve(range(3), counting(100))
    reader, seen = pair[1].feed("data", [0]).read(PATIENCE, job="a"), []

    async def drain():
        async for batch in reader:
            seen.append(int(batch))

    async def keep_cancelling():
        for turn in itertools.count():
            task = asyncio.ensure_future(drain())
            for _ in range(turn % 5):
                await asyncio.sleep(0)
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                return await task

    asyncio.run(keep_cancelling())
    assert seen == list(range(300))


@pytest.mark.parametrize("way", ["break", "close", "exception", "idle", "node"])
def test_the_others_get_what_a_trainer_had_prefetched(job, way):
    nodes = job(3)
    worker, quitter, stayer = (node.feed("data", [0]) for node in nodes)
    worker.serve(range(4), counting(10))
    quitting = quitter.dataset(PATIENCE, job="a", sharding="dynamic")
    batches = iter(quitting)
    seen = [next(batches), next(batches)]
    if way == "break":
        del batches
    elif way == "close":
        quitting.reader.close()
    elif way == "exception":
        # Its traceback keeps the pass open.
        with pytest.raises(ZeroDivisionError) as _failure:
            for batch in batches:
                seen.append(batch)
                raise ZeroDivisionError
    elif way == "node":
        nodes[1].close(PATIENCE)
    dataset = stayer.dataset(PATIENCE, job="a", sharding="dynamic")
    assert sorted(map(int, [*seen, *dataset])) == list(range(40))
    assert dataset.reader.cut_short == []


@pytest.fixture
def elastic(provider):
    """A worker of four splits of ten batches, and the settings with which trainers join it."""
    settings, first = found(1, provider=provider, elastic=True)
    del settings["world_size"]
    with first() as node:
        node.feed("data", [0]).serve(range(4), counting(10))
        yield settings


@pytest.mark.parametrize("sharding", ["off", "dynamic", "static"])
def test_a_restarted_trainer_joins_the_running_pass_or_the_next(elastic, sharding):
    @contextlib.contextmanager
    def trainer():
        with railcast.join_late(**elastic) as node:
            yield node.feed("data", [0]).dataset(PATIENCE, job="a", sharding=sharding)

    with trainer() as dataset:
        assert [len(list(dataset)) for _ in range(2)] == [40, 40]
    with trainer() as dataset:
        assert len(list(dataset)) == 40
        assert [int(batch) for batch in itertools.islice(dataset, 5)] == list(range(5))
    with trainer() as dataset:
        assert [int(batch) for batch in dataset] == list(range(5, 40))
        assert len(list(dataset)) == 40


def test_a_restarted_consumer_joins_the_next_pass(elastic):
    def join(index):
        node = railcast.join_late(**elastic)
        return node, node.feed("data", [0]).dataset(PATIENCE, job="a", coordinated=(index, 2))

    (stayer, staying), (leaver, leaving) = join(0), join(1)
    running = iter(staying)
    next(iter(leaving))
    leaver.close(PATIENCE)
    replacement, replacing = join(1)
    theirs = iter(replacing)
    assert len(list(running)) == 20
    rounds = [(int(a), int(b)) for a, b in zip(staying, theirs, strict=True)]
    assert rounds == [(n, n + 1) for n in range(0, 40, 2)]
    for node in stayer, replacement:
        node.close(PATIENCE)


def test_a_slow_founder_shares_the_passes_that_it_is_late_for(job):
    worker, quick, slow = (node.feed("data", [0]) for node in job(3))
    worker.serve(range(2), counting(5))
    counts = [[len(list(f.dataset(PATIENCE, job="a"))) for _ in range(2)] for f in (quick, slow)]
    assert counts == [[10, 10], [0, 0]]


@pytest.mark.parametrize("coordinated", [None, (0, 1), (0, 2)])
def test_epochs_that_end_by_break_leave_few_threads(pair, coordinated):
    running = set()

    def long(split):
        running.add(threading.current_thread())
        try:
            yield from counting(100)(split)
        finally:
            running.remove(threading.current_thread())

    pair[0].feed("data", [0]).serve(range(2), long)
    feed = pair[1].feed("data", [0])
    dataset = feed.dataset(PATIENCE, job="a", sharding="dynamic", coordinated=coordinated)
    for _ in range(20):
        assert len(list(itertools.islice(dataset, 5))) == 5
    eventually(lambda: len(running) <= 4)


def test_a_consumer_that_dies_between_epochs_is_named(provider):
    settings, first = found(3, provider=provider, peer_timeout=2)
    code = f"""if True:
        import os, railcast
        feed = railcast.join(rank=2, **{settings!r}).feed("data", [0])
        list(feed.read(job="one", coordinated=(1, 2)))
        os._exit(0)
    """
    with subprocess.Popen([sys.executable, "-c", code]):
        joined = []
        thread = threading.Thread(target=lambda: joined.append(first()))
        thread.start()
        with railcast.join(rank=1, **settings) as node:
            thread.join()
            joined[0].feed("data", [0]).serve(range(10), counting(10))
            feed = node.feed("data", [0])
            assert len(list(feed.read(PATIENCE, job="one", coordinated=(0, 2)))) == 50
            with pytest.raises(feeds.ConsumerLostError) as failure:
                list(feed.dataset(PATIENCE, job="two", coordinated=(0, 2)))
        joined[0].iclose()
    assert (failure.value.index, failure.value.rank) == (1, 2)


def test_a_worker_warns_of_what_a_jobs_last_trainer_had_prefetched(with_child, caplog):
    node, child = with_child(
        """
        reader = node.feed("data", [0]).read(job="train", sharding="dynamic")
        next(reader)
        print("reading")
        time.sleep(600)
        """,
        peer_timeout=3,
    )
    node.feed("data", [0]).serve(range(1), counting(100))
    assert child.stdout.readline() == "reading\n"
    child.kill()
    eventually(lambda: "may not have read all of splits {0}" in caplog.text)
