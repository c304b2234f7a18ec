"""A forked child keeps the values of the fork, and costs its parent nothing once it has gone."""

import textwrap

import numpy as np
import pytest
import torch
from conftest import PATIENCE

# In messages, just past them, and on huge pages.
SIZES = [10, 9001, 1 << 20]

FORKING = """
    def fork(check):
        '''Returns a function that lets the child run `check`, and says whether that held.'''
        wait, wake = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                os.read(wait, 1)
                os._exit(0 if check() else 1)
            finally:
                os._exit(2)

        def verdict():
            os.write(wake, b"!")
            os.close(wait), os.close(wake)
            return os.waitpid(pid, 0)[1] == 0

        return verdict

    def are_all(arrays, value):
        return all((np.asarray(array) == value).all() for array in arrays)

    def pool_mib():
        '''What the pools' files take, whoever has touched it.'''
        files = {}
        for entry in os.scandir("/proc/self/fd"):
            if os.path.exists(entry.path) and "memfd:railcast" in os.readlink(entry.path):
                files[entry.stat().st_ino] = entry.stat().st_blocks
        return sum(files.values()) >> 11
"""


@pytest.fixture
def forking(with_child):
    return lambda code: with_child(textwrap.dedent(FORKING) + textwrap.dedent(code))


def filled(value):
    return {str(size): np.full(size, value, np.float32) for size in SIZES}


def said(child):
    words = child.stdout.read().split()
    assert child.wait(PATIENCE) == 0
    return words


@pytest.mark.parametrize("fate", ["freed", "changed", "filled"])
def test_a_child_keeps_what_was_received_in_any_way(forking, fate):
    node, child = forking(f"""
        own = node.feed("own", [1])
        own.serve(range(1), lambda _: [{{str(n): np.ones(n, "f4") for n in {SIZES}}}])
        version = node.fetch("version")
        version.withdraw()
        arrays = [node.recv(0, str(size)) for size in {SIZES}]
        arrays += node.broadcast(None).values()
        arrays += next(node.feed("theirs", [0]).read()).values()
        arrays += next(own.read()).values()
        arrays += version.arrays.values()
        del version
        verdict = fork(lambda: are_all(arrays, 1))
        node.send(0, "sizes", np.array([len(array) for array in arrays]))
        for index, size in enumerate([len(array) for array in arrays]):
            if {fate!r} == "freed":
                arrays[index] = None
                arrays[index] = node.recv(0, "next")
                node.alloc(size)
            elif {fate!r} == "changed":
                arrays[index][:] = node.recv(0, "next")[0].item()
            else:
                node.recv(0, "next", arrays[index])
        for array in arrays:
            node.send(0, "back", array)
        print(len(arrays), verdict(), are_all(arrays, 2))
    """)
    # Fetched NumPy arrays are read-only, but tensors are not.
    node.publish("version", 1, {name: torch.from_numpy(a) for name, a in filled(1).items()})
    node.feed("theirs", [0]).serve(range(1), lambda _: [filled(1)])
    for name, array in filled(1).items():
        node.send(1, name, array, PATIENCE)
    node.broadcast(filled(1), timeout=PATIENCE)
    sizes = node.recv(1, "sizes", timeout=PATIENCE)
    for size in sizes:
        node.send(1, "next", np.full(size, 2, np.float32), PATIENCE)
    for _ in sizes:
        assert (node.recv(1, "back", timeout=PATIENCE) == 2).all()
    assert said(child) == [str(5 * len(SIZES)), "True", "True"]


def test_each_child_and_grandchild_keeps_the_values_of_its_own_fork(forking):
    node, child = forking("""
        array, verdicts = node.recv(0, "x"), []
        for value in 1, 2, 3:
            array[: len(array) // 2] = value
            expected = array.copy()
            verdicts.append(fork(lambda: (array == expected).all()))

        # A daemon: its parent exits, and it closes the descriptors that it has no use for.
        (wait, wake), (heard, tell), (is_up, up) = os.pipe(), os.pipe(), os.pipe()
        if (pid := os.fork()) == 0:
            if os.fork() == 0:
                for source, target in (wait, 0), (tell, 1), (up, 2):
                    os.dup2(source, target)
                os.closerange(3, 1000)
                os.write(2, b"!")
                os.read(0, 1)
                os.write(1, str((array == expected).all()).encode())
            os._exit(0)
        os.waitpid(pid, 0), os.read(is_up, 1)
        array[: len(array) // 2] = 4
        print(*(verdict() for verdict in verdicts))
        del array
        later = [node.recv(0, "x") for _ in range(2)]
        os.write(wake, b"!")
        print(os.read(heard, 9).decode(), are_all(later, 8))
    """)
    for value in 7, 8, 8:
        node.send(1, "x", np.full(1 << 20, value, np.float32), PATIENCE)
    assert said(child) == ["True"] * 5


def test_memory_from_alloc_is_not_reused_under_a_child(forking):
    node, child = forking(f"""
        arrays = [node.alloc(size) for size in {SIZES}]
        for index in range(len(arrays)):
            arrays[index][:] = 1
        verdict = fork(lambda: are_all(arrays, 1))
        arrays.clear()
        arrays += [node.alloc(size) for size in {SIZES}] + [node.recv(0, "x")]
        print(verdict())
    """)
    node.send(1, "x", np.full(1 << 20, 2, np.float32), PATIENCE)
    assert said(child) == ["True"]


def test_an_exposed_array_shows_peers_what_its_owner_writes_after_a_fork(forking):
    node, child = forking("""
        array = node.recv(0, "x")
        region = node.expose(array)
        verdict = fork(lambda: are_all([array], 1))
        array[:] = 2
        node.send(0, "handle", region.handle)
        node.recv(0, "done")
        print(verdict())
    """)
    node.send(1, "x", np.ones(1 << 20, np.uint8), PATIENCE)
    handle, out = node.recv(1, "handle", timeout=PATIENCE), np.zeros(1 << 20, np.uint8)
    assert (node.read_pages(handle, [(0, 0, 1 << 20)], out, PATIENCE) == 2).all()
    node.send(1, "done", b"")
    assert said(child) == ["True"]


def test_workers_that_are_forked_every_epoch_cost_nothing_lasting(forking):
    epochs = 30
    node, child = forking(f"""
        def usage():
            with open("/proc/self/maps") as maps:
                mappings = sum("railcast" in line for line in maps)
            return np.array([pool_mib(), mappings, len(os.listdir("/proc/self/fd"))])

        weights, all_kept = node.recv(0, "x"), True
        for epoch in range({epochs}):
            verdicts = [fork(lambda: are_all([weights], epoch)) for _ in range(3)]
            weights += 100
            weights = node.recv(0, "x")
            node.alloc(1 << 20)
            all_kept &= all([verdict() for verdict in verdicts])
            if epoch == 4:
                early = usage()
        print(all_kept, *(usage() - early))
    """)
    for epoch in range(epochs + 1):
        node.send(1, "x", np.full(2 << 20, epoch, np.float32), PATIENCE)
    all_kept, *growth = said(child)
    assert all_kept == "True"
    assert all(int(grown) <= 8 for grown in growth), growth


@pytest.mark.parametrize("has_descriptors", [True, False])
@pytest.mark.parametrize("end", ["os._exit(0)", "os.execvp('cat', ['cat'])"])
def test_an_idle_parent_gives_up_memory_when_its_child_exits_or_execs(
    forking, end, has_descriptors
):
    _, child = forking(f"""
        import resource

        def is_mapped():
            with open("/proc/self/maps") as maps:
                spans = [line.split()[0].split("-") for line in maps if "railcast" in line]
            return any(int(end, 16) - int(start, 16) > 1 << 30 for start, end in spans)

        # More than a pool keeps when it is idle.
        array, (wait, wake) = node.alloc((1 << 30) + 1, np.uint8), os.pipe()
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        if not {has_descriptors}:
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        pid = os.fork()
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        if pid == 0:
            os.read(wait, 1)
            os.close(1)
            {end}
        del array
        print(is_mapped())
        os.write(wake, b"!")
        deadline = time.monotonic() + {PATIENCE}
        while is_mapped() and time.monotonic() < deadline:
            time.sleep(0.05)
        print(is_mapped())
    """)
    assert said(child) == ["True", "False"]


def test_forks_neither_disturb_transfers_nor_wait_for_other_threads(forking):
    count = 300
    node, child = forking(f"""
        import threading
        latest, wrong = [node.recv(0, "x")], []

        def receive():
            for value in range(1, {count}):
                latest[0] = node.recv(0, "x")
                node.alloc(5000)
                wrong.extend([] if are_all(latest, value) else [value])

        (receiver := threading.Thread(target=receive)).start()
        all_kept = True
        while receiver.is_alive():
            seen = latest[0]
            verdict = fork(lambda value=seen[0]: are_all([seen], value))
            del seen
            time.sleep(0.005)
            all_kept &= verdict()
        print(all_kept, len(wrong))
    """)
    for value in range(count):
        node.send(1, "x", np.full(300_000, value, np.float32), PATIENCE)
    assert said(child) == ["True", "0"]


def test_a_child_can_collect_a_node_that_its_parent_has_closed(forking):
    _, child = forking("""
        import threading

        def collect():
            global node
            # A large stack makes the C library unmap those of the parent's threads.
            threading.stack_size(64 << 20)
            for _ in range(2):
                (thread := threading.Thread(target=int)).start()
                thread.join()
                time.sleep(0.1)
            del node
            return True

        def thread_names():
            return os.popen(f"cat /proc/{os.getpid()}/task/*/comm 2>&1").read().split()

        node.close()
        while "railcast" in thread_names():
            time.sleep(0.05)
        print(fork(collect)())
    """)
    assert said(child) == ["True"]
