from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

class Sink: ...

def outside_capture(function: Callable[..., _T], *arguments: object) -> _T: ...
