"""A weight-transfer engine for vLLM, which `{"backend": "railcast"}` chooses.

The trainer's ranks publish their shards as a version. Each of vLLM's workers fetches the boxes of
its own load plan, straight into its parameters.
"""

import functools

from vllm.distributed.weight_transfer.factory import (
    WeightTransferEngineFactory,
    WeightTransferTrainerFactory,
)

from ._trainer import TrainerEngine, TrainerInitInfo
from ._worker import WorkerEngine

__all__ = ["TrainerEngine", "TrainerInitInfo", "WorkerEngine", "register"]


@functools.cache
def register() -> None:
    """Adds both engines. vLLM calls this, through an entry point, in each of its processes."""
    WeightTransferEngineFactory.register_engine("railcast", WorkerEngine)
    WeightTransferTrainerFactory.register_engine("railcast", TrainerEngine)


# A trainer loads no plug-ins, but it does import `TrainerInitInfo`.
register()
