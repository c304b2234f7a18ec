"""A checkpoint transport for torchft, which restores a replica from a live one.

    torchft.Manager(..., checkpoint_transport=railcast.integrations.torchft.Transport())

The live replica exposes its tensors where they lie. It publishes all else about its state as a
version, for which the recovering replica can wait.
"""

from __future__ import annotations

import contextlib
import pickle
import secrets
import time
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
from torchft.checkpointing.transport import CheckpointTransport

from .. import Error, InvalidError, Region, Version, start
from . import _state, _tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from .._join import Settings

# Where torchft puts the result of the `Manager`'s function.
_USERS_STATE = "['user']['default']"
# Over tcp, shorter tensors are copied all the same.
_MIN_REGISTERED = 128 << 10


class Transport(CheckpointTransport[Any]):
    """With `state_dict`, which is the function that the `Manager` has, it fills those tensors in
    place. `settings` are those of `railcast.start`."""

    def __init__(
        self, state_dict: Callable[[], Any] | None = None, **settings: Unpack[Settings]
    ) -> None:
        if not (state_dict is None or callable(state_dict)):
            raise InvalidError("`state_dict` must be the function, and not its result")
        self.node = start(**settings)
        self._state_dict = state_dict
        self._name = f"torchft/{secrets.token_hex(8)}"
        # A step is sent again if it fails to commit, so steps cannot number the versions.
        self._sent = 0
        self._offer: tuple[Version, Region, timedelta] | None = None
        # Whether a recovery in place has failed halfway, and whether one was tried in this step.
        self._is_mixed = self._has_tried = False

    def metadata(self) -> str:
        return f"{self._name} {self.node.address().hex()}"

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta
    ) -> None:
        self._check_not_mixed()
        self._withdraw()
        pickler = _state.Pickler(state_dict)
        region = _tensors.expose(self.node, pickler.tensors)
        self._sent += 1
        offer = {
            "step": step,
            "handle": region.handle,
            "tensors": pickle.dumps(_state.describe(pickler.tensors, state_dict)),
            "state": pickler.file.getvalue(),
        }
        self._offer = self.node.publish(self._name, self._sent, offer), region, timeout

    def disallow_checkpoint(self) -> None:
        """torchft calls this at the end of each step, before it commits."""
        self._withdraw()
        has_tried, self._has_tried = self._has_tried, False
        if not has_tried:
            self._check_not_mixed()

    def _check_not_mixed(self) -> None:
        if self._is_mixed:
            raise Error(
                "a recovery in place has left this replica with parts of two states, and no replica"
                " is left to finish it; restart from a checkpoint"
            )

    def _withdraw(self) -> None:
        if self._offer is not None:
            (version, region, timeout), self._offer = self._offer, None
            try:
                version.withdraw(timeout)
            finally:
                region.revoke(timeout)

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        deadline = time.monotonic() + timeout.total_seconds()
        self._has_tried = True
        if not metadata.startswith("torchft/"):
            raise InvalidError("the replica to recover from has another checkpoint transport")
        name, address = metadata.split()
        self.node.connect(bytes.fromhex(address), timeout)
        number = None
        while True:
            with self.node.fetch(name, timeout=deadline - time.monotonic(), after=number) as found:
                number, offer = found.number, found.arrays
            if offer["step"] == step:
                break
        out = self._destinations(pickle.loads(offer["tensors"]))
        large = [it for it in out if it.is_cpu and it.nbytes >= _MIN_REGISTERED]
        with contextlib.ExitStack() as registration:
            # This saves a copy. A NIC may refuse, as under a low limit of locked memory.
            with contextlib.suppress(Error):
                registration.enter_context(self.node.register(large))
            self._is_mixed = self._state_dict is not None
            _tensors.read(self.node, offer["handle"], out).wait(deadline - time.monotonic())
        self._is_mixed = False
        return _state.Unpickler(offer["state"], out).load()

    def shutdown(self, wait: bool = True) -> None:
        self._withdraw()
        closing = self.node.iclose()
        if wait:
            closing.wait()

    def _destinations(self, described: list[_state.Description]) -> list[torch.Tensor]:
        ours = _state.by_path(self._state_dict()) if self._state_dict else {}
        out = []
        taken: list[tuple[int, int]] = []
        for path, shape, dtype, device in described:
            own = ours.get(path, ours.get(path.removeprefix(_USERS_STATE)))
            if (
                own is None
                or (own.shape, own.dtype) != (shape, dtype)
                or not _state.claim(own, taken)
            ):
                out.append(_tensors.new(shape, dtype, device))
            else:
                # torchft recovers during a step, whose backward pass must not hear of this.
                out.append(own.data)
        return out
