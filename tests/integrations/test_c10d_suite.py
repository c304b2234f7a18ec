"""PyTorch's own `distributed_test`, with three ranks or WORLD_SIZE. Many are only for GPUs."""

import os
import tempfile

import pytest
from torch.testing._internal.common_distributed import DistTestCases

if "TEMP_DIR" not in os.environ:
    os.environ.update(BACKEND="railcast", TEMP_DIR=tempfile.mkdtemp())
os.environ.setdefault("WORLD_SIZE", "3")
for feature in "ddp", "plugin", "subgroup":
    DistTestCases.backend_feature[feature].add("railcast")

from torch.testing._internal.distributed import distributed_test  # noqa: E402


def needs_gpus(test):
    """Such a test would start its ranks before it skips."""
    name = test.__code__.co_qualname
    is_guarded = name.startswith(("skip_if_lt_x_gpu", "skip_if_no_gpu"))
    return is_guarded or (hasattr(test, "__wrapped__") and needs_gpus(test.__wrapped__))


class TestSuite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        if needs_gpus(getattr(type(self), self._testMethodName)):
            self.skipTest("it needs GPUs")
        super().setUp()
        self._spawn_processes()


pytest.mark.xfail(reason='torch logs every back end of a third party as "custom"', strict=True)(
    distributed_test.DistributedTest._DistTestBase.test_ddp_logging_data_cpu
)
