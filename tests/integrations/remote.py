"""An object in a process of its own. Its proxy can be passed to other such processes."""

import asyncio
import contextlib
import functools
import inspect
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Listener
from pathlib import Path


class RemoteError(Exception):
    pass


class Proxy:
    def __init__(self, path, pid):
        self.path, self.pid = path, pid

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(self.call, name)

    def call(self, name, *arguments, **keywords):
        with Client(self.path) as connection:
            connection.send((name, arguments, keywords))
            failure, result = connection.recv()
        if failure:
            raise RemoteError(failure)
        return result

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)


@contextlib.contextmanager
def spawn(make, *arguments, **variables):
    """Calls wait until `make(*arguments)` has returned there."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "socket")
        Path(folder, "recipe").write_bytes(pickle.dumps((make, arguments)))
        options = {"env": os.environ | variables, "start_new_session": True}
        with subprocess.Popen([sys.executable, __file__, folder], **options) as process:
            proxy = Proxy(str(path), process.pid)
            try:
                while not Path(folder, "listening").exists():
                    assert process.poll() is None
                    time.sleep(0.01)
                yield proxy
            finally:
                proxy.kill()


def together(*calls):
    """Their results or exceptions."""
    with ThreadPoolExecutor(len(calls)) as threads:
        futures = [threads.submit(call) for call in calls]
    return [future.exception() or future.result() for future in futures]


def serve(folder):
    with Listener(str(folder / "socket"), backlog=16) as listener:
        (folder / "listening").touch()
        make, arguments = pickle.loads((folder / "recipe").read_bytes())
        try:
            target = make(*arguments)
        except Exception:
            # While the listener is open, so that nobody kills this process first.
            traceback.print_exc()
            return
        while True:
            with listener.accept() as connection:
                name, arguments, keywords = connection.recv()
                try:
                    result = getattr(target, name)(*arguments, **keywords)
                    result = asyncio.run(result) if inspect.iscoroutine(result) else result
                    connection.send((None, result))
                except Exception:
                    connection.send((traceback.format_exc(), None))


if __name__ == "__main__":
    serve(Path(sys.argv[1]))
