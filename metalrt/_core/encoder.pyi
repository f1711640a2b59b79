from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from metalrt._core.buffer import Buffer
from metalrt._core.pipeline import Pipeline
from metalrt._core.queue import Queue

class Encoder:
    def __init__(self, queue: Queue) -> None: ...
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
    ) -> None: ...
