"""The trainer's side: publishing a version, and telling each replica to fetch it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from vllm.distributed.weight_transfer import base

from ... import Error, InvalidError, Shard, join_torch, start
from ..._shards import chunk
from ._worker import CASTABLE, NAME

_log = logging.getLogger("railcast")


@dataclass
class TrainerInitInfo(base.TrainerInitInfo):
    """`rank` is this process's in `group`, which is by default the world of torch.distributed."""

    backend: ClassVar[str] = "railcast"

    dtype: torch.dtype | None = None
    """Publishes float weights in this type."""
    delta: bool = False
    """Sends a replica only what has changed since the last update."""
    group: Any = None


class TrainerEngine(base.TrainerWeightTransferEngine[TrainerInitInfo]):
    """Every rank of the trainer has one, and only rank 0's talks to the replicas."""

    init_info_cls = TrainerInitInfo

    replicas: list[base.VLLMWeightSyncClient]
    """The clients of the replicas that are alive."""

    def __init__(self, info: TrainerInitInfo, client: Any, source: base.WeightSource) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self.node = join_torch(info.group) if dist.is_initialized() else start()
        if self.node.rank != info.rank:
            raise InvalidError(f"`rank` is {info.rank}, but this process is rank {self.node.rank}")
        self.replicas, self._info = [], info
        self._ranks = self.node.group(range(self.node.world_size))
        # A version counts as published only once every rank has its part in it.
        self._attempts = self._published = 0

    @classmethod
    def trainer_init(
        cls, init_info: TrainerInitInfo, *, client: Any, source: base.WeightSource | None = None
    ) -> TrainerEngine:
        if source is None:
            raise InvalidError("the railcast engine needs a `source`, such as ModuleSource(model)")
        engine = cls(init_info, client, source)
        if client is not None:
            engine.add_replica(client)
        return engine

    def add_replica(self, client: base.VLLMWeightSyncClient) -> None:
        """Gives a replica the latest weights, and all that follow. Only rank 0 need call it."""
        if self.is_sender:
            self._introduce(client)
            if self._published:
                self._update(client)
            self.replicas.append(client)

    def send_weights(self) -> None:
        """Returns when every replica has the weights or has died. Raises if a live one fails."""
        with self._on_every_rank_or_none():
            self._attempts += 1
            self.node.publish(
                NAME,
                self._attempts,
                self._our_parts(),
                ranks=self._ranks.ranks,
                dtype=self._info.dtype,
                delta=self._info.delta,
                copy=True,
            )
        self._published = self._attempts
        with self._on_every_rank_or_none():
            with ThreadPoolExecutor(len(self.replicas) or 1) as threads:
                updates = [threads.submit(self._update_or_drop, it) for it in list(self.replicas)]
            for update in updates:
                update.result()

    def shutdown(self) -> None:
        self.node.close()

    @contextlib.contextmanager
    def _on_every_rank_or_none(self) -> Iterator[None]:
        """Waits for the other ranks, and raises if any of them has."""
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            failures = self._ranks.all_gather(np.array(has_failed))
        if failures.any():
            raise Error(f"the update of the weights has failed; rank {failures.argmax()} says why")

    def _our_parts(self) -> dict[str, Any]:
        metas = {meta.name: meta for meta in self.source.metadata}
        if self.source.implements_iter_local():
            parts = self.source.iter_local()
            return {name: _placed(local, metas[name], self.rank) for name, local in parts}
        # The owners take turns, so that none holds the whole model.
        turns = {name: turn for turn, name in enumerate(metas)}
        ours = {}
        for name, whole in self.source.iter_full():
            owners = metas[name].owners or range(self.node.world_size)
            if owners[turns[name] % len(owners)] == self.rank:
                ours[name] = whole.detach().clone()
        return ours

    def _introduce(self, client: base.VLLMWeightSyncClient) -> None:
        weights = []
        for meta in self.source.metadata:
            dtype = (meta.dtype in CASTABLE and self._info.dtype) or meta.dtype
            weights.append([meta.name, str(dtype).removeprefix("torch."), list(meta.shape)])
        client.init_weight_transfer_engine(
            {"address": self.node.address().hex(), "weights": weights}
        )

    def _update(self, client: base.VLLMWeightSyncClient) -> None:
        try:
            client.start_weight_update()
        except Exception:
            # An interrupted update stays open, and vLLM starts no other until it has ended.
            with contextlib.suppress(Exception):
                client.finish_weight_update()
            client.start_weight_update()
        client.update_weights({"address": self.node.address().hex(), "version": self._published})
        client.finish_weight_update()

    def _update_or_drop(self, client: base.VLLMWeightSyncClient) -> None:
        # Each kind of client has its own errors, so a replica counts as alive if it answers.
        if self._answers(client):
            try:
                self._update(client)
            except Exception:
                if self._answers(client):
                    raise

    def _answers(self, client: base.VLLMWeightSyncClient) -> bool:
        """Drops a replica that does not. One that was restarted gets to know us again."""
        try:
            self._introduce(client)
        except Exception as error:
            _log.warning("a vLLM replica does not answer, and gets no more weights: %r", error)
            self.replicas.remove(client)
            return False
        return True


def _placed(local: torch.Tensor, meta: base.ParamMeta, rank: int) -> Shard:
    box = [range(size) for size in meta.shape]
    if meta.placements is not None:
        coordinate = np.unravel_index(meta.owners.index(rank), meta.mesh_shape)
        for placement, count, at in zip(meta.placements, meta.mesh_shape, coordinate, strict=True):
            if isinstance(placement, base.Shard):
                box[placement.dim] = chunk(box[placement.dim], count, int(at))
    return Shard(local.detach(), [indices.start for indices in box], meta.shape)
