"""The ways to become a node."""

from __future__ import annotations

import functools
import hashlib
import os
import secrets
import socket
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from . import _log, _native
from ._errors import InvalidError, JoinError
from ._node import Node

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Settings(TypedDict, total=False):
    """One that is left out or `None` comes from its `RAILCAST_` variable, or the launcher."""

    rank: int | None
    world_size: int | None
    addr: str | None
    token: str | None
    no_auth: bool | None
    elastic: bool | None
    provider: str | None
    nics: str | Iterable[str] | None
    ports: str | int | range | tuple[int, int] | None
    gpu: int | str | None
    cuda_ipc: bool | None
    gpudirect: bool | str | None
    rail_threads: bool | None
    peer_timeout: float | timedelta | str | None
    join_timeout: float | timedelta | str | None
    libfabric: str | os.PathLike[str] | None
    metrics: str | None
    trace: str | os.PathLike[str] | None


def join(**settings: Unpack[Settings]) -> Node:
    """Waits for all ranks to start, and joins them.

    Under a launcher no keyword is needed. Each overrides the `RAILCAST_` variable of its name:
    `rank`, `world_size`, `addr`, `token`, `no_auth`, `elastic`, `provider`, `nics`, `ports`, `gpu`,
    `cuda_ipc`, `gpudirect`, `rail_threads`, `peer_timeout`, `join_timeout`, `libfabric`, `metrics`
    and `trace`.

    `ports` is one port, a `range`, or the first and last as `(7000, 7100)` or `"7000-7100"`.
    """
    return _open(settings, "join")


def join_late(**settings: Unpack[Settings]) -> Node:
    """Joins an elastic job that is running, under a rank that it assigns."""
    return _open(settings, "join_late")


def start(**settings: Unpack[Settings]) -> Node:
    """Starts a node that has no job, to `connect` to others.

    It takes the keywords of `join`, and needs none within a host, and only the token across hosts.
    It ignores launchers' variables, and `RAILCAST_RANK` and `RAILCAST_ADDR` too. With `addr=`, it
    listens there.
    """
    return _open(settings, "start")


def join_torch(group: Any = None, *, host: str | None = None, **settings: Unpack[Settings]) -> Node:
    """Joins the ranks of a torch.distributed group, by default the world, under their ranks in it.

    All of them must call this, as they would a collective. The group's first rank picks a port, and
    a token if they need one and lack `RAILCAST_TOKEN`. Other hosts reach it at `host`: by default
    `MASTER_ADDR` if it is the world's first rank too, and otherwise its host name.
    """
    import torch.distributed as dist

    if taken := sorted(settings.keys() & {"rank", "world_size", "addr", "token"}):
        raise InvalidError(f"the process group decides {', '.join(taken)}")
    if not dist.is_initialized() or (rank := dist.get_rank(group)) < 0:
        raise JoinError("this process is not in the group; call init_process_group first")

    size, is_first = dist.get_world_size(group), dist.get_rank() == 0
    gather = functools.partial(_all_gather, group=group)
    return join_through(gather, rank, size, host or first_ranks_host(is_first), settings)


def first_ranks_host(is_first_in_the_world: bool) -> str:
    """How others reach this process, which a launcher of PyTorch's has started."""
    return (is_first_in_the_world and os.environ.get("MASTER_ADDR")) or socket.gethostname()


def join_through(
    all_gather: Callable[[str], list[str]], rank: int, size: int, host: str, settings: Settings
) -> Node:
    """Joins processes that can already talk. Other hosts reach rank 0 at its `host`."""
    has_token = bool(os.environ.get("RAILCAST_TOKEN", "").strip())
    ours = f"{_network_identity()} {os.geteuid()} {has_token}"
    networks, users, have_tokens = zip(*map(str.split, all_gather(ours)), strict=True)
    is_one_host = len(set(networks)) == 1
    # With a token of its own, the job could connect to no other. Only Linux tells users apart.
    is_one_user = is_one_host and len(set(users)) == 1 and sys.platform == "linux"
    is_token_needed = "False" in have_tokens and not (is_one_user and "True" not in have_tokens)
    if is_one_host:
        host = "127.0.0.1"
    listener, invitation = None, ""
    if rank == 0:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host if host == "127.0.0.1" else "", 0), family=family)
        name = f"[{host}]" if ":" in host else host
        token = secrets.token_hex() if is_token_needed else ""
        invitation = f"{name}:{listener.getsockname()[1]} {token}"
    addr, _, token = all_gather(invitation)[0].partition(" ")

    settings.update({"rank": rank, "world_size": size, "addr": addr, "token": token or None})
    return _open(settings, "join", listener.detach() if listener else None)


def _open(settings: Settings, how: str, listener: int | None = None) -> Node:
    _log.attach()
    return Node(_native.join(_as_text(settings), how, listener))


def _network_identity() -> str:
    """The same for processes that share a loopback interface."""
    if sys.platform != "linux":
        return hashlib.sha256(socket.gethostname().encode()).hexdigest()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256((boot + os.readlink("/proc/self/ns/net")).encode()).hexdigest()


def _all_gather(text: str, group: Any) -> list[str]:
    """Every rank's short text. The `_object` collectives would pickle it."""
    import torch
    import torch.distributed as dist

    devices = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    device = "cpu" if "cpu" in devices else devices[0]
    ours = torch.tensor(list(text.encode().ljust(512)), dtype=torch.uint8, device=device)
    everyone = [torch.empty_like(ours) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, ours, group)
    return [bytes(theirs.tolist()).decode().strip() for theirs in everyone]


def _as_text(settings: Settings) -> dict[str, str]:
    def text(value: object) -> str:
        if isinstance(value, timedelta):
            return str(value.total_seconds())
        if isinstance(value, bytes | os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, Iterable) and not isinstance(value, str):
            return ",".join(map(text, value))
        return str(value)

    given = {**settings, "ports": _ports_as_text(settings.get("ports"))}
    return {name: text(value) for name, value in given.items() if value is not None}


def _ports_as_text(ports: object) -> object:
    """A range or a pair as `FIRST-LAST`. Anything else is left for the library to judge."""
    if isinstance(ports, range):
        return f"{ports.start}-{ports.stop - 1}" if ports.step == 1 else repr(ports)
    if isinstance(ports, tuple | list) and len(ports) == 2:
        return f"{ports[0]}-{ports[1]}"
    return ports
