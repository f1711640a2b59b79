from collections.abc import Callable
from typing import Self, final

from typing_extensions import disjoint_base

@final
class Delegate:
    """As `out`: `run` returns `handler(op, arrays, options)`, and does nothing itself."""

    def __new__(cls, handler: Callable[..., object]) -> Self: ...

@disjoint_base
class Launcher:
    name: str
    names: tuple[str, ...]
    list_dtypes: tuple[str | None, ...]
    results: tuple[str, ...]
    frameworks: bool
    def __init__(
        self,
        name: str,
        arguments: tuple[str, ...],
        list_dtypes: tuple[str | None, ...],
        results: tuple[str, ...],
        frameworks: bool,
    ) -> None: ...
    def run(
        self, arrays: tuple[object, ...], options: tuple[object, ...], out: object
    ) -> object: ...
    def outs(self, out: object) -> tuple[object, ...]: ...
