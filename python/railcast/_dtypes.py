"""Element types, which the native module knows by their index in `DTYPES`."""

from __future__ import annotations

import contextlib
import functools
import importlib
from typing import Any

import numpy as np

from ._errors import UnsupportedError
from ._native import DTYPES

# NumPy with ml_dtypes, and PyTorch, agree on these names. Packed types have none.
_COMMON_NAMES = {
    "bool": "bool",
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "bf16": "bfloat16",
    "c64": "complex64",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e8m0": "float8_e8m0fnu",
    "f8e4m3fnuz": "float8_e4m3fnuz",
    "f8e5m2fnuz": "float8_e5m2fnuz",
    "f4x2": "float4_e2m1fn_x2",
}
# NumPy alone lacks these.
_EXOTIC_NAMES = {
    name for name in _COMMON_NAMES.values() if name.startswith(("bf", "float8", "float4"))
}
NAMES = [_COMMON_NAMES.get(name) for name in DTYPES]


@functools.cache
def index_of(dtype: Any) -> int:
    """The index of a NumPy or PyTorch element type, in either byte order."""
    if not isinstance(dtype, np.dtype):
        name = str(dtype).removeprefix("torch.")
    elif dtype.names and dtype.names[0] in _EXOTIC_NAMES and dtype == _stand_in(dtype.names[0]):
        name = dtype.names[0]
    else:
        name = dtype.name
    if name not in NAMES:
        raise UnsupportedError(
            f"elements of type {dtype} cannot travel; convert them, or view them as numbers"
        )
    return NAMES.index(name)


def is_exotic(index: int) -> bool:
    """Whether NumPy alone lacks that type."""
    return NAMES[index] in _EXOTIC_NAMES


@functools.cache
def for_numpy(name: str) -> np.dtype[Any]:
    """The NumPy type of that name. Without ml_dtypes, its types are records of one field."""
    if not hasattr(np, name) and name != "bool":
        with contextlib.suppress(ImportError):
            importlib.import_module("ml_dtypes")
    try:
        return np.dtype(name)
    except TypeError:
        return _stand_in(name)


def _stand_in(name: str) -> np.dtype[Any]:
    return np.dtype([(name, np.uint16 if name == "bfloat16" else np.uint8)])
