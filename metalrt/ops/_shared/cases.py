"""Sample calls of `Buffer.astype` and `Buffer.copy`, whose twins are NumPy's."""

import sys
from collections.abc import Iterator

import numpy as np

from metalrt._cases import Case
from metalrt._dtypes import NAMES, to_numpy
from metalrt._plan.copy import UNIT_TYPES
from metalrt._transfer import _cast, _copy
from metalrt._types import A


def astype(x: A, dtype: np.dtype[np.generic], *, out: object = None) -> A:
    return _cast.run((x,), (dtype.name,), out)


def copy(x: A, *, out: object = None) -> A:
    return _copy.run((x,), (), out)


def cases() -> Iterator[Case]:
    """Each dtype is read once and written once. Floats are rounded, and integers wrap."""
    values, modules = np.linspace(-120.3, 120.3, 300), (sys.modules[__name__], np)
    for source, target in zip(NAMES, (*NAMES[1:], NAMES[0]), strict=True):
        x = (abs(values) if source.startswith("u") else values).astype(to_numpy(source))
        yield Case("astype", f"{source} to {target}", (x, to_numpy(target)), {}, 0, modules)
    for unit in UNIT_TYPES:
        x = np.arange(1, 6 * unit + 1, dtype=np.uint8).reshape(2, 3, unit).swapaxes(0, 1)
        yield Case("copy", f"{unit} bytes at a time", (x,), {}, 0, modules)
