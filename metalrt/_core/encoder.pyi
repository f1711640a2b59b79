from collections.abc import Iterable, Sequence
from typing import Self, final

import numpy as np

from metalrt._core.buffer import Buffer
from metalrt._core.pipeline import Pipeline
from metalrt._core.queue import Queue

@final
class Encoder:
    """Queues your own kernels, in order with the ops. Get one from `with dev.encoder()`."""

    def __new__(cls, queue: Queue) -> Self: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...
    def dispatch(
        self,
        pipeline: Pipeline,
        arguments: Iterable[Buffer | bytes | bytearray | memoryview | np.generic],
        *,
        groups: int | Sequence[int],
        threads: int | Sequence[int],
        writes: Iterable[Buffer] | None = None,
    ) -> None:
        """Queues `groups` threadgroups of `threads` threads, with argument i as [[buffer(i)]].

        An argument is a Buffer (a pointer to its first element), or bytes or a NumPy scalar (by
        value). `writes` lists the Buffers that the kernel writes, by default all; it decides the
        barriers.
        """
