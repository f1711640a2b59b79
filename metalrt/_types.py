"""The types in the ops' public signatures."""

from collections.abc import Sequence
from typing import Literal, Protocol, TypeAlias, TypeVar

import numpy as np


class Array(Protocol):
    """A Buffer, a NumPy array, or a framework's tensor."""

    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def ndim(self) -> int: ...


Storage: TypeAlias = Literal["shared", "private", "local"]

# An op returns the kind of its first argument.
A = TypeVar("A", bound=Array)

# Small arguments may also be Python numbers and lists.
Ints: TypeAlias = Array | int | np.integer | Sequence["Ints"]
Numbers: TypeAlias = Array | float | np.number | Sequence["Numbers"]
