"""Passes the library's log to the logger called `railcast`."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import socket
import threading

from . import _native

_LOGGER = logging.getLogger("railcast")
_LONGEST = 1 << 16
_records: socket.socket | None = None
_lock = threading.Lock()


def attach() -> None:
    """Starts to, unless it has started, and heeds the level that the logger has now."""
    global _records
    _native.set_log_level(_LOGGER.getEffectiveLevel())
    with _lock:
        if _records is None:
            _records = socket.socket(fileno=_native.open_log())
            # The program may have set a default timeout for sockets.
            _records.setblocking(True)
            threading.Thread(
                target=_pass_on, args=[_records], name="railcast-log", daemon=True
            ).start()


def _pass_on(records: socket.socket, flags: int = 0) -> None:
    with contextlib.suppress(OSError):
        while record := records.recv(_LONGEST, flags):
            _LOGGER.log(record[0], "%s", record[1:].decode(errors="replace").strip())


def _finish() -> None:
    """Later records go to standard error, since the interpreter is ending."""
    _native.close_log()
    if _records is not None:
        _pass_on(_records, socket.MSG_DONTWAIT)


def _forget() -> None:
    """A forked child lacks the thread."""
    global _records, _lock
    _native.close_log()
    if _records is not None:
        _records.close()
    _records, _lock = None, threading.Lock()


atexit.register(_finish)
os.register_at_fork(after_in_child=_forget)
