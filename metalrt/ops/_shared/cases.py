"""Sample calls of `Buffer.astype`, whose twin is NumPy's."""

import sys
from collections.abc import Iterator

import numpy as np

from metalrt._cases import Case
from metalrt._dtypes import NAMES, to_numpy
from metalrt._transfer import _cast
from metalrt._types import A


def astype(x: A, dtype: np.dtype[np.generic], *, out: object = None) -> A:
    return _cast.run((x,), (dtype.name,), out)


def cases() -> Iterator[Case]:
    """Each dtype is read once and written once. Floats are rounded, and integers wrap."""
    values, modules = np.linspace(-120.3, 120.3, 300), (sys.modules[__name__], np)
    for source, target in zip(NAMES, (*NAMES[1:], NAMES[0]), strict=True):
        x = (abs(values) if source.startswith("u") else values).astype(to_numpy(source))
        yield Case("astype", f"{source} to {target}", (x, to_numpy(target)), {}, 0, modules)
