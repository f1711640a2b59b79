from typing import Self, final

from metalrt._core.queue import Queue

@final
class Ticket:
    """One replay, from `Graph.replay`."""

    def __init__(self, *arguments: object) -> None: ...
    def wait(self) -> None:
        """Waits for this replay, and not for later work. Raises ExecutionError after a failure."""

@final
class Graph:
    """Recorded work, from `with dev.capture() as graph:`. It owns the memory that it uses."""

    def __new__(cls, queue: Queue) -> Self: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, kind: object, error: object, traceback: object) -> None: ...
    def replay(self) -> Ticket:
        """Queues the recorded work on what its buffers hold now, and returns a ticket for it."""
    def profile(self) -> list[tuple[str, float]]:
        """Runs the work once, a kernel at a time, and lists each kernel's name and seconds."""
    def _fence(self) -> None: ...
    def _device_seconds(self) -> float: ...
    def _stage_names(self) -> list[list[str]]: ...
