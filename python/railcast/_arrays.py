"""Callers' arrays as views for the native module, and what it receives as arrays.

An array whose bytes cannot be used where they lie, such as one on a GPU or in the other byte
order, is staged through a plain copy in host memory.
"""

from __future__ import annotations

import enum
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _dtypes, _native
from ._errors import InvalidError, UnsupportedError

Array = Any
"""A NumPy array, a PyTorch tensor, or an object with the buffer protocol or DLPack."""

View = tuple[Any, int, int, tuple[int, ...], tuple[int, ...] | None, int]
"""Owner, address, element type, shape, strides in elements unless contiguous, and tag."""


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


def sink(array: Array) -> tuple[View, Callable[[], None] | None]:
    """A view to receive into, and what to call once it is full if it is not the array itself."""
    if view := _usual_tensor(array):
        return view, None
    array, kind = _recognise(array)
    _check_writable(array)
    if view := _view(array, kind):
        return view, None
    host = _host_like(array)
    return _plain_view(host, kind), functools.partial(_copy, array, host)


def in_place(array: Array, *, writable: bool) -> View:
    """A view of the array's own bytes, for pages."""
    array, kind = _recognise(array)
    if writable:
        _check_writable(array)
    view = _view(array, kind)
    if view is None or view[4] is not None:
        raise InvalidError("pages need a contiguous array in host memory, in native byte order")
    return view


def wrap(received: _native.Received, *, writable: bool = True) -> Array:
    """The kind of array that was sent, as far as this process has the means."""
    dtype, shape, kind = received.describe()
    raw, name = np.asarray(received), _dtypes.NAMES[dtype]
    if kind == Kind.BYTES:
        return raw.tobytes()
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
    return array.untyped_storage(), address, dtype, array.shape, None, Kind.TORCH


def _recognise(array: Array) -> tuple[Array, Kind]:
    """The same memory as a NumPy array or a PyTorch tensor, and what kind it was."""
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
        try:
            return np.from_dlpack(array), Kind.NUMPY
        except (BufferError, RuntimeError) as error:
            # NumPy takes neither bfloat16 nor device memory.
            if torch := _import_torch():
                return _recognise(torch.from_dlpack(array))
            raise UnsupportedError(f"this {what} needs PyTorch to be read: {error}") from error
    try:
        buffer = np.asarray(memoryview(array))
    except (TypeError, ValueError):
        raise UnsupportedError(f"a {what} is not an array, and nothing is pickled") from None
    return buffer, Kind.BYTES if isinstance(array, bytes | bytearray) else Kind.NUMPY


def _dense(tensor: Array, torch: Any) -> Array:
    """A handle on the tensor's storage that outlasts an assignment to its `data`."""
    if tensor.layout != torch.strided or tensor.is_meta or tensor.is_nested:
        what = "meta" if tensor.is_meta else "nested" if tensor.is_nested else tensor.layout
        raise UnsupportedError(f"a {what} tensor has no plain elements to send or fill")
    if tensor.data_ptr() == 0 and tensor.numel() > 0:
        what = type(tensor).__name__
        raise UnsupportedError(f"this {what} has no memory of its own; pass its local tensor")
    return tensor.detach()


def _check_writable(array: Array) -> None:
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise InvalidError("the array to be filled is read-only")


def _view(array: Array, kind: Kind) -> View | None:
    """The array where it lies, unless it must be staged."""
    dtype = _dtypes.index_of(array.dtype)
    if not isinstance(array, np.ndarray):
        if not array.is_cpu or array.is_conj() or array.is_neg():
            return None
        strides = None if array.is_contiguous() else array.stride()
        return array, array.data_ptr(), dtype, tuple(array.shape), strides, kind
    if not array.dtype.isnative:
        return None
    interface = array.__array_interface__
    if strides := interface["strides"]:
        if any(stride % array.itemsize for stride in strides):
            return None
        strides = tuple(stride // array.itemsize for stride in strides)
    return array, interface["data"][0], dtype, array.shape, strides, kind


def _plain_view(host: Array, kind: Kind) -> View:
    view = _view(host, kind)
    assert view is not None
    return view


def _host_like(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return np.empty(array.shape, array.dtype.newbyteorder("="))
    torch = sys.modules["torch"]
    return torch.empty(array.shape, dtype=array.dtype, device="cpu", pin_memory=array.is_cuda)


def _copy(to: Array, source: Array) -> None:
    """On a GPU this follows the current stream's work, and has ended when it returns."""
    if isinstance(to, np.ndarray):
        np.copyto(to, source)
    else:
        with sys.modules["torch"].inference_mode():
            to.copy_(source)
