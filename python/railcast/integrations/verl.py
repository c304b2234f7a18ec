"""A checkpoint engine for verl. Importing this module registers it as "railcast".

verl gives whole tensors one at a time, so the first actor broadcasts them in buckets. The rollout
workers pass each bucket on among themselves.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import AsyncIterator, Iterator
from typing import TYPE_CHECKING, Any

import torch
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry
from verl.workers.rollout.utils import ensure_async_iterator

from .. import Group, IncompleteError, Node, Operation, start

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .._join import Settings

Weight = tuple[str, torch.Tensor]
Arguments = dict[str, list[Any]]


@CheckpointEngineRegistry.register("railcast")
class Engine(CheckpointEngine):
    """`settings` come from verl's `engine_kwargs`, and are those of `railcast.start`.

    Each update has nodes of its own, so it may have other workers than the last. A worker leaves
    one that it has not begun after `begin_timeout` seconds.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool = False,
        begin_timeout: float = 600,
        **settings: Unpack[Settings],
    ) -> None:
        self._bucket_size, self._settings = bucket_size, settings
        self._begin_timeout = begin_timeout
        self._watchdog: threading.Timer | None = None
        self._node: Node | None = None
        self._group: Group | None = None
        self._root = 0

    def prepare(self) -> dict[str, Any]:
        self._abandon()
        self._node = start(**self._settings)
        return {"address": self._node.address()}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[Arguments, Arguments]:
        addresses = [worker["address"] for worker in metadata]
        idle = [None] * (actor_wg_world_size - 1)
        return (
            {"receivers": [addresses[actor_wg_world_size:], *idle]},
            {"root": [addresses[0]] * rollout_world_size},
        )

    def init_process_group(
        self, receivers: list[bytes] | None = None, root: bytes | None = None
    ) -> None:
        with self._abandoning_on_failure() as node:
            if receivers is not None:
                peers = [node.connect(address) for address in receivers]
                self._root, self._group = node.rank, node.group([node.rank, *peers])
                for peer in peers:
                    node.send(peer, "group", self._group.handle)
            elif root is not None:
                self._root = node.connect(root)
                self._group = node.group(node.recv(self._root, "group"))
        # If verl's worker raises before it calls us again, we never hear of it.
        self._watchdog = threading.Timer(self._begin_timeout, node.iclose)
        self._watchdog.daemon = True
        self._watchdog.start()

    async def send_weights(self, weights: Any, global_steps: int | None = None) -> None:
        # The next update may replace these while this one is still waiting.
        group, root = self._group, self._root
        if group is None:
            # Yielding a weight is a collective of all the actors.
            async for _ in ensure_async_iterator(weights):
                pass
            return
        with self._abandoning_on_failure():
            sending, failures = None, []
            async for bucket in self._buckets(weights):
                failures += await _failures_of(sending)
                sending = group.ibroadcast(bucket, root)
            failures += await _failures_of(sending)
        if failures:
            raise failures[0]

    async def receive_weights(self, global_steps: int | None = None) -> AsyncIterator[Weight]:
        with self._abandoning_on_failure():
            group, root = self._group, self._root
            assert group is not None, "init_process_group comes first"
            receiving = group.ibroadcast(None, root)
            while bucket := await receiving:
                receiving = group.ibroadcast(None, root)
                for weight in bucket:
                    yield weight

    def finalize(self) -> None:
        self._stop_watchdog()
        node, self._node, self._group = self._node, None, None
        if node is not None:
            node.close()

    async def _buckets(self, weights: Any) -> AsyncIterator[list[Weight]]:
        """The last is empty."""
        bucket: list[Weight] = []
        size = 0
        async for name, tensor in ensure_async_iterator(weights):
            if bucket and size + tensor.nbytes > self._bucket_size:
                yield bucket
                bucket, size = [], 0
            # The generator may use its memory again for the next weight.
            bucket.append((name, tensor.detach().clone()))
            size += tensor.nbytes
        if bucket:
            yield bucket
        yield []

    @contextlib.contextmanager
    def _abandoning_on_failure(self) -> Iterator[Node]:
        """The other workers would wait for this one for as long as its node is open."""
        node = self._node
        assert node is not None, "prepare comes first"
        self._stop_watchdog()
        try:
            yield node
        except BaseException:
            if self._node is node:
                self._abandon()
            raise

    def _stop_watchdog(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
        self._watchdog = None

    def _abandon(self) -> None:
        self._stop_watchdog()
        if self._node is not None:
            self._node.iclose()
        self._node = self._group = None


async def _failures_of(broadcast: Operation[Any] | None) -> list[IncompleteError]:
    """A worker that is lost must not cost the others the rest of their weights."""
    try:
        if broadcast is not None:
            await broadcast
    except IncompleteError as error:
        return [error]
    return []
