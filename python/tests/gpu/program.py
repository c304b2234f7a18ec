"""What a program does on its GPU around railcast, with only the driver and DLPack."""

import contextlib
import ctypes
import threading
import weakref
from ctypes import byref, c_int64, c_size_t, c_void_p

import numpy as np
import pytest

from railcast._gpu import _DLManagedTensorVersioned, _DLTensor

try:
    driver = ctypes.CDLL("libcuda.so.1")
except OSError:
    pytest.skip("./dev test-gpu runs these", allow_module_level=True)

IS_TEST_DRIVER = hasattr(driver, "test_set_delay")
HOST_FUNCTION = ctypes.CFUNCTYPE(None, c_void_p)
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
context = c_void_p()
assert driver.cuInit(0) == 0 and driver.cuDevicePrimaryCtxRetain(byref(context), 0) == 0


@pytest.fixture(params=["shm", "tcp", "ipc"])
def provider(request, monkeypatch):
    """In the place of the usual fixture, for the tests that import it."""
    monkeypatch.setenv("RAILCAST_CUDA_IPC", str(request.param == "ipc"))
    return "shm" if request.param == "ipc" else request.param


def call(name, *arguments):
    assert driver.cuCtxPushCurrent_v2(context) == 0
    status = getattr(driver, name)(*arguments)
    driver.cuCtxPopCurrent_v2(byref(c_void_p()))
    assert status == 0, f"{name} failed with {status}"


def set_delay(microseconds):
    """Makes the test driver's streams begin their work up to so late."""
    if IS_TEST_DRIVER:
        driver.test_set_delay(microseconds)


class Stream:
    def __init__(self):
        self.raw = c_void_p()
        call("cuStreamCreate", byref(self.raw), 1)

    def synchronize(self):
        call("cuStreamSynchronize", self.raw)

    @contextlib.contextmanager
    def held(self):
        """Stands for a long kernel, which ends with the block."""
        is_over = threading.Event()
        kernel = HOST_FUNCTION(lambda _: is_over.wait())
        call("cuLaunchHostFunc", self.raw, kernel, None)
        try:
            yield
        finally:
            is_over.set()
            self.synchronize()

    def precede(self, other):
        event = c_void_p()
        call("cuEventCreate", byref(event), 2)
        call("cuEventRecord", event, self.raw)
        call("cuStreamWaitEvent", c_void_p(other), event, 0)
        call("cuEventDestroy_v2", event)


class Array:
    """A copy of `values` on GPU 0, or the part of it that `view` selects.

    Its capsules have no deleter, so it must outlive its operations.
    """

    def __init__(self, stream, values, view=lambda whole: whole, flags=0):
        self.stream, self.flags, self._exports = stream, flags, []
        self._whole = np.array(values, order="C")
        self._view = view(self._whole)
        self.base, self._size = c_void_p(), c_size_t(max(self._whole.nbytes, 1))
        call("cuMemAlloc_v2", byref(self.base), self._size)
        weakref.finalize(self, _unused.append, self.base)
        self._copy("cuMemcpyHtoDAsync_v2", self.base, c_void_p(self._whole.ctypes.data))

    def _copy(self, name, to, source):
        call(name, to, source, c_size_t(self._whole.nbytes), self.stream.raw)
        self.stream.synchronize()

    def fill(self, byte):
        """Queues a kernel that sets every byte."""
        call("cuMemsetD8Async", self.base, byte, self._size, self.stream.raw)

    def whole(self):
        self._copy("cuMemcpyDtoHAsync_v2", c_void_p(self._whole.ctypes.data), self.base)
        return self._whole.copy()

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream=None, max_version=None):
        self.stream.precede(stream or 1)
        view = self._view
        tensor = _DLTensor(
            data=self.base.value,
            device_type=2,
            ndim=view.ndim,
            code={"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}[view.dtype.kind],
            bits=8 * view.itemsize,
            lanes=1,
            shape=(c_int64 * view.ndim)(*view.shape),
            strides=(c_int64 * view.ndim)(*(stride // view.itemsize for stride in view.strides)),
            byte_offset=view.ctypes.data - self._whole.ctypes.data,
        )
        managed = _DLManagedTensorVersioned(major=1, flags=self.flags, dl_tensor=tensor)
        self._exports.append(managed)
        if max_version is None:
            return new_capsule(ctypes.addressof(managed.dl_tensor), b"dltensor", None)
        return new_capsule(ctypes.addressof(managed), b"dltensor_versioned", None)


# Freeing waits for every stream, so it cannot be left to the garbage collector.
_unused = []


def free_unused():
    while _unused:
        call("cuMemFree_v2", _unused.pop())
