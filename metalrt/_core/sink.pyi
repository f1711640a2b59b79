from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

from typing_extensions import disjoint_base

_T = TypeVar("_T")
_Arguments = TypeVarTuple("_Arguments")

@disjoint_base
class Sink: ...

def capturing() -> bool: ...
def outside_capture(function: Callable[[*_Arguments], _T], *arguments: *_Arguments) -> _T: ...
