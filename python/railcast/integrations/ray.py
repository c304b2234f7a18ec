"""A tensor transport for Ray Direct Transport.

    railcast.integrations.ray.register()

Methods with `@ray.method(tensor_transport="railcast")` then leave their tensors where they are,
and whoever gets the result reads them from there.
"""

from __future__ import annotations

import copy
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from ray.experimental import register_tensor_transport
from ray.experimental.rdt import util
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)

from .. import Error, InvalidError, Node, Operation, Region, start
from . import _tensors

NAME = "RAILCAST"


def register() -> None:
    """Adds the transport "railcast". Call it in the driver, before you define its actors."""
    if NAME not in util.transport_manager_info:
        register_tensor_transport(NAME, ["cpu", "cuda"], Transport, torch.Tensor)


def node() -> Node:
    """The node through which this process moves Ray's tensors, as for its `stats()`."""
    transport: Transport = util.get_tensor_transport_manager(NAME)
    return transport.node


@dataclass
class Metadata(TensorTransportMetadata):
    """All that a reader needs."""

    handle: bytes = b""
    devices: tuple[str, ...] = ()
    refusal: Error | None = None


@dataclass(eq=False)
class Fetch(FetchRequest):
    """A read into `tensors` that has started."""

    operation: Operation[object]
    is_aborted: bool = False
    __hash__ = object.__hash__


class Transport(TensorTransportManager):
    """Ray makes one in each process, and calls it from several threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._node: Node | None = None
        self._regions: dict[str, Region] = {}
        self._fetches: weakref.WeakSet[Fetch] = weakref.WeakSet()

    @property
    def node(self) -> Node:
        """Started at its first use, since a driver that only passes references on needs none."""
        with self._lock:
            self._node = self._node or start()
            return self._node

    def tensor_transport_backend(self) -> str:
        return NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(
        self, src_actor: Any, dst_actor: Any, backend: str | None = None
    ) -> CommunicatorMetadata:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(
        self, obj_id: str, rdt_object: list[torch.Tensor]
    ) -> Metadata:
        # A task that Ray retries describes the same tensors again.
        if obj_id not in self._regions:
            try:
                self._regions[obj_id] = _tensors.expose(self.node, rdt_object)
            except Error as error:
                # Ray would never free the tensors if this raised, so their readers do.
                return Metadata(tensor_meta=[], refusal=error.with_traceback(None))
        devices = tuple(tensor.device.type for tensor in rdt_object)
        return Metadata(
            tensor_meta=[(tensor.shape, tensor.dtype) for tensor in rdt_object],
            tensor_device=devices[0] if devices else None,
            handle=self._regions[obj_id].handle,
            devices=devices,
        )

    def fetch_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Metadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> Fetch:
        metadata = tensor_transport_metadata
        if metadata.refusal is not None:
            raise copy.copy(metadata.refusal)
        out = target_buffers or [
            _tensors.new(shape, dtype, device)
            for (shape, dtype), device in zip(metadata.tensor_meta, metadata.devices, strict=True)
        ]
        fetch = Fetch(obj_id, out, _tensors.read(self.node, metadata.handle, out))
        with self._lock:
            self._fetches.add(fetch)
        return fetch

    def wait_fetch_complete(self, fetch_request: Fetch, timeout: float = -1) -> list[torch.Tensor]:
        try:
            fetch_request.operation.wait(None if timeout < 0 else timeout)
        except InvalidError:
            if fetch_request.is_aborted:
                raise Error("Ray has aborted the transfer, as it does after its timeout") from None
            raise
        return list(fetch_request.tensors)

    def recv_multiple_tensors(
        self,
        obj_id: str,
        tensor_transport_metadata: Metadata,
        communicator_metadata: CommunicatorMetadata,
        target_buffers: list[torch.Tensor] | None = None,
    ) -> list[torch.Tensor]:
        fetch = self.fetch_multiple_tensors(
            obj_id, tensor_transport_metadata, communicator_metadata, target_buffers
        )
        return self.wait_fetch_complete(fetch)

    def send_multiple_tensors(self, *arguments: Any) -> None:
        raise NotImplementedError("Ray has nobody send over a one-sided transport")

    def garbage_collect(
        self, obj_id: str, tensor_transport_meta: Metadata, tensors: list[torch.Tensor]
    ) -> None:
        if region := self._regions.pop(obj_id, None):
            region.revoke()

    def abort_transport(self, obj_id: str, communicator_metadata: CommunicatorMetadata) -> None:
        with self._lock:
            fetches = [fetch for fetch in self._fetches if fetch.obj_id == obj_id]
        for fetch in fetches:
            fetch.is_aborted = True
            fetch.operation.cancel()
