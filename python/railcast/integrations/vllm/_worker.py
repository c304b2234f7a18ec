"""A vLLM worker's side: fetching what its load plan asks for."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer import base

from ... import InvalidError, Node, Shard, Version, start

_log = logging.getLogger("railcast")

NAME = "vllm"
CASTABLE = (torch.float32, torch.float16, torch.bfloat16)
# How much host memory the weights that go through the model's loader take at a time.
_BATCH_BYTES = 1 << 30


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    address: str
    """That of the trainer's rank 0, in hex."""
    weights: list[tuple[str, str, list[int]]]
    """The name, type and shape of each."""


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    address: str
    version: int


class WorkerEngine(base.WeightTransferEngine[InitInfo, UpdateInfo]):
    """vLLM makes one in each worker."""

    init_info_cls = InitInfo
    update_info_cls = UpdateInfo
    supports_draft_weight_update = False

    node: Node | None = None
    _trainer = ""
    _plan: Any = None
    _relayed: Version | None = None
    _held: int | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        if self.node is None or init_info.address != self._trainer:
            self.shutdown()
            self.node, self._trainer = start(), init_info.address
        self.node.connect(bytes.fromhex(self._trainer))
        self._metas = [
            base.ParamMeta(name, getattr(torch, dtype), tuple(shape))
            for name, dtype, shape in init_info.weights
        ]

    def start_weight_update(self) -> None:
        # It imports vLLM's layers, which cannot be done while plug-ins load.
        from vllm.model_executor.model_loader import reload

        if self.node is None:
            raise InvalidError("init_weight_transfer_engine comes before an update")
        reload.start_reload(self.model)
        if self._plan is None:
            try:
                self._plan = reload.plan_loads(self.model, self._metas)
            except RuntimeError as why:
                _log.warning("every weight goes whole through vLLM's loader: %s", why)

    @torch.no_grad()
    def receive_weights(self, update_info: UpdateInfo) -> None:
        if self.node is None or update_info.address != self._trainer:
            raise InvalidError("another trainer has taken this replica over during the update")
        if self._plan is not None:
            self._fetch_in_place(self.node, update_info.version)
        for batch in self._batches_for_the_loader():
            self.node.fetch(NAME, update_info.version, out=batch).withdraw()
            self.model.load_weights((name, it.to(self.device)) for name, it in batch.items())

    def finish_weight_update(self) -> None:
        from vllm.model_executor.model_loader import reload

        # From now on vLLM may repack the parameters, or put them to sleep.
        if self._relayed is not None:
            self._relayed.withdraw()
        reload.finish_reload(self.model, self.model_config, self.device)

    def shutdown(self) -> None:
        node, self.node = self.node, None
        self._plan = self._relayed = self._held = None
        if node is not None:
            node.close()

    def _fetch_in_place(self, node: Node, version: int) -> None:
        from vllm.model_executor.model_loader.reload.direct import mark_loaded

        out: dict[str, list[Shard]] = {}
        staged = []
        for meta in self._metas:
            for box, parameter in self._plan.get_dest(meta.name) or ():
                shape = [stop - first for first, stop in box]
                if (view := _as_box(parameter, shape, meta.dtype)) is None:
                    view = torch.empty(shape, dtype=meta.dtype)
                    staged.append((parameter, view))
                offset = [first for first, _ in box]
                out.setdefault(meta.name, []).append(Shard(view, offset, meta.shape))
        self._relayed = node.fetch(NAME, version, out=out, base=self._held)
        self._held = version
        for parameter, box in staged:
            parameter.copy_(box.reshape(parameter.shape))
        for entry in self._plan.entries.values():
            for write in entry.writes or ():
                mark_loaded(self.model, ".".join(filter(None, [write.module, write.tensor])))

    def _batches_for_the_loader(self) -> Iterator[dict[str, torch.Tensor]]:
        batch: dict[str, torch.Tensor] = {}
        size = 0
        for meta in self._metas:
            if self._plan is None or self._plan.get_dest(meta.name) is None:
                batch[meta.name] = torch.empty(meta.shape, dtype=meta.dtype, device="cpu")
                size += batch[meta.name].nbytes
                if size >= _BATCH_BYTES:
                    yield batch
                    batch, size = {}, 0
        if batch:
            yield batch


def _as_box(parameter: torch.Tensor, shape: list[int], dtype: torch.dtype) -> torch.Tensor | None:
    """A view that railcast can fill with a box of that shape and type, if there is one."""
    if parameter.dtype != dtype and not {parameter.dtype, dtype} <= set(CASTABLE):
        return None
    try:
        return parameter.view(shape)
    except RuntimeError:
        return None
