from typing import Any

from metalrt._plan.op import Definition

CACHE_LIMIT: int

class Launcher:
    def __init__(self, op: Definition) -> None: ...
    @property
    def op(self) -> Definition: ...
    def run(self, arguments: tuple[Any, ...], options: tuple[object, ...], out: Any) -> Any: ...
