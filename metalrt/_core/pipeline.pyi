from typing import final

from metalrt._core.context import Context

@final
class Pipeline:
    """A compiled kernel, from `Library.pipeline`."""

    def __init__(self, context: Context, code: bytes, entry: str, name: str) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def max_threads(self) -> int:
        """The most threads that one threadgroup may have."""
