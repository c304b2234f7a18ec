"""A back end for torch.distributed, which finds it by an entry point.

torch.distributed.init_process_group("railcast")
"""

import torch.distributed as dist

from . import _unwrap
from ._backend import Backend
from ._groups import create

__all__ = ["Backend", "register"]


def register() -> None:
    """Adds the back end "railcast" for CPU tensors."""
    _unwrap.install()
    dist.Backend.register_backend("railcast", create, extended_api=True, devices=["cpu"])
