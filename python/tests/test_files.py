"""Casts, servers and fetches from Python. The command's tests have the rules for files."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import PATIENCE, eventually

import railcast
from railcast import files


@pytest.fixture
def source(tmp_path):
    (tmp_path / "src").mkdir()
    for name, size in ("weights", 3_000_000), ("config.json", 10), ("old.bin", 5):
        (tmp_path / "src" / name).write_bytes(os.urandom(size))
    return tmp_path / "src"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def cast(nodes, *arguments, **options):
    with ThreadPoolExecutor(len(nodes)) as threads:
        return [threads.submit(files.cast, it, *arguments, PATIENCE, **options) for it in nodes]


def test_casts_follow_each_other_and_one_that_fails_names_its_rank(job, source, tmp_path):
    nodes, dest = job(3), tmp_path / "out{rank}"
    copies = [it.result() for it in cast(nodes, source, dest, exclude="*.bin")]
    assert [(it.files, it.bytes_received) for it in copies] == [(2, 3_000_010)] * 3

    (tmp_path / "out2/old.bin").mkdir()
    root, first, second = cast(nodes, source, dest)
    assert list(root.exception().failures) == [2] and "is a directory" in str(second.exception())
    assert first.result().bytes_received == 5 and contents(tmp_path / "out1") == contents(source)


@pytest.mark.parametrize("quitter", [0, 1])
def test_a_cast_that_times_out_fails_the_other_rank_and_no_later_cast(
    pair, quitter, source, tmp_path
):
    dest = tmp_path / "out{rank}"
    with pytest.raises(TimeoutError):
        files.cast(pair[quitter], source, dest, 0.2)
    with pytest.raises(railcast.Error, match=f"rank {quitter} failed: it was interrupted"):
        files.cast(pair[1 - quitter], source, dest, PATIENCE)
    assert [contents(it.result().dest) for it in cast(pair, source, dest)] == [contents(source)] * 2


def test_a_server_answers_peers_from_anywhere_and_keeps_nothing_for_them(
    provider, source, tmp_path
):
    with railcast.start(provider=provider) as server, railcast.start(provider=provider) as node:
        serving, dest = files.serve(server, source), tmp_path / "out"
        peer = node.connect(server.address())
        assert files.fetch(node, peer, dest, PATIENCE).bytes_sent == 3_000_015
        (source / "old.bin").rename(source / "new.bin")
        plan = files.fetch(node, peer, dest, PATIENCE, delete=True, dry_run=True)
        assert [str(it) for it in plan.lacking + plan.deleted] == ["new.bin", "old.bin"]
        files.fetch(node, peer, dest, PATIENCE, delete=True).close()
        assert contents(dest) == contents(source)
        eventually(lambda: not server.stats()["versions"] and not node.stats()["versions"])
        serving.close()
        with pytest.raises(TimeoutError):
            files.fetch(node, peer, dest, 0.1)
        with pytest.raises(railcast.InvalidError, match="is no glob"):
            files.serve(server, source, include=["["])
