"""What owns an array's bytes: whether they are still there, and keeping them there.

A reference to an array does not keep its bytes. PyTorch frees them in `resize_` and
`share_memory_`, NumPy in `resize`, and a mapped file in `close`, whatever views remain.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import warnings
import weakref
from array import array as StandardArray
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from . import _native
from ._errors import InvalidError, UnsupportedError

Tensor = Any
NumPyArray = np.ndarray[Any, Any]

_MS_ASYNC = 1
# Where `StorageImpl` in `storage.rs` has `is_resizable`.
_RESIZABLE_OFFSET = 57
_NEVER_RESIZED = _native.Received, _native.Allocation, bytes


def hold_tensor(tensor: Tensor, end: int) -> object:
    """Keeps a tensor's bytes while the result lives. They reach to `end` of its storage."""
    storage = tensor.untyped_storage()
    if storage.nbytes() < end:
        raise _too_short(storage, end)
    if not (usual_deleter := _usual_deleter()):
        return storage
    if storage.is_shared():
        return _SharedHold.of(storage)
    return _native.Hold(storage, storage._cdata, usual_deleter)


def check_tensor(tensor: Tensor) -> int:
    """Refuses a tensor whose storage is too short, and returns how far into that it reaches."""
    if tensor.numel() == 0:
        return 0
    elements = tensor.storage_offset() + _reach(tensor.shape, tensor.stride())[1] + 1
    end, storage = int(elements * tensor.element_size()), tensor.untyped_storage()
    if storage.nbytes() < end:
        raise _too_short(storage, end)
    return end


def hold_array(array: NumPyArray, address: int) -> object:
    """Keeps a NumPy array's bytes, the first of which is at `address`, while the result lives.

    That is the array, or a pair of it and a guard, by which `registration.rs` finds the allocation.
    """
    root = _root(array)
    # NumPy never resizes an array that has a weak reference, even with `refcheck=False`.
    if root is array:
        return array, weakref.ref(array)
    if isinstance(root, _NEVER_RESIZED) or array.size == 0:
        return array
    start, end = address, address + array.nbytes
    if not array.flags.forc:
        before, after = _reach(array.shape, array.strides)
        start, end = address - before, address + after + array.itemsize
    guard: object
    if isinstance(root, np.ndarray) and root.flags.owndata:
        guard, first, size = weakref.ref(root), _address(root), root.nbytes
    elif isinstance(root, mmap.mmap | bytearray | StandardArray):
        if isinstance(root, mmap.mmap) and root.closed:
            raise _freed("the array lies in an mmap that is closed")
        # These refuse to be resized or closed while their buffer is exported.
        guard = whole = np.frombuffer(root, np.uint8)
        first, size = _address(whole), whole.nbytes
    elif _is_tensor(root):
        storage = root.untyped_storage()
        guard, first, size = hold_tensor(root, 0), storage.data_ptr(), storage.nbytes()
    else:
        check_mapped(start, end)
        return array
    if start < first or first + size < end:
        raise _freed(f"the array lies outside the {type(root).__name__} that it is a view of")
    return array, guard


def check_mapped(start: int, end: int) -> None:
    """Refuses addresses that this process lacks. No more is known of another library's memory."""
    start -= start % mmap.PAGESIZE
    if _libc().msync(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MS_ASYNC) != 0:
        raise _freed("the array's address is not mapped")


def tensor_under(array: NumPyArray | Tensor) -> Tensor | None:
    """The array if it is a tensor, or the tensor that it is a NumPy view of."""
    root = _root(array) if isinstance(array, np.ndarray) else array
    return root if _is_tensor(root) else None


def tensor_exported_by(producer: Any) -> Tensor | None:
    """The tensor whose DLPack capsule `producer` passes on. A capsule does not name its storage."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return None
    exports = []

    class Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, call: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = call(*args, **(kwargs or {}))
            if call is torch.Tensor.__dlpack__:
                exports.append((result, args[0]))
            return result

    try:
        with Recorder():
            capsule = producer.__dlpack__()
    except (BufferError, RuntimeError):
        return None
    return next((tensor for exported, tensor in exports if exported is capsule), None)


def watch(tensor: Tensor) -> Callable[[], None]:
    """A function that raises if the tensor's storage has since been freed or moved."""
    storage = tensor.untyped_storage()
    return functools.partial(_check_unmoved, storage, storage.data_ptr())


def _check_unmoved(storage: Any, address: int) -> None:
    if storage.data_ptr() != address:
        raise InvalidError(
            "the tensor's storage was freed or moved while it was being filled or was exposed,"
            " so the transfer used memory that the tensor no longer has"
        )


def _too_short(storage: Any, end: int) -> UnsupportedError:
    return _freed(f"the tensor needs {end} bytes of a storage that has {storage.nbytes()}")


def _freed(evidence: str) -> UnsupportedError:
    return UnsupportedError(f"{evidence}: its memory was freed, shrunk or moved")


def _reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """How far before and after the first element the others start, in the strides' unit."""
    before = after = 0
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            before -= (length - 1) * stride
        else:
            after += (length - 1) * stride
    return before, after


def _root(array: NumPyArray) -> Any:
    """What the array is a view of in the end, or the array itself."""
    root: Any = array
    while True:
        if isinstance(root, memoryview):
            base = root.obj
        elif isinstance(root, np.ndarray) or type(root).__name__ == "DummyArray":
            # `as_strided` puts a DummyArray between a view and its base.
            base = root.base
        else:
            base = None
        if base is None:
            return root
        root = base


def _address(array: NumPyArray) -> int:
    return int(array.__array_interface__["data"][0])


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@functools.cache
def _usual_deleter() -> int:
    """The deleter of PyTorch's own allocator, or 0 unless storages begin as `Hold` expects.

    That is with the data, the deleter and its context, and further on whether they are resizable.
    """
    torch = sys.modules["torch"]
    probe = torch.UntypedStorage(64, device="cpu")
    data, deleter, context = (ctypes.c_size_t * 5).from_address(probe._cdata)[2:]
    fixed = torch.frombuffer(bytearray(64), dtype=torch.uint8).untyped_storage()
    flags = [ctypes.string_at(it._cdata + _RESIZABLE_OFFSET, 1)[0] for it in (probe, fixed)]
    if data == context == probe.data_ptr() and deleter not in (0, data) and flags == [1, 0]:
        return int(deleter)
    warnings.warn(
        f"railcast cannot keep the memory of PyTorch {torch.__version__}'s tensors:"
        " do not free or move a storage while it is in use",
        RuntimeWarning,
        stacklevel=1,
    )
    return 0


class _SharedHold:
    """Keeps the bytes of a storage in shared memory, as PyTorch counts those on a GPU too.

    PyTorch knows such a storage by its deleter. A `Hold` would make one look private, and have
    `record_stream` pass over the other. So it is taken only when the storage's `resize_` is called.
    Any other resizing, such as `Tensor.resize_`, runs no code of ours and is refused.
    """

    _all: ClassVar[weakref.WeakValueDictionary[int, _SharedHold]] = weakref.WeakValueDictionary()

    def __init__(self, storage: Any) -> None:
        self._guard = _native.ResizeGuard(storage, storage._cdata)
        self._holds = list[_native.Hold]()
        storage.resize_ = functools.partial(self._resize, weakref.ref(storage))

    @classmethod
    def of(cls, storage: Any) -> _SharedHold:
        return cls._all.get(storage._cdata) or cls._all.setdefault(storage._cdata, cls(storage))

    @classmethod
    def _resize(cls, reference: weakref.ref[Any], size: int) -> Any:
        storage: Any = reference()
        if (shared := cls._all.get(storage._cdata)) is None:
            return type(storage).resize_(storage, size)
        shared._holds.append(_native.Hold(storage, storage._cdata, _usual_deleter()))
        return shared._guard.resize(size)
