"""The trainer's side: publishing a version, and telling each replica to fetch it."""

from __future__ import annotations

import logging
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
        self.replicas, self._info, self._version = [], info, 0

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
            if self._version:
                self._update(client)
            self.replicas.append(client)

    def send_weights(self) -> None:
        """Returns when every replica has the weights or has died. Raises if a live one fails."""
        self._version += 1
        ranks, dtype, delta = range(self.node.world_size), self._info.dtype, self._info.delta
        parts = self._our_parts()
        self.node.publish(
            NAME, self._version, parts, ranks=ranks, dtype=dtype, delta=delta, copy=True
        )
        del parts
        if not self.is_sender:
            if not self.node.broadcast():
                raise Error("the update of the weights has failed; rank 0 says why")
            return
        has_succeeded = False
        try:
            with ThreadPoolExecutor(len(self.replicas) or 1) as threads:
                updates = [threads.submit(self._update_or_drop, it) for it in list(self.replicas)]
            for update in updates:
                update.result()
            has_succeeded = True
        finally:
            self.node.broadcast(has_succeeded)

    def shutdown(self) -> None:
        self.node.close()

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
        client.start_weight_update()
        client.update_weights({"version": self._version})
        client.finish_weight_update()

    def _update_or_drop(self, client: base.VLLMWeightSyncClient) -> None:
        try:
            self._update(client)
        except Exception as error:
            # Each kind of client has its own errors, so we ask whether the replica still answers.
            try:
                self._introduce(client)
            except Exception:
                _log.warning("a vLLM replica has died, and gets no more weights: %r", error)
                self.replicas.remove(client)
            else:
                raise


def _placed(local: torch.Tensor, meta: base.ParamMeta, rank: int) -> Shard:
    box = [range(size) for size in meta.shape]
    if meta.placements is not None:
        coordinate = np.unravel_index(meta.owners.index(rank), meta.mesh_shape)
        for placement, count, at in zip(meta.placements, meta.mesh_shape, coordinate, strict=True):
            if isinstance(placement, base.Shard):
                box[placement.dim] = chunk(box[placement.dim], count, int(at))
    return Shard(local.detach(), [indices.start for indices in box], meta.shape)
