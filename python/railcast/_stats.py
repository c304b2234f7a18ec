"""What `Node.stats` returns. Rust's `Stats` describes each field."""

from __future__ import annotations

from typing import Literal, TypedDict

Health = Literal["up", "doubted", "failed", "unheard", "dead"]


class PathStats(TypedDict):
    """One of our rails and one of a peer's."""

    rail: int
    far_end: str
    health: Health
    bytes_sent: int
    bytes_received: int
    bytes_read: int
    duplicate_messages: int
    resent_messages: int
    retried_reads: int
    failures: int


class PeerStats(TypedDict):
    """The link to one peer."""

    rank: int
    health: Health
    loss: str | None
    bytes_sent: int
    bytes_received: int
    device_path: Literal["staged", "ipc", "gpudirect"]
    direct_bytes: int
    resent_messages: int
    duplicate_messages: int
    duplicate_requests: int
    unreceived_tensors: int
    paths: list[PathStats]


class Waiting(TypedDict):
    """An unfinished operation. Its `age` is in seconds."""

    operation: str
    peers: list[int]
    key: str | None
    step: int | None
    age: int
    bytes_received: int
    bytes: int | None


class Unread(TypedDict):
    """Tensors that have come under one key, and that no receive has asked for."""

    peer: int
    key: str
    step: int | None
    tensors: int


class HeldVersion(TypedDict):
    """What a node has of a version."""

    name: str
    number: int
    is_published: bool
    bytes: int


class HeldRegion(TypedDict):
    """A region that a node exposes."""

    bytes: int
    is_writable: bool
    batches: int


class Stats(TypedDict):
    """A snapshot of a node."""

    peers: list[PeerStats]
    waiting: list[Waiting]
    unread: list[Unread]
    versions: list[HeldVersion]
    regions: list[HeldRegion]
    pool_bytes: int
    pinned_bytes: int
    quarantined_bytes: int
    registrations: int
    registered_bytes: int
    bounced_bytes: int
