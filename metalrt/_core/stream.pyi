from metalrt._core.pipeline import Pipeline
from metalrt._core.queue import Queue

def launch_group(
    queue: Queue, stream: int, pipeline: Pipeline, threads: int, params: bytes, address: int
) -> None: ...
