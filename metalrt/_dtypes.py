"""The element types. Inside the package a dtype is its name, and native code takes its index."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike


class Dtype(NamedTuple):
    size: int
    shader_type: str
    dlpack_code: int


# In the order of `enum Dtype` in shaders/common/operand.h.
DTYPES = {
    "float32": Dtype(4, "float", 2),
    "float16": Dtype(2, "half", 2),
    "bfloat16": Dtype(2, "bf16", 4),
    "int32": Dtype(4, "int", 0),
    "uint32": Dtype(4, "uint", 1),
    "uint16": Dtype(2, "ushort", 1),
    "uint8": Dtype(1, "uchar", 1),
    "int8": Dtype(1, "char", 0),
    "int64": Dtype(8, "long", 0),
}
NAMES = tuple(DTYPES)
FLOATS = NAMES[:3]
CODES = {name: code for code, name in enumerate(NAMES)}
SIZES = {name: dtype.size for name, dtype in DTYPES.items()}


def to_numpy(name: str) -> np.dtype[np.generic]:
    if name == "bfloat16":
        import ml_dtypes  # noqa: F401  (which teaches NumPy the name)
    return np.dtype(name)


def name_of(dtype: DTypeLike) -> str:
    """The name of anything that NumPy takes as a dtype; TypeError unless it is supported."""
    if isinstance(dtype, str) and dtype in CODES:
        return dtype
    return _checked_name(np.dtype(dtype))


@functools.cache
def _checked_name(resolved: np.dtype[np.generic]) -> str:
    """NumPy takes microseconds to work a name out."""
    if resolved.name not in CODES or not resolved.isnative:
        raise TypeError(f"dtype must be one of {', '.join(NAMES)}, got {resolved}")
    return resolved.name
