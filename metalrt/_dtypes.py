"""The element types. Inside the package a dtype is its name, and native code takes its index."""

from typing import Any

import numpy as np

# In the order of `enum Dtype` in shaders/common/operand.h.
NAMES = ("float32", "float16", "bfloat16", "int32", "uint32", "uint16", "uint8")
FLOATS = NAMES[:3]
CODES = {name: code for code, name in enumerate(NAMES)}
SIZES = dict(zip(NAMES, (4, 2, 2, 4, 4, 2, 1), strict=True))
SHADER_TYPES = dict(
    zip(NAMES, ("float", "half", "bf16", "int", "uint", "ushort", "uchar"), strict=True)
)


def to_numpy(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def name_of(dtype: Any) -> str:
    """The name of anything that NumPy takes as a dtype; TypeError unless it is supported."""
    if isinstance(dtype, str) and dtype in CODES:
        return dtype
    resolved = np.dtype(dtype)
    if resolved.name not in CODES or not resolved.isnative:
        raise TypeError(f"dtype must be one of {', '.join(NAMES)}, got {resolved}")
    return resolved.name
