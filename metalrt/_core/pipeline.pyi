from typing import Self, final

from metalrt._core.context import Context

@final
class Pipeline:
    """A compiled kernel, from `Library.pipeline`. `name` is that of its function."""

    def __new__(cls, context: Context, code: bytes, entry: str, name: str) -> Self: ...
    @property
    def name(self) -> str: ...
    @property
    def max_threads(self) -> int:
        """The most threads that one threadgroup may have."""
