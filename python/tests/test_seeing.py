"""Finding out why a job is stuck or slow."""

import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
import typing
import urllib.request

import numpy as np
import pytest
from conftest import PATIENCE, eventually

import railcast


def status(*arguments):
    command = ["railcast", "status", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=False)


def test_status_finds_a_mistyped_key(pair):
    a, b = pair
    receive = a.irecv(1, "grads")
    b.send(0, "grad", np.zeros(3), step=4)
    eventually(lambda: a.stats()["unread"] and a.stats()["waiting"][0]["age"] >= 1)

    shown = status(os.getpid()).stdout
    assert 'recv "grads" from rank 1, for ' in shown
    assert '"grad" of step 4 from rank 1' in shown
    assert "rank 1 is up; sent " in shown
    nodes = json.loads(status("--json").stdout)
    (ours,) = [it for it in nodes if it["pid"] == os.getpid() and it["stats"]["unread"]]
    assert ours["stats"]["unread"] == [{"peer": 1, "key": "grad", "step": 4, "tensors": 1}]
    receive.cancel()


def test_status_tells_of_a_frozen_process_and_of_none():
    program = "import railcast; node = railcast.start(); print(flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe) as child:
        try:
            child.stdout.readline()
            child.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, child.pid, os.WSTOPPED)
            assert "frozen" in status(child.pid).stdout
        finally:
            child.kill()
    gone = status(child.pid)
    assert gone.returncode == 1 and "has no node" in gone.stderr


def test_a_child_that_outlives_its_parent_leaves_no_ghost():
    program = """if True:
        import os, railcast
        node = railcast.start()
        if os.fork():
            os._exit(0)
        print(flush=True)
        os.read(0, 1)
        os._exit(0)
    """
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe) as parent:
        parent.stdout.readline()
        parent.wait(PATIENCE)
        assert "has no node" in status(parent.pid).stderr


def test_every_unread_key_is_listed(pair):
    for number in range(300):
        pair[1].send(0, f"key {number}", b"")
    eventually(lambda: len(pair[0].stats()["unread"]) == 300)


def test_stats_have_the_fields_of_their_types(pair):
    a, b = pair
    b.send(0, "unread", b"")
    held = a.irecv(1, "never"), a.expose(np.zeros(100)), a.publish("w", 3, {"w": np.zeros(10)})
    eventually(lambda: a.stats()["unread"])

    def check(value, kind):
        if typing.is_typeddict(kind):
            fields = typing.get_type_hints(kind)
            assert value.keys() == fields.keys()
            for name, field in fields.items():
                check(value[name], field)
        elif typing.get_origin(kind) is list:
            check(value[0], *typing.get_args(kind))
        elif typing.get_origin(kind) is typing.Literal:
            assert value in typing.get_args(kind)
        else:
            assert isinstance(value, kind)

    stats = a.stats()
    check(stats, railcast.Stats)
    assert stats["versions"] == [{"name": "w", "number": 3, "is_published": True, "bytes": 80}]
    assert stats["regions"][0]["bytes"] == 800
    held[0].cancel()


def test_timeouts_and_losses_name_the_operation(pair):
    a, b = pair
    large = np.zeros(1 << 20)
    calls = {
        'recv "k" of step 2 from rank 1': lambda: a.irecv(1, "k", step=2),
        'send "k" to rank 1': lambda: a.isend(1, "k", large),
        "broadcast of step 5 whose root is rank 1": lambda: a.ibroadcast(None, root=1, step=5),
        'fetch "policy"': lambda: a.ifetch("policy"),
    }
    for subject, call in calls.items():
        with pytest.raises(railcast.DeadlineError) as raised:
            call().wait(0.01)
        assert f"(in {subject})" in str(raised.value)
    b.close(PATIENCE)
    for subject, call in calls.items():
        with pytest.raises(railcast.PeerLostError) as raised:
            call().wait(PATIENCE)
        assert str(raised.value) == f"rank 1 has left (in {subject})"


def test_each_node_serves_its_metrics_and_writes_its_trace(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        settings = {"metrics": f"tcp://127.0.0.1:{port}", "trace": tmp_path / "traces"}
        before = listening_ports()
        a = railcast.start(provider="shm", rank=5, **settings)
        (ours,) = listening_ports() - before
    assert ours > port
    with a, railcast.start(provider="shm", rank=6, peer_timeout="1m 30s") as b:
        a.connect(b.address(), PATIENCE)
        receive = a.irecv(6, 'a "key"')
        b.send(5, 'a "key"', np.zeros(100_000))
        receive.wait(PATIENCE)
        with pytest.raises(railcast.DeadlineError):
            a.recv(6, "never", timeout=0.01)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://127.0.0.1:{ours}/metrics", timeout=PATIENCE) as answer:
            lines = answer.read().decode().splitlines()

    figures = dict(line.rsplit(" ", 1) for line in lines if not line.startswith("#"))
    count = 'railcast_operation_duration_seconds_count{{operation="recv",outcome="{}",rank="5"}}'
    assert figures[count.format("succeeded")] == figures[count.format("given_up")] == "1"
    assert int(figures['railcast_received_bytes_total{peer="6",rank="5"}']) > 800_000

    (file,) = (tmp_path / "traces").iterdir()
    events = json.loads(file.read_text() + "]")
    start, end = [it for it in events if it["name"] == 'recv "a \\"key\\"" from rank 6']
    assert (start["ph"], end["ph"], start["id2"]) == ("b", "e", end["id2"])
    assert start["args"] == {"outcome": "succeeded", "bytes": 800_000}
    assert 0 <= end["ts"] - start["ts"] < PATIENCE * 1e6 and start["ts"] < time.time() * 1e6


def listening_ports():
    ours = {
        os.path.realpath(f"/proc/self/fd/{fd}").rpartition(":")[2]
        for fd in os.listdir("/proc/self/fd")
    }
    with open("/proc/self/net/tcp") as table:
        rows = [line.split() for line in table]
    return {int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"[{row[9]}]" in ours}


def test_a_trace_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(railcast.Error, match="RAILCAST_TRACE"):
        railcast.start(trace=tmp_path / "file")


@pytest.mark.skipif(bool(os.environ.get("RUST_LOG")), reason="the log goes to standard error")
def test_the_log_goes_to_logging_at_the_loggers_level(caplog):
    caplog.set_level(logging.DEBUG, "railcast")
    with railcast.start() as a, railcast.start() as b:
        a.disconnect(a.connect(b.address(), PATIENCE), PATIENCE)
        eventually(lambda: any("has left" in it.message for it in caplog.records))
    (record,) = [it for it in caplog.records if "has left" in it.message]
    assert (record.name, record.levelno) == ("railcast", logging.DEBUG)
