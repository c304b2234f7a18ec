"""Copies a file or directory to other hosts, and sends each only what it lacks.

    with railcast.join() as node:
        railcast.files.cast(node, "/models/llama", "/local/llama", exclude="*.bin")

These are the calls behind the commands `cast`, `serve` and `fetch`, and have the same rules.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from . import _native
from ._node import Node
from ._operation import Timeout

__all__ = ["Fetched", "Server", "cast", "fetch", "serve"]

StrPath = str | os.PathLike[str]
Globs = str | Iterable[str]


class Fetched:
    """A copy that is in place. The node relays it to others until this is closed or dropped."""

    dest: Path
    """Where it is."""
    files: int
    bytes: int
    bytes_sent: int
    """What this host lacked, or in a cast what any did. Equal files count once."""
    bytes_skipped: int
    bytes_received: int
    """What this host lacked."""
    lacking: list[Path]
    """In a dry run, the files that it lacks, within `dest`."""
    deleted: list[Path]
    """Likewise, what was deleted, or in a dry run would be."""

    def __init__(self, native: _native.Fetched) -> None:
        self._native = native
        self.dest, self.lacking, self.deleted = native.paths
        self.files, self.bytes, self.bytes_sent, self.bytes_skipped, self.bytes_received = (
            native.counts
        )

    def __repr__(self) -> str:
        return f"<railcast.files.Fetched: {self.files} files at {str(self.dest)!r}>"

    def close(self) -> None:
        """Stops relaying. The files stay."""
        self._native.close()


class Server:
    """Answers fetches in the background, until it or its node is closed."""

    def __init__(self, native: _native.FileServer, kept: set[object]) -> None:
        self._native, self._kept = native, kept
        kept.add(native)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails the fetches that are under way, and answers no more."""
        self._kept.discard(self._native)
        self._native.close()


def cast(
    node: Node,
    source: StrPath,
    dest: StrPath,
    timeout: Timeout = None,
    *,
    include: Globs = (),
    exclude: Globs = (),
    delete: bool = False,
    dry_run: bool = False,
    sync: bool = False,
) -> Fetched:
    """Copies rank 0's `source` to `dest` on every rank. All ranks call it.

    A rank that fails holds up no other, and rank 0 then gets `IncompleteError`.
    """
    flags = _list(include), _list(exclude), delete, dry_run, sync
    casting = _native.cast_files(node._native, os.fspath(source), os.fspath(dest), flags)
    return Fetched(casting.wait(timeout))


def serve(node: Node, source: StrPath, *, include: Globs = (), exclude: Globs = ()) -> Server:
    """Offers `source` to every peer, present and future, as it is when they fetch."""
    flags = _list(include), _list(exclude), False, False, False
    server = _native.serve_files(node._native, os.fspath(source), flags).wait(None)
    return Server(server, node._kept)


def fetch(
    node: Node,
    server: int,
    dest: StrPath,
    timeout: Timeout = None,
    *,
    include: Globs = (),
    exclude: Globs = (),
    delete: bool = False,
    dry_run: bool = False,
    sync: bool = False,
) -> Fetched:
    """Copies what the peer `server` serves to `dest`. It waits until that serves.

    After a timeout or an interrupt, `dest` is as it was, and a repeat resumes.
    """
    flags = _list(include), _list(exclude), delete, dry_run, sync
    return Fetched(_native.fetch_files(node._native, server, os.fspath(dest), flags).wait(timeout))


def _list(globs: Globs) -> list[str]:
    return [globs] if isinstance(globs, str) else list(globs)
