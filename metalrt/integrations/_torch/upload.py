"""Puts a call's Python numbers and lists on a GPU inside a kernel's parameters.

metalrt's own queue copies them to shared memory instead, and neither way can serve both. Only that
queue knows when such memory may be reused: on a framework's stream a copy needs a wait, and a
captured graph would lose the values. And this way costs a dispatch and a barrier for each list.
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
