from typing import final

from metalrt._core.pipeline import Pipeline
from metalrt._core.queue import Queue

@final
class GpuQueue(Queue):
    native: int
    def __del__(self) -> None: ...
    def drain(self) -> None: ...
    def disown(self) -> None: ...
    def launch_group(
        self, stream: int, pipeline: Pipeline, threads: int, params: bytes, address: int
    ) -> None: ...
