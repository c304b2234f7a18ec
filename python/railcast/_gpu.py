"""Arrays on CUDA devices: PyTorch's tensors, and those of any DLPack producer."""

from __future__ import annotations

import ctypes
import sys
from dataclasses import dataclass
from typing import Any

from . import _dtypes
from ._errors import UnsupportedError

Location = tuple[int, int]
"""CUDA's number for a GPU, and the stream whose work comes before ours."""

_DLPACK_CUDA = 2
_READ_ONLY, _IS_COPY = 1, 2
_DEFAULT_STREAM = 1
# By DLPack's type code. The first few take the number of bits.
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_TYPES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("dl_tensor", _DLTensor),
    )


# Prototypes of our own, since other libraries set the types of those in `pythonapi`.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Exported:
    """What a DLPack producer has said of its array."""

    capsule: object
    """It is never consumed, so it keeps the memory until it is dropped."""
    address: int
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    location: Location
    is_writable: bool


def locate(tensor: Any) -> Location | None:
    """Where a PyTorch tensor is, if that is a CUDA device. ROCm's devices claim to be."""
    torch = sys.modules["torch"]
    if not tensor.is_cuda or torch.version.hip:
        return None
    index = tensor.get_device()
    return index, torch.cuda.current_stream(index).cuda_stream


def is_on_cuda(producer: Any) -> bool:
    """Whether a DLPack producer's array is on a CUDA device."""
    has_device = hasattr(producer, "__dlpack_device__")
    return has_device and producer.__dlpack_device__()[0] == _DLPACK_CUDA


def export(producer: Any) -> Exported:
    """The producer's array. The producer puts the default stream behind its own work."""
    try:
        capsule = producer.__dlpack__(stream=_DEFAULT_STREAM, max_version=(1, 1))
    except TypeError:
        # DLPack before 1.0 has no versions.
        capsule = producer.__dlpack__(stream=_DEFAULT_STREAM)
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        tensor, flags = _DLTensor.from_address(pointer), 0
    else:
        managed = _DLManagedTensorVersioned.from_address(pointer)
        if name != b"dltensor_versioned" or managed.major != 1:
            raise UnsupportedError(f"this {type(producer).__name__} gave no capsule of DLPack 1")
        tensor, flags = managed.dl_tensor, managed.flags
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else None
    return Exported(
        capsule,
        tensor.data + tensor.byte_offset,
        _dtypes.index_of(_type_name(tensor)),
        shape,
        None if strides is None or _is_contiguous(shape, strides) else strides,
        (tensor.device_id, _DEFAULT_STREAM),
        is_writable=not flags & (_READ_ONLY | _IS_COPY),
    )


def _type_name(tensor: _DLTensor) -> str:
    if tensor.code in _FAMILIES:
        name = f"{_FAMILIES[tensor.code]}{tensor.bits}"
    elif tensor.code in _TYPES and tensor.bits == 8:
        name = _TYPES[tensor.code]
    else:
        name = f"DLPack's {tensor.code} with {tensor.bits} bits"
    return name if tensor.lanes == 1 else f"{name}x{tensor.lanes}"


def _is_contiguous(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    step = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != step:
            return 0 in shape
        step *= length
    return True
