"""A checkpoint transport for torchft, which restores a replica from a live one.

    torchft.Manager(..., checkpoint_transport=railcast.integrations.torchft.Transport())

The live replica exposes its tensors where they lie. It publishes all else about its state as a
version, for which the recovering replica can wait.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree
from torchft.checkpointing.transport import CheckpointTransport

from .. import Error, Region, Version, start
from . import _tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .._join import Settings


class Transport(CheckpointTransport[Any]):
    """With `state_dict`, which is the function that the `Manager` has, it fills those tensors in
    place. `settings` are those of `railcast.start`."""

    def __init__(
        self, state_dict: Callable[[], Any] | None = None, **settings: Unpack[Settings]
    ) -> None:
        self.node = start(**settings)
        self._state_dict = state_dict
        self._name = f"torchft/{secrets.token_hex(8)}"
        # A step is sent again if it fails to commit, so steps cannot number the versions.
        self._sent = 0
        self._offer: tuple[Version, Region, timedelta] | None = None

    def metadata(self) -> str:
        return f"{self._name} {self.node.address().hex()}"

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta
    ) -> None:
        self.disallow_checkpoint()
        pickler = _Pickler(state_dict)
        region = _tensors.expose(self.node, pickler.tensors)
        self._sent += 1
        offer = {
            "step": step,
            "handle": region.handle,
            "tensors": pickle.dumps(_describe(pickler.tensors, state_dict)),
            "state": pickler.file.getvalue(),
        }
        self._offer = self.node.publish(self._name, self._sent, offer), region, timeout

    def disallow_checkpoint(self) -> None:
        if self._offer is not None:
            (version, region, timeout), self._offer = self._offer, None
            try:
                version.withdraw(timeout)
            finally:
                region.revoke(timeout)

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        deadline = time.monotonic() + timeout.total_seconds()
        name, address = metadata.split()
        self.node.connect(bytes.fromhex(address), timeout)
        number = None
        while True:
            with self.node.fetch(name, timeout=deadline - time.monotonic(), after=number) as found:
                number, offer = found.number, found.arrays
            if offer["step"] == step:
                break
        out = self._destinations(pickle.loads(offer["tensors"]))
        with contextlib.ExitStack() as registration:
            # This saves a copy. A NIC may refuse, as under a low limit of locked memory.
            with contextlib.suppress(Error):
                registration.enter_context(self.node.register([it for it in out if it.is_cpu]))
            _tensors.read(self.node, offer["handle"], out).wait(deadline - time.monotonic())
        return _Unpickler(offer["state"], out).load()

    def shutdown(self, wait: bool = True) -> None:
        self.disallow_checkpoint()
        closing = self.node.iclose()
        if wait:
            closing.wait()

    def _destinations(self, described: list[_Description]) -> list[torch.Tensor]:
        state = self._state_dict() if self._state_dict else None
        ours = _by_path(state) | _by_path({"user": {"default": state}})
        out, taken = [], set()
        for path, shape, dtype, device in described:
            own = ours.get(path)
            if own is None or (own.shape, own.dtype) != (shape, dtype) or own.data_ptr() in taken:
                out.append(_tensors.new(shape, dtype, device))
            else:
                taken.add(own.data_ptr())
                # torchft recovers during a step, whose backward pass must not hear of this.
                out.append(own.data)
        return out


class _Description(NamedTuple):
    path: str
    shape: torch.Size
    dtype: torch.dtype
    device: str


def _describe(tensors: list[torch.Tensor], state: Any) -> list[_Description]:
    """A tensor within an object of the user's has no path."""
    paths = {_view(tensor): path for path, tensor in _by_path(state).items()}
    return [
        _Description(paths.get(_view(it), ""), it.shape, it.dtype, it.device.type) for it in tensors
    ]


def _by_path(state: Any) -> dict[str, torch.Tensor]:
    tensors = {}
    for path, leaf in _pytree.tree_leaves_with_path(state):
        local = leaf._local_tensor if isinstance(leaf, DTensor) else leaf
        if _is_plain(local) or type(local) is torch.nn.Parameter:
            tensors[_pytree.keystr(path)] = local
    return tensors


def _is_plain(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout == torch.strided


def _view(tensor: torch.Tensor) -> object:
    """The same for weights that are tied."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _Pickler(pickle.Pickler):
    """Pickles a state without its tensors, and lists each of those once."""

    def __init__(self, state: Any) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.tensors: list[torch.Tensor] = []
        self._numbers: dict[object, int] = {}
        self.dump(state)

    def persistent_id(self, value: Any) -> int | None:
        # A parameter or a DTensor leads here again, with the plain tensor that it wraps.
        if not _is_plain(value):
            return None
        number = self._numbers.setdefault(_view(value), len(self.tensors))
        if number == len(self.tensors):
            self.tensors.append(value)
        return number


class _Unpickler(pickle.Unpickler):
    def __init__(self, state: bytes, tensors: list[torch.Tensor]) -> None:
        super().__init__(io.BytesIO(state))
        self._tensors = tensors

    def persistent_load(self, number: int) -> torch.Tensor:
        return self._tensors[number]
