"""Callers' arrays as views for the native module, and what it receives as arrays.

An array whose bytes cannot be used where they lie, such as one in the other byte order or on a
device that is not CUDA's, is staged through a plain copy in host memory.
"""

from __future__ import annotations

import enum
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _dtypes, _gpu, _native, _storage
from ._errors import InvalidError, UnsupportedError

Array = Any
"""A NumPy array, a PyTorch tensor, or an object with the buffer protocol or DLPack."""

View = tuple[Any, int, int, tuple[int, ...], tuple[int, ...] | None, int, _gpu.Location | None]
"""Owner, address, element type, shape, strides in elements unless contiguous, tag, and GPU."""


class Kind(enum.IntEnum):
    """What a receiver makes of a tensor, which travels as its tag. Rust senders leave that at 0."""

    NUMPY = 0
    TORCH = 1
    CUDA = 2
    BYTES = 3


def source(array: Array) -> View:
    """A view of the array's elements, to send."""
    if view := _usual_tensor(array):
        return view
    array, kind = _recognise(array)
    if view := _view(array, kind):
        return view
    host = _host_like(array)
    _copy(host, array)
    return _plain_view(host, kind)


def sink(array: Array, *, is_read: bool = False) -> tuple[View, Callable[[], None] | None]:
    """A view to receive into, and what to call once it is full. That raises if the array is not.

    Autograd hears of the write when an operation takes the view, and again when it lets go. With
    `is_read`, the view starts with the array's elements.
    """
    if view := _usual_tensor(array):
        return destination(view, array), _storage.watch(array)
    array, kind = _recognise(array)
    _check_writable(array)
    if (view := _view(array, kind)) is None:
        host = _host_like(array)
        if is_read:
            _copy(host, array)
        return _plain_view(host, kind), functools.partial(_unstage, array, host)
    if (tensor := _storage.tensor_under(array)) is None:
        return view, None
    return destination(view, tensor), _storage.watch(tensor)


def in_place(array: Array, *, writable: bool) -> View:
    """A view of the array's own bytes, for a batch. Autograd hears of writes as with `sink`."""
    if view := _usual_tensor(array):
        return destination(view, array) if writable else view
    array, kind = _recognise(array)
    if writable:
        _check_writable(array)
    if (view := _view(array, kind)) is None:
        raise InvalidError(
            "pages and blocks need arrays on the CPU or CUDA whose bytes are their values:"
            " in native byte order, and not lazily conjugated or negated"
        )
    if writable and (tensor := _storage.tensor_under(array)) is not None:
        return destination(view, tensor)
    return view


def registrable(array: Array) -> tuple[View, bool]:
    """A view of the array's own bytes, and whether they are writable."""
    array, kind = _recognise(array)
    if (view := _view(array, kind)) is None or view[6] is not None:
        raise InvalidError("only an array in host memory, in native byte order, can be registered")
    return view, not isinstance(array, np.ndarray) or array.flags.writeable


def watch(*arrays: Array) -> list[Callable[[], None]]:
    """What to call after using views from `in_place`. They raise if an array has left its view."""
    tensors = (_storage.tensor_under(_recognise(array)[0]) for array in arrays)
    return [_storage.watch(tensor) for tensor in tensors if tensor is not None]


def wrap(received: _native.Received, *, writable: bool = True) -> Array:
    """The kind of array that was sent, as far as this process has the means."""
    dtype, shape, kind = received.describe()
    if kind == Kind.BYTES:
        return received.to_bytes()
    raw, name = np.asarray(received), _dtypes.NAMES[dtype]
    if name and kind in (Kind.TORCH, Kind.CUDA) and hasattr(torch := _import_torch(), name):
        tensor = as_torch(raw, getattr(torch, name), shape)
        return tensor.cuda() if kind == Kind.CUDA and torch.cuda.is_available() else tensor
    if not writable:
        raw.flags.writeable = False
    return np.ndarray(shape, _dtypes.for_numpy(name), raw) if name else raw


def as_torch(raw: np.ndarray[Any, Any], dtype: Any, shape: list[int]) -> Array:
    """A tensor over those bytes."""
    torch = sys.modules["torch"]
    if raw.size == 0:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(raw, dtype=dtype).view(shape)


@functools.cache
def _import_torch() -> Any:
    try:
        return importlib.import_module("torch")
    except ImportError:
        return None


def _usual_tensor(array: Array) -> View | None:
    """A contiguous tensor in host memory. The general way is a sixth of a small message's time."""
    torch = sys.modules.get("torch")
    if torch is None or type(array) is not torch.Tensor or not array.is_cpu:
        return None
    if array.layout is not torch.strided or array.is_nested or array.is_conj() or array.is_neg():
        return None
    if not array.is_contiguous() or (address := array.data_ptr()) == 0:
        return None
    dtype = _dtypes.index_of(array.dtype)
    owner = _storage.hold_tensor(array, array.storage_offset() * array.itemsize + array.nbytes)
    return owner, address, dtype, array.shape, None, Kind.TORCH, None


def destination(view: View, *tensors: Array) -> View:
    """The view, with an owner that marks `tensors` as written."""
    tensors = tuple(tensor for tensor in tensors if not tensor.is_inference())
    if not tensors:
        return view
    return _native.Destination(view[0], _version_incrementer(), tensors), *view[1:]


@functools.cache
def _version_incrementer() -> Callable[[tuple[Array, ...]], None]:
    """It is built in if possible, since Python code in a destructor can swallow a Ctrl-C."""
    torch = sys.modules["torch"]
    increment: Callable[[Any], None] = torch._C._increment_version
    try:
        increment(())
    except TypeError:
        # Older releases take one tensor.
        return lambda tensors: increment(tensors[0])
    return increment


def _recognise(array: Array) -> tuple[Array, Kind]:
    """The same memory as a NumPy array, a PyTorch tensor or an export, and what kind it was."""
    if type(array) is np.ndarray:
        return array, Kind.NUMPY
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return _dense(array, torch), Kind.CUDA if array.is_cuda else Kind.TORCH
    what = type(array).__name__
    if isinstance(array, np.ma.MaskedArray):
        raise UnsupportedError("a MaskedArray would lose its mask; send its data and mask apart")
    if isinstance(array, np.ndarray):
        return np.asarray(array), Kind.NUMPY
    if isinstance(array, np.generic):
        return np.broadcast_to(array, ()), Kind.NUMPY
    if hasattr(array, "__dlpack__"):
        return _from_dlpack(array)
    try:
        buffer = np.asarray(memoryview(array))
    except (TypeError, ValueError):
        raise UnsupportedError(f"a {what} is not an array, and nothing is pickled") from None
    return buffer, Kind.BYTES if isinstance(array, bytes | bytearray) else Kind.NUMPY


def _from_dlpack(producer: Any) -> tuple[Array, Kind]:
    what = type(producer).__name__
    if (exported := _storage.tensor_exported_by(producer)) is not None:
        tensor, kind = _recognise(exported)
        suits_numpy = tensor.is_cpu and not _dtypes.is_exotic(_dtypes.index_of(tensor.dtype))
        return tensor, Kind.NUMPY if suits_numpy else kind
    if _gpu.is_on_cuda(producer):
        return _gpu.export(producer), Kind.CUDA
    try:
        array = np.from_dlpack(producer)
    except (BufferError, RuntimeError) as error:
        # NumPy takes neither bfloat16 nor device memory.
        if (torch := _import_torch()) is None:
            raise UnsupportedError(f"this {what} needs PyTorch to be read: {error}") from error
        tensor, kind = _recognise(torch.from_dlpack(producer))
        if tensor.is_cpu and tensor.numel() > 0:
            start = tensor.data_ptr()
            _storage.check_mapped(start, start + _storage.check_tensor(tensor))
        return tensor, kind
    # Given a null pointer, NumPy makes up an array.
    if array.flags.owndata and array.size > 0:
        raise UnsupportedError(f"this {what} has no memory: it was freed")
    return array, Kind.NUMPY


def _dense(tensor: Array, torch: Any) -> Array:
    """A handle on the tensor's storage that outlasts an assignment to its `data`."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        what = "meta" if tensor.is_meta else "nested" if tensor.is_nested else tensor.layout
        raise UnsupportedError(f"a {what} tensor has no plain elements to send or fill")
    _storage.check_tensor(tensor)
    if tensor.numel() > 0 and tensor.data_ptr() == tensor.storage_offset() * tensor.element_size():
        raise UnsupportedError(
            f"this {type(tensor).__name__} has no memory of its own; pass its local tensor."
            " Only `publish` and `fetch` take DTensors"
        )
    return tensor.detach()


def _check_writable(array: Array) -> None:
    if isinstance(array, np.ndarray):
        is_writable = array.flags.writeable
    else:
        is_writable = not isinstance(array, _gpu.Exported) or array.is_writable
    if not is_writable:
        raise InvalidError("the array to be filled is read-only")


def _view(array: Array, kind: Kind) -> View | None:
    """The array where it lies, unless it must be staged."""
    if isinstance(array, _gpu.Exported):
        return array, array.address, array.dtype, array.shape, array.strides, kind, array.location
    dtype = _dtypes.index_of(array.dtype)
    if not isinstance(array, np.ndarray):
        location = _gpu.locate(array)
        if not (array.is_cpu or location) or array.is_conj() or array.is_neg():
            return None
        strides = None if array.is_contiguous() else array.stride()
        address = array.data_ptr()
        owner = _storage.hold_tensor(array, _storage.check_tensor(array))
        return owner, address, dtype, tuple(array.shape), strides, kind, location
    interface = array.__array_interface__
    address = interface["data"][0]
    owner = _storage.hold_array(array, address)
    if not array.dtype.isnative:
        return None
    if strides := interface["strides"]:
        if any(stride % array.itemsize for stride in strides):
            return None
        strides = tuple(stride // array.itemsize for stride in strides)
    return owner, address, dtype, array.shape, strides, kind, None


def _plain_view(host: Array, kind: Kind) -> View:
    view = _view(host, kind)
    assert view is not None
    return view


def _host_like(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return np.empty(array.shape, array.dtype.newbyteorder("="))
    torch = sys.modules["torch"]
    return torch.empty(array.shape, dtype=array.dtype, device="cpu", pin_memory=array.is_cuda)


def _unstage(array: Array, host: Array) -> None:
    """Nothing has kept the memory of a staged array, so it is checked again."""
    if isinstance(array, np.ndarray):
        _storage.hold_array(array, array.__array_interface__["data"][0])
    else:
        _storage.check_tensor(array)
    _copy(array, host)


def _copy(to: Array, source: Array) -> None:
    """On a GPU this follows the current stream's work, and has ended when it returns."""
    if isinstance(to, np.ndarray):
        np.copyto(to, source)
    else:
        with sys.modules["torch"].inference_mode():
            to.copy_(source)
