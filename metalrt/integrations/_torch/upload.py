"""Puts a call's Python numbers and lists on a GPU inside a kernel's parameters.

metalrt's own queue copies them to shared memory instead, since it knows when that may be reused.
On a framework's stream only this way needs no wait, and lets a captured graph keep the values.
"""

from collections.abc import Iterator

import numpy as np

from metalrt._shading.kernels import Kernel
from metalrt._shading.params import size_of

KERNEL = Kernel("upload", threads=256)

_WORD = 4
_CAPACITY = size_of("UploadParams") - _WORD


def pieces(values: np.ndarray) -> Iterator[tuple[int, bytes]]:
    """For each single-group dispatch of KERNEL, the target's byte offset and the parameters.

    `values` has elements of four bytes.
    """
    data = values.tobytes()
    for offset in range(0, len(data), _CAPACITY):
        words = data[offset : offset + _CAPACITY]
        yield (
            offset,
            (len(words) // _WORD).to_bytes(_WORD, "little") + words.ljust(_CAPACITY, b"\0"),
        )
